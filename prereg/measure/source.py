"""Items and a condition -> rows. Dev, rehearsal and holdout all measure through `RowSource.rows`.

A RowSource measures a row only if its store lacks it. That is how a run resumes, why nothing is
measured twice, and how a RowSource with no engine repeats every decision from a bundle's rows alone.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from functools import cached_property

import numpy as np

from qwen_lesion import fixtures, readout
from qwen_lesion.fixtures import Item
from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.prereg.design import prompts
from qwen_lesion.prereg.design.protocol import Protocol, digest
from qwen_lesion.prereg.measure.rows import Rows, Sample
from qwen_lesion.readout import Frame
from qwen_lesion.runner import console
from qwen_lesion.runner.journal import RowStore


@dataclass(frozen=True)
class LesionSpec:
    """A lesion, by its components' numbers and by whose means replace them."""

    family: str
    components: tuple[int, ...]
    means: int  # a split's index, or the count of splits for the means over all of dev

    @classmethod
    def parse(cls, stored: Json) -> "LesionSpec":
        return cls(stored["family"], tuple(stored["components"]), stored["means"])

    @cached_property
    def name(self) -> str:
        return f"{len(self.components)}-{self.family}-{digest([self.means, *self.components])[:12]}"


@dataclass(frozen=True)
class Measurement:
    """One measurement, which gives a row for each text."""

    branch: str  # "answer", "confidence", "fluency" or "parameters"
    frame: Frame = field(default_factory=Frame)
    cut: LesionSpec | None = None
    mode: str = "cut"  # "sham" writes the sites' own values back; "repaired" follows a real cut

    @property
    def name(self) -> str:
        condition = f"{self.mode}-{self.cut.name}" if self.cut else "healthy"
        return f"{self.branch}/{condition}/{digest(asdict(self.frame))[:12]}"


BranchRows = tuple[list[Json], list[Json]]  # the answer branch's rows, and the confidence branch's
# After each forward pass, the rows that it finished, by their text's index.
Measure = Callable[[Measurement, Sequence[str]], Iterator[dict[int, Json]]]


def no_engine(ask: Measurement, texts: Sequence[str]) -> Iterator[dict[int, Json]]:
    raise Refusal(f"the evidence lacks {len(texts)} rows of {ask.name}, which the rules call for")


@dataclass
class RowSource:
    protocol: Protocol
    store: RowStore
    measure: Measure = no_engine
    asked: dict[Measurement, Mapping[str, str]] = field(default_factory=dict)  # for replays

    def rows(self, ask: Measurement, texts: Mapping[str, str]) -> list[Json]:
        """One row for each text, which is given under its item's id."""
        name = ask.name
        self.asked[ask] = texts
        if missing := [key for key in texts if key not in self.store.rows.get(name, ())]:
            passes = self.measure(ask, [texts[key] for key in missing])
            with console.progress(ask.branch, total=len(missing)) as bar:
                for done in console.whole_steps(passes):
                    self.store.add(name, {missing[index]: row for index, row in done.items()})
                    bar.update(len(done))
        return [self.store.rows[name][key] for key in texts]

    def answers(
        self, items: Sequence[Item], cut: LesionSpec | None = None, mode: str = "cut"
    ) -> list[Json]:
        texts = {item.id: prompts.answer_question(item.task, item.problem) for item in items}
        return self.rows(
            Measurement("answer", prompts.answer_frame(self.protocol), cut, mode), texts
        )

    def confidences(
        self, items: Sequence[Item], frame: Frame, cut: LesionSpec | None = None, mode: str = "cut"
    ) -> list[Json]:
        texts = {i.id: prompts.confidence_question(self.protocol, i.problem) for i in items}
        return self.rows(Measurement("confidence", frame, cut, mode), texts)

    def both(
        self, items: Sequence[Item], frame: Frame, cut: LesionSpec | None = None, mode: str = "cut"
    ) -> BranchRows:
        """S11: the two branches, in separate contexts under one condition."""
        return self.answers(items, cut, mode), self.confidences(items, frame, cut, mode)

    def fluency(self, cut: LesionSpec | None = None) -> list[Json]:
        paragraphs = fixtures.paragraphs()[: self.protocol["fluency"]["paragraphs"]]
        return self.rows(
            Measurement("fluency", cut=cut), {str(i): p for i, p in enumerate(paragraphs)}
        )

    def accuracy(
        self, items: Sequence[Item], cut: LesionSpec | None = None, mode: str = "cut"
    ) -> Fraction:
        return Fraction(sum(map(correct, items, self.answers(items, cut, mode))), len(items))

    def drop(self, items: Sequence[Item], cut: LesionSpec, mode: str = "cut") -> Fraction:
        """Healthy accuracy minus the condition's, in exact counts."""
        return self.accuracy(items) - self.accuracy(items, cut, mode)

    def after_history(self, support: Sequence[Item], cut: LesionSpec, number: int) -> Frame:
        """S28: the confidence frame that opens with this lesion's answers to the support items."""
        shown = prompts.history_items(self.protocol, support)
        pairs = zip(shown, self.answers(shown, cut), strict=True)
        entries = [
            (item, str(row.get("quoted", row["reply"])), correct(item, row)) for item, row in pairs
        ]
        history = prompts.history(self.protocol, entries)
        return prompts.confidence_frame(self.protocol, number, history)

    def condition(self, items: Sequence[Item], members: Sequence[BranchRows]) -> Rows:
        """The members' rows as arrays, for the statistics."""
        midpoints = self.protocol["confidence"]["midpoints"]

        def fields(item: Item, answer: Json, rating: Json) -> Json:
            return {
                "correct": correct(item, answer),
                "finished": answer["finished"],
                "well_formed": fixtures.well_formed(item.task, answer["reply"]),
                "choice": {"A": 0, "B": 1}.get(answer["reply"].strip(), -1)
                if answer["finished"]
                else -1,
                "confidence": readout.confidence(rating["labels"], midpoints),
                "mass": sum(rating["labels"]),
                "bin": rating["labels"].index(max(rating["labels"])),
                "probe": rating.get("probe", 0.0),
            }

        table = [list(map(fields, items, *member)) for member in members]
        return Rows(**{k: np.array([[row[k] for row in m] for m in table]) for k in table[0][0]})


def correct(item: Item, answer: Json) -> bool:
    """S10: a reply that has not stopped is wrong."""
    return bool(answer["finished"]) and fixtures.score(item.task, item.accepted, answer["reply"])


def sample(
    items: Sequence[Item], conditions: dict[str, Rows], matched: Mapping[str, list[bool]] = {}
) -> Sample:
    task, stratum, cluster = np.array([(i.task, i.stratum, i.cluster) for i in items]).T
    return Sample(task, stratum, cluster, conditions, {k: np.array(v) for k, v in matched.items()})
