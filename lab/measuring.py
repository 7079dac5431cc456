"""A loaded model behind the study's own row source, so that nothing is measured twice.

With a folder, rows and sums also outlive the process.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from qwen_lesion import fixtures, lesion, stats
from qwen_lesion.fixtures import Item
from qwen_lesion.lab.answers import Ratings, Trial
from qwen_lesion.lab.cuts import Cut
from qwen_lesion.lab.probability import reply_probabilities
from qwen_lesion.lab.readouts import Readout, Way, name_of
from qwen_lesion.lab.tasks import Admitted, Problems
from qwen_lesion.prereg import prompts
from qwen_lesion.prereg.plan import Plan
from qwen_lesion.prereg.rows import Measurement, Prompt, Row
from qwen_lesion.prereg.source import RowSource
from qwen_lesion.prereg.stored import digest
from qwen_lesion.qwen3 import Cache, Span
from qwen_lesion.readout import Frame, Reader
from qwen_lesion.runner import console, machine, printable, ranking, saving

PROBABILITY: Any = "probability"  # a branch of measurements that the engine does not have


@dataclass
class Bench:
    loaded: machine.Loaded
    plan: Plan
    model_folder: Path
    folder: Path | None = None  # of this model, dtype and code alone
    sums: dict[str, lesion.Sums] = field(default_factory=dict)

    @property
    def reader(self) -> Reader:
        return self.loaded.engine.reader

    @cached_property
    def log(self) -> saving.RowLog:
        return saving.RowLog(self.folder / "rows.jsonl") if self.folder else saving.RowLog()

    @cached_property
    def source(self) -> RowSource:
        return RowSource(self.plan, self.log, self.measure)

    @cached_property
    def admitted(self) -> Admitted:
        return Admitted(self.plan, self.reader)

    def measure(self, asked: Measurement, wanted: Sequence[Prompt]) -> Iterator[dict[int, Row]]:
        steps = self.loaded.measure(asked, wanted)
        if asked.branch == PROBABILITY:
            texts, cut = [prompt.text for prompt in wanted], self.loaded.engine.lesion(asked)
            steps = reply_probabilities(self.reader, texts, asked.frame, cut, asked.limit)
        with self.log, console.progress(asked.branch, total=len(wanted)) as bar:
            for done in steps:
                yield done
                bar.update(len(done))

    def rows(self, asked: Measurement, texts: Iterable[str]) -> list[Row]:
        return self.source.rows(asked, [Prompt(text) for text in texts])

    def answers(self, items: Sequence[Item], cut: Cut | None) -> list[Row]:
        """A task whose replies show their working may have a longer limit than the others."""
        asked, _ = self.source.answering(items, None)
        limits = [self.admitted.limits.get(item.task, asked.limit) for item in items]
        rows: dict[Item, Any] = {}
        for limit in dict.fromkeys(limits):
            own = [item for item, its in zip(items, limits, strict=True) if its == limit]
            found = self.rows(replace(asked, cut=cut, limit=limit), [item.question for item in own])
            rows |= dict(zip(own, found, strict=True))
        return [rows[item] for item in items]

    def right(self, problems: Problems, cut: Cut | None) -> list[bool]:
        """S10: a reply that has not stopped is wrong."""
        rows = zip(problems.items, self.answers(problems.items, cut), strict=True)
        return [
            row["finished"] and fixtures.score(problems.task, item.accepted, row["reply"])
            for item, row in rows
        ]

    def rate(self, way: Way, items: Sequence[Item], cut: Cut | None) -> Ratings:
        if isinstance(way, str):
            protocol = self.plan.protocol
            frame, limit = prompts.answer_frame(protocol), protocol["items"]["max_new_tokens"]
            limit = max(self.admitted.limits.get(item.task, limit) for item in items)
            asked = Measurement(PROBABILITY, frame, cut, limit=limit)
            rows = self.rows(asked, [item.question for item in items])
            return Ratings(np.array([row["probability"] for row in rows]))
        replies = [""] * len(items)
        if way.after:
            replies = [self.reader.chat.quote(row["reply"]) for row in self.answers(items, cut)]
        rows = self.rows(rating(way, cut), map(way.prompt, items, replies))
        values, labels = list(way.values.values()), np.array([row["labels"] for row in rows])
        answered, sure = labels.any(1), np.full(len(rows), np.nan)
        sure[answered] = stats.confidence(labels[answered], values)
        return Ratings(sure, labels, values, way.format)

    def perplexity_ratio(self, cut: Cut | None) -> float:
        if cut is None:
            return 1.0
        healthy, lesioned = self.source.fluency(), self.source.fluency(cast(Any, cut))
        extra = sum(b["loss"] - a["loss"] for a, b in zip(healthy, lesioned, strict=True))
        return math.exp(extra / sum(row["tokens"] for row in healthy))

    def trials(
        self, asked: Sequence[Problems], label: str, cut: Cut | None, read: Sequence[Way]
    ) -> list[Trial]:
        everything = [item for own in asked for item in own.items]
        self.answers(everything, cut)  # all tasks share their passes
        for way in read:
            self.rate(way, everything, cut)
        return [self.trial(own, label, cut, read) for own in asked]

    def trial(self, own: Problems, label: str, cut: Cut | None, read: Sequence[Way]) -> Trial:
        rows = self.answers(own.items, cut)
        formed = [row["finished"] and fixtures.well_formed(own.task, row["reply"]) for row in rows]
        right = np.array(self.right(own, cut))
        return Trial(
            problems=own,
            lesion=label,
            replies=[row["reply"] for row in rows],
            finished=[row["finished"] for row in rows],
            right=right,
            malformed=~right & ~np.array(formed),
            ratings={name_of(way): self.rate(way, own.items, cut) for way in read},
            perplexity_ratio=partial(self.perplexity_ratio, cut),
        )

    def survey(self, problems: Problems, frame: Frame) -> lesion.Sums:
        """The healthy model's sums over these items, as one group."""
        questions = [item.question for item in problems.items]
        answers = [item.accepted[0] for item in problems.items]
        name, count = digest([questions, answers, asdict(frame)])[:20], len(questions)
        if name in self.sums:
            return self.sums[name]
        steps = partial(lesion.survey, self.reader, questions, answers, frame, torch.ones(1, count))
        if self.folder:
            device = self.reader.model.device
            sums = ranking.finish_survey(self.folder / name, count, device, problems.name, steps)
        else:
            with console.progress(printable(problems.name), total=count) as bar:
                for done, sums in steps():  # noqa: B007
                    bar.update(done - bar.n)
        self.sums[name] = lesion.Sums(**{part: value.cpu() for part, value in vars(sums).items()})
        return self.sums[name]

    def activations(self, ids: Sequence[int], start: int = 0) -> Tensor:
        """The healthy model's, from token `start` on: [tokens, *site table]."""
        model = self.reader.model
        sites = lesion.activations(Cache(model, 1, len(ids)), [Span(0, 0, ids)])
        tokens = torch.cat([site[start : len(ids)] for site in sites], dim=1)
        return tokens.view(len(tokens), model.config.layers, -1).float().cpu()

    def last_activations(self, question: str, frame: Frame) -> Tensor:
        """The healthy model's, at the prompt's last token: [*site table]."""
        prefix, [rest] = self.reader.chat.prompts(frame, [question])
        ids = [*prefix, *rest]
        return self.activations(ids, len(ids) - 1)[0]


def rating(way: Readout, cut: Cut | None) -> Measurement:
    return Measurement("confidence", way.frame, cut, labels=tuple(way.values))
