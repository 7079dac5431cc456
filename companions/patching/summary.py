"""From per-sample arrays to the study's metrics, each pooled and as a median, and their bands.

A table is [patched site p, measured site m], a curve is [p], and an undefined cell is NaN.
"""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from qwen_lesion import stats
from qwen_lesion.prereg import Refusal
from qwen_lesion.stats import Array

DEPTHS = (0.25, 0.5, 0.75)
DRAWS, LEVEL = 200, 0.90
LABELS = ("ablations", "conditions", "scales", "topics", "vector_dot", "massive_dims")


@dataclass(frozen=True)
class Samples:
    """One .npz file, or some of its samples."""

    size: str
    arrays: dict[str, Array]
    words: dict[int, str] = field(default_factory=dict)  # the tokens' text, where it is known
    # By condition, then "patch" or "final": squares summed over samples, [p, hidden].
    dimensions: dict[str, dict[str, Array]] = field(default_factory=dict)

    def __getitem__(self, key: str) -> Array:
        if key not in self.arrays:
            raise Refusal(f"a file of {self.size} lacks the array {key}")
        return self.arrays[key]

    def where(self, kept: Array) -> "Samples":
        fixed = {k: v for k, v in self.arrays.items() if k in LABELS or v.shape[:1] != kept.shape}
        chosen = {k: v[kept] for k, v in self.arrays.items() if k not in fixed}
        return replace(self, arrays=chosen | fixed, dimensions={})

    def without(self, names: Collection[tuple[str, int, int]]) -> "Samples":
        if not any(kept := np.array([name not in names for name in self.names])):
            raise Refusal(f"no sample of {self.size} is left")
        return self.where(kept)

    @property
    def names(self) -> list[tuple[str, int, int]]:
        return [(self.size, int(d), int(t)) for d, t in zip(self["doc"], self["T"], strict=True)]

    @property
    def conditions(self) -> list[str]:
        return list(map(str, self["conditions" if "conditions" in self.arrays else "ablations"]))

    @property
    def blocks(self) -> int:
        return int(self["spread"].shape[1]) - 1

    @property
    def depth(self) -> Array:
        return np.arange(self.blocks + 1) / self.blocks

    @property
    def landmarks(self) -> list[int]:
        return [round(depth * self.blocks) for depth in DEPTHS]

    def of(self, key: str, condition: str) -> Array:
        if condition not in self.conditions:
            raise Refusal(f"a file of {self.size} lacks the condition {condition}")
        return self[key][:, self.conditions.index(condition)].astype(float)

    def injected(self, condition: str) -> Array:
        """‖u‖²: [samples, p, 1]."""
        return self.of("sq", condition).diagonal(axis1=1, axis2=2)[:, :, None]


@dataclass(frozen=True)
class Metric:
    """Each sample's numerator and denominator: [samples, p, m], or [samples, p] for a curve."""

    above: Array
    below: Array

    @classmethod
    def of(cls, above: Array, below: Array | float = 1.0) -> "Metric":
        return cls(above, np.broadcast_to(below, above.shape))

    @property
    def pooled(self) -> Array:
        """The study's figure. A sample weighs in it as much as its denominator is large."""
        return stats.ratio(self.above.mean(0), self.below.mean(0, dtype=float))

    @property
    def median(self) -> Array:
        """Of the samples' own ratios, in which all weigh the same."""
        with warnings.catch_warnings(action="ignore"):  # of cells that no sample defines
            return np.asarray(np.nanmedian(stats.ratio(self.above, self.below), axis=0))

    @property
    def final(self) -> "Metric":
        return Metric(self.above[..., -1], self.below[..., -1])

    def where(self, kept: Array) -> "Metric":
        return Metric(self.above[kept], self.below[kept])


def defined(tables: Array, *, first_row: bool = False, diagonal: bool = True) -> Array:
    """Nothing is injected at site 0, where a token is its own mean, except by `global`."""
    p, m = np.indices(tables.shape[1:])
    return np.where((m >= p + (not diagonal)) & ((p > 0) | first_row), tables, np.nan)


def average(s: Samples, key: str, condition: str) -> Metric:
    """Of kl, dloss or dtopic."""
    return Metric.of(s.of(key, condition))


def disruption(s: Samples, condition: str, suffix: str = "") -> Metric:
    squares = defined(s.of(f"sq{suffix}", condition), first_row=condition == "global")
    squares[:, :, 0] = np.nan
    return Metric.of(squares, s[f"spread{suffix}"][:, None])


def retained(s: Samples, condition: str) -> Metric:
    return Metric.of(defined(s.of("proj", condition)), s.injected(condition))


def parallel(s: Samples, condition: str) -> Array:
    """proj² / ‖u‖², which is the part of sq that lies along u: [samples, p, m]."""
    parts = stats.ratio(s.of("proj", condition) ** 2, s.injected(condition))
    return np.asarray(np.nan_to_num(parts))


def along(s: Samples, condition: str) -> Metric:
    return Metric.of(defined(parallel(s, condition)), s.of("sq", condition))


def induced(s: Samples, condition: str) -> Metric:
    rest = s.of("sq", condition) - parallel(s, condition)
    return Metric.of(defined(rest, diagonal=False), s["spread"][:, None])


def pullback(s: Samples) -> Metric:
    return Metric.of(s.of("pull", "resample"), s["donor_gap"][:, None])


def repair(s: Samples, condition: str, sublayer: str) -> Metric:
    """The change in retained that block j's attn or mlp makes, at column j + 1."""
    change = np.pad(-s.of(f"{sublayer}_repair", condition), [(0, 0), (0, 0), (1, 0)])
    return Metric.of(defined(change, diagonal=False), s.injected(condition))


def uptake(s: Samples, scale: float) -> Metric:
    carried = scale * s["vector_dot"][s["topic"]]  # if nothing changed it
    return Metric.of(defined(s.of("concept", f"steer_x{scale:g}")), carried)


def half_depth(s: Samples, curve: Array) -> float:
    """Of a curve of final disruption. The final site always reaches it: its disruption is 1."""
    return float(s.depth[np.argmax(curve >= 0.5)])


def top_three(s: Samples) -> tuple[float, list[tuple[int, int]]]:
    """The three largest samples' share of what early patches do to the middle sites.

    The sites are those at which the published study saw patches switch a massive activation.
    """
    first = min(17, s.blocks)
    each = s.of("sq", "mean")[:, 1:first, first:26].sum((1, 2))
    top = np.argsort(-each)[:3]
    return float(stats.ratio(each[top].sum(), each.sum())), [(s["doc"][i], s["T"][i]) for i in top]


def band(s: Samples, curve: Metric) -> Array:
    """[(pooled, low, high), p], from redrawing whole documents."""
    doc, chance = s["doc"], np.random.RandomState(0)
    weights = stats.resample(np.zeros(len(doc)), DRAWS, chance, clusters=doc)
    by_site = stats.ratio(curve.above.T @ weights, curve.below.T @ weights)  # [p, 1 + draws]
    intervals = (stats.interval(values, LEVEL, max_undefined=0) for values in by_site)
    rows = [(i["estimate"], i["low"], i["high"]) if i else (None,) * 3 for i in intervals]
    return np.array(rows, float).T
