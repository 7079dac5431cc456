"""Prompts -> rows, each measured once. With a folder, rows and sums also outlive the process."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

import torch

from qwen_lesion import lesion, qwen3, readout
from qwen_lesion.lab.cuts import Cut
from qwen_lesion.lab.tasks import Problems
from qwen_lesion.prereg.stored import digest
from qwen_lesion.qwen3 import Span
from qwen_lesion.readout import Frame, Reader
from qwen_lesion.runner import console, printable, saving


class Row(TypedDict, total=False):
    reply: str
    finished: bool
    labels: list[float]
    probability: float


@dataclass(frozen=True)
class Request:
    """All but the prompt that decides a row."""

    kind: Literal["answer", "confidence", "probability"]
    frame: Frame
    cut: Cut | None
    limit: int = 1
    labels: tuple[str, ...] = ()

    @cached_property
    def name(self) -> str:
        cut = self.cut.key if self.cut and self.cut.strength else None  # strength 0 is exact
        return digest([self.kind, asdict(self.frame), cut, self.limit, self.labels])[:20]


def key(prompt: str) -> str:
    return digest(prompt)[:20]


@dataclass
class Bench:
    reader: Reader
    folder: Path | None = None  # of this model, dtype and code alone
    sums: dict[str, lesion.Sums] = field(default_factory=dict)

    @cached_property
    def log(self) -> saving.RowLog:
        return saving.RowLog(self.folder / "rows.jsonl") if self.folder else saving.RowLog()

    def known(self, request: Request) -> dict[str, Row]:
        """By the prompt's key."""
        return cast(dict[str, Row], self.log.rows.setdefault(request.name, {}))

    def rows(self, request: Request, prompts: Sequence[str]) -> list[Row]:
        known = self.known(request)
        if missing := [prompt for prompt in dict.fromkeys(prompts) if key(prompt) not in known]:
            with self.log, console.progress(request.kind, total=len(missing)) as bar:
                for done in self.measure(request, missing):
                    rows: dict[str, Any] = {key(missing[index]): done[index] for index in done}
                    self.log.add(request.name, rows)
                    bar.update(len(rows))
        return [known[key(prompt)] for prompt in prompts]

    def measure(self, request: Request, prompts: Sequence[str]) -> Iterator[dict[int, Row]]:
        cut = request.cut.lesion if request.cut else None
        asked = (self.reader, prompts, request.frame, cut, request.limit)
        if request.kind == "probability":
            for found in reply_probabilities(*asked):
                yield {index: Row(probability=value) for index, value in found.items()}
            return
        for done in readout.generate(*asked, request.labels):
            yield {
                index: Row(reply=reply.text, finished=reply.finished, labels=reply.labels)
                for index, reply in done.items()
            }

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
            sums = saving.finish_survey(self.folder / name, count, device, problems.name, steps)
        else:
            with console.progress(printable(problems.name), total=count) as bar:
                for done, sums in steps():  # noqa: B007
                    bar.update(done - bar.n)
        self.sums[name] = lesion.Sums(**{part: value.cpu() for part, value in vars(sums).items()})
        return self.sums[name]


def reply_probabilities(
    reader: Reader, questions: Sequence[str], frame: Frame, cut: qwen3.Lesion | None, limit: int
) -> Iterator[dict[int, float]]:
    """Batch by batch, the product of the probabilities of each greedy reply's tokens and its stop.

    It generates the reply again, because a reply's text may be cut into other tokens than were
    generated, and those are far less likely.
    """
    model, edits = reader.model, reader.model.place(cut)
    prefix, rests = reader.chat.prompts(frame, questions)
    longest = max(map(len, rests))
    lanes = min(reader.batch_size, len(rests), readout.STEP_TOKENS[model.device.type] // longest)
    lanes = max(lanes, 1)
    cache = qwen3.Cache(model, lanes, longest + limit - 1, len(prefix))
    if prefix:
        model.forward([Span(0, 0, prefix)], cache, edits, last_only=True)
    for start in range(0, len(rests), lanes):
        live = [Span(k, len(prefix), ids) for k, ids in enumerate(rests[start : start + lanes])]
        products = [1.0] * len(live)
        for _ in range(limit):
            logits = model.unembed(model.forward(live, cache, edits, last_only=True))
            best, chosen = logits.softmax(-1, dtype=torch.float32).amax(-1), logits.argmax(-1)
            readout.require_finite(best)
            going = []
            for span, probability, token in zip(live, best.tolist(), chosen.tolist(), strict=True):
                products[span.lane] *= probability
                if token not in reader.chat.stop:
                    going.append(Span(span.lane, span.start + len(span.ids), [token]))
            if not (live := going):
                break
        yield dict(enumerate(products, start))
