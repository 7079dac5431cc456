"""Items and a condition -> rows. Every rule gets its rows from a RowSource.

A source measures a row only if its store lacks it. That is how a run resumes, why nothing is
measured twice, and how a source with no model repeats every decision from a bundle's rows alone.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple, TypeVar

from qwen_lesion import fixtures
from qwen_lesion.fixtures import Item
from qwen_lesion.prereg import Refusal, prompts
from qwen_lesion.prereg.plan import Plan
from qwen_lesion.prereg.rows import LesionSpec, Measure, Measurement, Mode, Prompt, Row, RowTable
from qwen_lesion.prereg.stored import digest

T = TypeVar("T")


@dataclass
class RowStore:
    """Rows in memory. The runner hands in one that also saves them, and shows progress."""

    rows: RowTable = field(default_factory=dict)

    def add(self, name: str, rows: dict[str, Row]) -> None:
        self.rows.setdefault(name, {}).update(rows)

    def progress(self, label: str, steps: Sequence[T]) -> Iterable[T]:
        return steps


class Request(NamedTuple):
    asked: Measurement
    prompts: list[Prompt]


def no_model(asked: Measurement, missing: Sequence[Prompt]) -> Iterator[dict[int, Row]]:
    raise Refusal(f"the evidence lacks {len(missing)} rows of {asked.name}, which the rules need")


@lru_cache(maxsize=1 << 16)
def key(prompt: Prompt) -> str:
    return digest(prompt)[:20]


@dataclass
class RowSource:
    plan: Plan
    store: RowStore
    measure: Measure = no_model
    device: str = ""  # whose rows it gives, unless a measurement names another
    requests: list[Request] = field(default_factory=list)  # so far
    scores: dict[tuple[str, str], bool] = field(default_factory=dict)  # by item and reply

    def rows(self, asked: Measurement, wanted: list[Prompt]) -> list[Row]:
        """One row for each prompt."""
        asked = replace(asked, device=asked.device or self.device)
        self.requests.append(Request(asked, wanted))
        keys, known = list(map(key, wanted)), self.store.rows.get(asked.name, {})
        if missing := {k: prompt for k, prompt in zip(keys, wanted, strict=True) if k not in known}:
            order = list(missing)
            for done in self.measure(asked, list(missing.values())):
                self.store.add(asked.name, {order[index]: row for index, row in done.items()})
        return [self.store.rows[asked.name][own] for own in keys]

    def answering(
        self, items: Sequence[Item], cut: LesionSpec | None, mode: Mode = "cut", early: bool = False
    ) -> Request:
        """The answer branch. If `early`, a reply may end as soon as it must be wrong (S10)."""
        frame = prompts.answer_frame(self.plan.protocol)
        limit = self.plan.protocol["items"]["max_new_tokens"]
        ending = {name for name, task in self.plan.tasks.items() if early and task.may_end_early}
        wanted = [Prompt(i.question, i.accepted if i.task in ending else ()) for i in items]
        return Request(Measurement("answer", frame, cut, mode, self.plan.letters, limit), wanted)

    def rating(
        self,
        items: Sequence[Item],
        number: int,
        cut: LesionSpec | None,
        mode: Mode = "cut",
        history: str = "",
        expert: bool = False,
    ) -> Request:
        """The confidence branch in format `number`, perhaps after a history or about an expert."""
        protocol = self.plan.protocol
        frame = prompts.confidence_frame(protocol, number, history, expert)
        labels, plain = tuple(protocol["confidence"]["labels"]), not history and not expert
        wanted = [Prompt(prompts.confidence_question(protocol, i.problem, expert)) for i in items]
        return Request(Measurement("confidence", frame, cut, mode, labels, probed=plain), wanted)

    def answers(
        self, items: Sequence[Item], cut: LesionSpec | None = None, mode: Mode = "cut"
    ) -> list[Row]:
        return self.rows(*self.answering(items, cut, mode))

    def ratings(self, items: list[Item], number: int, cut: LesionSpec | None = None) -> list[Row]:
        return self.rows(*self.rating(items, number, cut))

    def fluency(self, cut: LesionSpec | None = None) -> list[Row]:
        paragraphs = fixtures.paragraphs()[: self.plan.protocol["fluency"]["paragraphs"]]
        return self.rows(Measurement("fluency", cut=cut), [Prompt(text) for text in paragraphs])

    def correct(self, item: Item, answer: Row) -> bool:
        """S10: a reply that has not stopped is wrong."""
        right = self.scores.get(pair := (item.id, answer["reply"]))
        if right is None:
            task = self.plan.tasks[item.task]
            right = self.scores[pair] = fixtures.score(task, item.accepted, answer["reply"])
        return right and bool(answer["finished"])

    def accuracy(self, items: Sequence[Item], answers: Sequence[Row]) -> Fraction:
        return Fraction(sum(map(self.correct, items, answers)), len(items))

    def drop(self, items: Sequence[Item], cut: LesionSpec, early: bool = True) -> Fraction:
        """Healthy accuracy minus the lesion's, in exact counts."""
        healthy, lesioned = self.answers(items), self.rows(*self.answering(items, cut, early=early))
        return self.accuracy(items, healthy) - self.accuracy(items, lesioned)

    def history(self, items: Sequence[Item], answers: Sequence[Row]) -> str:
        entries = zip(items, answers, map(self.correct, items, answers), strict=True)
        return prompts.history(self.plan.protocol, list(entries))
