"""What a run folder and a published result both give: a model, dev items, lesions and rankings."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from qwen_lesion import lesion, qwen3
from qwen_lesion.lab import readouts
from qwen_lesion.lab.answers import Answers
from qwen_lesion.lab.components import Names
from qwen_lesion.lab.cuts import Cut, Owner, Values, named
from qwen_lesion.lab.loading import Options, full_name
from qwen_lesion.lab.measuring import rating
from qwen_lesion.lab.model import Model
from qwen_lesion.lab.ranking import Ranking
from qwen_lesion.lab.readouts import Way
from qwen_lesion.lab.tasks import Problems
from qwen_lesion.migrate import studies as earlier
from qwen_lesion.prereg import FORMAT, Record, Refusal, prompts
from qwen_lesion.prereg.items import Public
from qwen_lesion.prereg.rows import LesionSpec, Measurement, Prompt, RowTable
from qwen_lesion.prereg.source import key
from qwen_lesion.prereg.study import Study
from qwen_lesion.runner import archive, bundle, location, machine, printable


@dataclass(eq=False, repr=False)
class Recorded(ABC):
    """A study that has been run. Its folder is only ever read."""

    folder: Path
    version: int  # the format of its files
    study: Study  # with the results of its finished dev phases
    model_name: str
    copy: str | None  # of the model, if the protocol's name does not lead to it
    options: Options

    @property
    @abstractmethod
    def dev_rows(self) -> RowTable:
        """All that its dev phases measured."""

    @property
    @abstractmethod
    def code(self) -> dict[str, str]:
        """The hashes of the code that measured them."""

    @property
    @abstractmethod
    def execution(self) -> Record:
        """The device that did, with its packages and its mode."""

    @abstractmethod
    def listed_problems(self) -> frozenset[str] | None:
        """The hashes of all its public problems, once it has a bundle."""

    @abstractmethod
    def lesion_means(self, split: int) -> Values:
        """Those that its lesions wrote."""

    @abstractmethod
    def means(self, split: int) -> Values:
        """Of every component, over one split's items, or with -1 over all of dev."""

    def __repr__(self) -> str:
        gates = ", ".join(f"{name} {gate['status']}" for name, gate in self.study.gates.items())
        heading = f"{self.folder}: {self.target} in {self.name}; {gates}"
        return "\n".join([printable(heading), *map(repr, self.lesions + self.second_family)])

    @property
    def target(self) -> str:
        return str(self.study.protocol["target"])

    @property
    def name(self) -> str:
        """Of its model."""
        return full_name(self.model_name, self.study.protocol["model"]["revision"])

    @property
    def model_files(self) -> dict[str, str]:
        return dict(self.study.results["register"]["model"]["files"])

    @cached_property
    def owner(self) -> Owner:
        return Owner.of(self.name, self.model_files, qwen3.Config(**self.study.shape))

    @cached_property
    def model(self) -> Model:
        """Loaded when first needed, and only if its files are the recorded ones."""
        place, recorded = (
            location.recorded(self.study.protocol["model"], self.copy),
            self.model_files,
        )
        if self.version == 1:  # it hashed fewer of a tokenizer's files
            recorded = machine.file_hashes(place.folder(weights=True)) | recorded
        bench = self.options.bench(self.study.plan, place, recorded)
        chosen = self.study.format if "r1" in self.study.results else None
        return Model(self.owner, bench, chosen, list(self.dev.values()))

    def changed_files(self) -> list[str]:
        return archive.differing(self.code, bundle.own_code())

    @cached_property
    def dev(self) -> dict[str, Problems]:
        """By task. They are drawn again, so after a change of code they are checked."""
        public, tasks = earlier.public(self.study, self.version), self.study.plan.tasks
        if self.changed_files() and not self.vouches_for(public):
            raise Refusal(
                f"the code has changed since {self.folder} was run, and its record does not "
                "show that the items drawn now are its dev items: use the version that made it"
            )
        return {name: Problems(tasks[name], tuple(public.dev.of(name))) for name in tasks}

    def vouches_for(self, public: Public) -> bool:
        """Whether a dev phase measured each dev item, or the bundle lists these very problems."""
        measured = {own for rows in self.dev_rows.values() for own in rows}
        for item in public.dev.items:
            rated = prompts.confidence_question(self.study.protocol, item.problem)
            keys = {item.id, key(Prompt(item.question)), key(Prompt(rated))}  # format 1 used the id
            if not keys & measured:
                return self.listed_problems() == public.hashes
        return True

    def screen(self, split: int = 0) -> dict[str, Problems]:
        """S18: the dev items that this split's means and ranking have not seen."""
        rule = self.study.protocol["splits"]
        if not isinstance(split, int) or not 0 <= split < len(rule["seeds"]):
            last = len(rule["seeds"]) - 1
            raise ValueError(f"this study's splits are numbered 0 to {last}, not {split!r}")
        return {t: own.subset(rule["screen"], rule["seeds"][split]) for t, own in self.dev.items()}

    def ranked_on(self, split: int) -> list[Problems]:
        """The other dev items, task by task."""
        screen = self.screen(split)
        return [
            replace(own, items=tuple(item for item in own.items if item not in screen[task].items))
            for task, own in self.dev.items()
        ]

    def seen(self, split: int) -> frozenset[str]:
        return frozenset[str]().union(*(own.hashes for own in self.ranked_on(split)))

    def require_ranking(self) -> None:
        if "rank" not in self.study.results:
            raise ValueError(f"{self.folder} has no ranking: make one with .model.rank(task)")

    def ranking(self, split: int = 0) -> Ranking:
        """The target's, as far as the protocol's grid goes."""
        self.require_ranking()
        seen, found = self.seen(split), self.study.results["rank"]["splits"][split]
        order, scores, target, config = {}, {}, {}, self.owner.config
        for family, own in found.items():
            count = config.layers * lesion.per_layer(config, family)
            order[family] = own["components"]
            scores[family], target[family] = np.full((2, count), np.nan)
            scores[family][order[family]] = own["scores"]
            target[family][order[family]] = own["target"]
        scores["heads"] = np.ravel(found["heads"]["map"])
        others = {family: target[family] - scores[family] for family in found}  # their mean
        by_task = {self.target: target, "other_tasks": others}
        return Ranking(self.target, self.means(split), order, scores, by_task, seen, self.resampled)

    def resampled(self, seed: int) -> Values:
        return self.model.resampled([self.dev[t] for t in self.study.protocol["off_target"]], seed)

    def cut(self, *names: Names, strength: float = 1.0, to: str = "mean", seed: int = 0) -> Cut:
        """Components or blocks by name. Means are over all of dev."""
        values = partial(self.means, -1), partial(self.resampled, seed)
        return named(self.owner, names, strength, to, *values)

    def taken(self, spec: LesionSpec, title: str) -> Cut:
        components = tuple((spec.family, number) for number in spec.components)
        return Cut(self.lesion_means(spec.means), components, 1.0, title, self.seen(spec.means))

    @property
    def has_lesions(self) -> bool:
        return "l1" in self.study.results

    @cached_property
    def lesions(self) -> list[Cut]:
        """Empty before L1. If L1 failed, a split that confirmed none gives its best candidate."""
        specs = self.study.lesions if self.has_lesions else []
        return [self.taken(spec, f"lesion {k}") for k, spec in enumerate(specs, 1)]

    @cached_property
    def second_family(self) -> list[Cut]:
        """S23: one lesion at most."""
        specs = self.study.second if self.has_lesions else []
        return [self.taken(spec, "second family") for spec in specs]

    def ask(
        self,
        *cuts: Cut | Iterable[Cut],
        items: int | None = None,
        seed: int = 0,
        readouts: Way | Iterable[Way] = readouts.REGISTERED,
        format: str | None = None,
    ) -> Answers:
        """`Model.ask` on every task's dev items: all, or so many of each task."""
        asked = list(self.dev.values())
        return self.model.ask(
            asked, *cuts, items=items, seed=seed, readouts=readouts, format=format
        )

    def same_conditions(self) -> bool:
        """Whether the model runs here as it did in the study: code, dtype, device and packages."""
        here = machine.describe(self.model.reader.model.device) | {"mode": "batched"}
        same_dtype = self.model.dtype == self.study.protocol["model"]["dtype"]
        return here.items() <= self.execution.items() and same_dtype and not self.changed_files()

    def adopt_rows(self) -> None:
        """Let the dev rows that the study recorded, healthy and lesioned, stand for new ones."""
        if "r1" not in self.study.results:
            return
        source, model = self.study.source, self.model
        device = self.execution["bits"] if self.version == FORMAT else ""  # in a row's name
        specs = self.study.lesions + self.study.second if self.lesions else []
        for spec, cut in zip(
            [None, *specs], [None, *self.lesions, *self.second_family], strict=True
        ):
            answering = source.answering([], spec).asked
            asked_here = {
                answering: replace(answering, cut=cut),
                source.rating([], self.study.format, spec).asked: rating(model.confidence, cut),
                (fluency := Measurement("fluency", cut=spec)): replace(fluency, cut=cut),
            }
            for theirs, ours in asked_here.items():
                rows = self.dev_rows.get(replace(theirs, device=device).name, {})
                model.bench.log.rows.setdefault(ours.name, {}).update(rows)
