"""From blocks of draws to intervals, and the questions that rules ask of an interval.

A function of one block returns a record with `pending(draws)` wherever an interval belongs.
`fill` calls it on every block, and returns the record with the intervals in place.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import numpy as np

from qwen_lesion import stats
from qwen_lesion.prereg.conclude.bootstrap import Draws
from qwen_lesion.prereg.design.schema import Bootstrap
from qwen_lesion.stats import Array, Interval

Record = TypeVar("Record")


class Tally:
    """One statistic's draws. A percentile needs only the extreme ones, so the rest are counted."""

    def __init__(self, values: Array) -> None:
        self.estimate = float(values[0])
        self.kept = values[1:][~np.isnan(values[1:])]
        self.defined, self.dropped = len(self.kept), len(values) - 1 - len(self.kept)
        gaps = self.kept - self.estimate
        self.sums = np.array([gaps.sum(), gaps @ gaps])

    def extend(self, more: "Tally", tail: int) -> None:
        self.kept = np.delete(np.sort(np.r_[self.kept, more.kept]), slice(tail, -tail))
        self.defined += more.defined
        self.dropped += more.dropped
        self.sums += more.sums

    def interval(self, rule: Bootstrap) -> Interval | None:
        left_out = self.defined - len(self.kept)
        middle = np.full(left_out, np.median(self.kept) if left_out else 0)  # between the tails
        values = np.r_[self.estimate, self.kept, middle, np.full(self.dropped, np.nan)]
        return stats.interval(values, rule["level"], rule["max_undefined"])

    def variance(self) -> float:
        """Of the estimate and the defined draws."""
        gap, square = self.sums / (1 + self.defined)
        return max(float(square - gap**2), 0.0)


def pending(values: Array) -> Any:
    """Stands where the interval of these values, [1 + draws], will be."""
    return Tally(values)


def gather(figures: Callable[[Draws], Record], blocks: Iterable[Draws], rule: Bootstrap) -> Record:
    """The first block's record, whose tallies have seen all blocks."""
    tail = math.ceil(rule["draws"] * (1 - rule["level"]) / 2) + 2
    records = map(figures, blocks)
    first = next(records)
    for record in records:
        for tally, more in zip(_tallies(first), _tallies(record), strict=True):
            tally.extend(more, tail)
    return first


def fill(figures: Callable[[Draws], Record], blocks: Iterable[Draws], rule: Bootstrap) -> Record:
    def filled(tree: object) -> object:
        if isinstance(tree, dict):
            return {key: filled(value) for key, value in tree.items()}
        if isinstance(tree, list | tuple):
            return list(map(filled, tree))
        return tree.interval(rule) if isinstance(tree, Tally) else tree

    return cast(Record, filled(gather(figures, blocks, rule)))


def _tallies(tree: object) -> Iterator[Tally]:
    if isinstance(tree, Tally):
        yield tree
    elif isinstance(tree, dict | list | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _tallies(branch)


def estimate(figure: Interval | None) -> float:
    """Whatever is missing is NaN here, and so meets no threshold."""
    return math.nan if figure is None else figure["estimate"]


def low(figure: Interval | None) -> float:
    return math.nan if figure is None or figure["low"] is None else figure["low"]


def high(figure: Interval | None) -> float:
    return math.nan if figure is None or figure["high"] is None else figure["high"]


def bounded(figure: Interval | None) -> bool:
    return not math.isnan(low(figure))


def holds(figure: Interval | None, value: float) -> bool:
    """Intervals are closed, so [0, 0] holds 0."""
    return low(figure) <= value <= high(figure)


def show(figure: Interval | None) -> str:
    if figure is None:
        return "not estimable"
    bounds = f"[{low(figure):.3f}, {high(figure):.3f}]" if bounded(figure) else "(no interval)"
    return f"{figure['estimate']:.3f} {bounds}"
