"""From per-sample arrays to the study's metrics (P20-P22): ratios of means, with their bands.

A table is [patched site p, measured site m], a curve is [p], and an undefined cell is NaN.
"""

from collections.abc import Collection
from dataclasses import dataclass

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

    def __getitem__(self, key: str) -> Array:
        if key not in self.arrays:
            raise Refusal(f"a file of {self.size} lacks the array {key}")
        return self.arrays[key]

    def where(self, kept: Array) -> "Samples":
        fixed = {k: v for k, v in self.arrays.items() if k in LABELS or v.shape[:1] != kept.shape}
        return Samples(
            self.size, {k: v[kept] for k, v in self.arrays.items() if k not in fixed} | fixed
        )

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
        """‖u‖²: [samples, p]."""
        return self.of("sq", condition).diagonal(axis1=1, axis2=2)


def defined(table: Array, *, first_row: bool = False, diagonal: bool = True) -> Array:
    """P21. Nothing is injected at site 0, where a token is its own mean, except by `global`."""
    p, m = np.indices(table.shape)
    return np.where((m >= p + (not diagonal)) & ((p > 0) | first_row), table, np.nan)


def disruption(s: Samples, condition: str, suffix: str = "") -> Array:
    table = stats.ratio(s.of(f"sq{suffix}", condition).mean(0), s[f"spread{suffix}"].mean(0))
    table[:, 0] = np.nan
    return defined(table, first_row=condition == "global")


def median_disruption(s: Samples, condition: str) -> Array:
    curve = np.median(stats.ratio(s.of("sq", condition)[:, :, -1], s["spread"][:, -1:]), axis=0)
    return np.where(np.isnan(disruption(s, condition)[:, -1]), np.nan, curve)


def retained(s: Samples, condition: str) -> Array:
    return defined(
        stats.ratio(s.of("proj", condition).mean(0), s.injected(condition).mean(0)[:, None])
    )


def parallel(s: Samples, condition: str) -> Array:
    """The mean of proj² / ‖u‖², which is the part of sq that lies along u: [p, m]."""
    parts = stats.ratio(s.of("proj", condition) ** 2, s.injected(condition)[:, :, None])
    return np.asarray(np.nan_to_num(parts).mean(0))


def along(s: Samples, condition: str) -> Array:
    return defined(stats.ratio(parallel(s, condition), s.of("sq", condition).mean(0)))[:, -1]


def induced(s: Samples, condition: str) -> Array:
    rest = s.of("sq", condition).mean(0) - parallel(s, condition)
    return defined(stats.ratio(rest, s["spread"].mean(0)), diagonal=False)


def pullback(s: Samples) -> Array:
    return stats.ratio(s.of("pull", "resample")[:, :, -1].mean(0), s["donor_gap"][:, -1].mean())


def repair(s: Samples, condition: str, sublayer: str) -> Array:
    """The change in retained that block j's attn or mlp makes, at column j + 1."""
    total = s.of(f"{sublayer}_repair", condition).mean(0)
    share = stats.ratio(total, s.injected(condition).mean(0)[:, None])
    return defined(np.pad(-share, [(0, 0), (1, 0)]), diagonal=False)


def uptake(s: Samples, scale: float) -> Array:
    carried = scale * s["vector_dot"][s["topic"]].mean(0, dtype=float)  # if nothing changed it
    return defined(stats.ratio(s.of("concept", f"steer_x{scale:g}").mean(0), carried))


def half_depth(s: Samples) -> float:
    """The final site always reaches it: its disruption is 1."""
    return float(s.depth[np.argmax(disruption(s, "mean")[:, -1] >= 0.5)])


def top_three(s: Samples) -> tuple[float, list[tuple[int, int]]]:
    """P30: the three largest samples' share of what early patches do to the middle sites."""
    first = min(17, s.blocks)
    each = s.of("sq", "mean")[:, 1:first, first:26].sum((1, 2))
    top = np.argsort(-each)[:3]
    return float(stats.ratio(each[top].sum(), each.sum())), [(s["doc"][i], s["T"][i]) for i in top]


def band(s: Samples, numerator: Array, denominator: Array | None = None) -> Array:
    """P22: [(estimate, low, high), p] of E numerator [samples, p] / E denominator [samples]."""
    docs, doc = np.unique(s["doc"], return_inverse=True)
    picks = np.random.default_rng(0).integers(len(docs), size=(DRAWS, len(docs)))
    counts = [np.ones(len(docs)), *(np.bincount(pick, minlength=len(docs)) for pick in picks)]
    weights = np.array(counts)[:, doc]  # [1 + draws, samples]
    below = weights.sum(1) if denominator is None else weights @ denominator
    found = [stats.interval(v, LEVEL, 1) or {} for v in stats.ratio(numerator.T @ weights.T, below)]
    return np.array(
        [[each.get(key) for each in found] for key in ("estimate", "low", "high")], float
    )
