"""How numbers, statuses and conditions are written, the same in every table, plot and sentence."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qwen_lesion.report import document as doc

if TYPE_CHECKING:
    from qwen_lesion.stats import Interval

NOT_EVALUATED, NOT_ESTIMABLE = "not evaluated", "not estimable"
TOO_FEW = "too few right or wrong answers"
UNRELIABLE = "unreliable: it rests on a confidence whose label mass is under the R1 threshold"
CONDITIONS = {
    "healthy": "healthy",
    "sham": "sham",
    "targeted": "targeted",
    "repaired": "repaired",
    "answer_only": "answer-only",
    "observer": "observer",
    "history_matched": "history-matched",
    "history_sham": "history sham",
    "history_repaired": "history repaired",
    "random_heads": "random heads",
    "random_heads_matched": "matched heads",
    "random_neurons": "random neurons",
    "random_neurons_matched": "matched neurons",
}
METRICS = {
    "specificity_index": "Specificity index",
    "awareness_margin": "Awareness margin",
    "observer_margin": "Observer margin",
    "probe_auroc": "Probe AUROC",
}


@dataclass(frozen=True)
class Estimate:
    """A figure of results.json, which never travels without the word on its reliability."""

    figure: Interval | None
    unreliable: bool = False
    absent: str = NOT_ESTIMABLE

    @property
    def bounded(self) -> bool:
        return self.figure is not None and self.figure["low"] is not None

    @property
    def side(self) -> int:
        """1 if the whole interval is above 0, -1 if it is below, and otherwise 0."""
        if self.figure is None or self.figure["low"] is None or self.figure["high"] is None:
            return 0
        return int(self.figure["low"] > 0) - int(self.figure["high"] < 0)

    @property
    def digits(self) -> str:
        if (found := self.figure) is None:
            return self.absent
        bounds = f"[{number(found['low'])}, {number(found['high'])}]"
        return f"{number(found['estimate'])} {bounds if self.bounded else '(no interval)'}"

    @property
    def rounded(self) -> str:
        """The estimate alone, for a sentence."""
        if self.figure is None:
            return self.absent
        return marked_text(number(self.figure["estimate"]), self.unreliable)

    @property
    def cell(self) -> str | doc.Span:
        return marked(self.digits, self.unreliable and self.figure is not None)

    def __str__(self) -> str:
        """For a sentence."""
        return marked_text(self.digits, self.unreliable and self.figure is not None)


def number(value: float | None, places: int = 3) -> str:
    return NOT_ESTIMABLE if value is None else f"{value:z.{places}f}"


def percent(level: float) -> str:
    return f"{100 * level:g}%"


def point(value: float | None, unreliable: bool) -> str | doc.Span:
    return marked(number(value), unreliable and value is not None)


def marked(text: str, unreliable: bool) -> str | doc.Span:
    return doc.Span(text, "unreliable") if unreliable else text


def marked_text(text: str, unreliable: bool) -> str:
    """The same, for a sentence or a plot."""
    return f"{text} {doc.MARK}" if unreliable else text


def status(name: str) -> doc.Span:
    words = name.replace("_", " ")
    if name in ("passed", "met", "supported", "confirmed"):
        return doc.Span(words, "good")
    bad = name in ("failed", "missed", "not_supported", "invalid")
    return doc.Span(words, "bad" if bad else "neutral")


def verdict(name: str, unreliable: bool) -> doc.Text:
    return (status(name), " ", marked("unreliable", True)) if unreliable else status(name)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}" + ("" if amount == 1 else "s")


def size(family: str, amount: int) -> str:
    return count(amount, family.removesuffix("s"))


def series(names: Iterable[str], joint: str = "and") -> str:
    *first, last = names
    return f"{', '.join(first)} {joint} {last}" if first else last


def readout(name: str) -> str:
    """R1 reads each task's confidence, and as TASK_answer the options of multiple choice."""
    return name.removesuffix("_answer") + " answer" * name.endswith("_answer")


def yes(flag: bool) -> str:
    return "yes" if flag else "no"


def table(header: Sequence[str], rows: Iterable[Sequence[doc.Text]]) -> Iterator[doc.Block]:
    """A table, and under it the meaning of the mark if any cell carries one."""
    rows = list(rows)
    yield doc.Table(header, rows)
    parts = (part for row in rows for cell in row for part in doc.spans(cell))
    if any(isinstance(part, doc.Span) and part.style == "unreliable" for part in parts):
        yield doc.Paragraph(f"{doc.MARK} {UNRELIABLE}.")
