"""Do a few tokens or dimensions carry a pooled figure?

A token that now and then has a huge value in one dimension has a mean far from its usual state.
Every patch with that mean is then huge, and a ratio of means describes those patches alone. No
single sample need stand out, and the dimension need not be among those whose means are largest.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from qwen_lesion import stats
from qwen_lesion.companions.patching import files, summary
from qwen_lesion.companions.patching.means import Means
from qwen_lesion.companions.patching.summary import Metric, Samples
from qwen_lesion.prereg import Refusal
from qwen_lesion.stats import Array

FEW, MOST = 3, 0.5


@dataclass(frozen=True)
class Few:
    """Some tokens or dimensions, and their share of a sum."""

    ids: list[int]
    share: float


def heaviest(ids: Array, amounts: Array, count: int = 1) -> tuple[Few, float]:
    """The ids that hold the most beyond their share of the entries, and that share."""
    names, index, entries = np.unique(ids, return_inverse=True, return_counts=True)
    shares = stats.ratio(np.bincount(index, np.abs(amounts)), np.abs(amounts).sum())
    even = entries / len(ids)
    top = np.argsort(even - shares)[:count]
    return Few(names[top].tolist(), float(shares[top].sum())), float(even[top].sum())


def few(ids: Array, amounts: Array, limit: int = FEW) -> Few | None:
    """The fewest ids that hold most of the amounts, if that is twice their share of the entries.

    The second condition keeps a token from being named only for being common. Any that carry the
    rest in the same way are named too, or a figure "without them" would be carried in its turn.
    """
    for count in range(1, limit + 1):
        found, even = heaviest(ids, amounts, count)
        if found.share >= max(MOST, 2 * even):
            rest = ~np.isin(ids, found.ids)
            more = few(ids[rest], amounts[rest], limit - count) or Few([], 0)
            return Few(found.ids + more.ids, found.share + (1 - found.share) * more.share)
    return None


@dataclass(frozen=True)
class Carried:
    """What carries a curve's figure at one patched site."""

    tokens: Few | None
    dimensions: Few | None
    part: str = "denominator"  # of the figure, in which the tokens have their share

    def __bool__(self) -> bool:
        return bool(self.tokens or self.dimensions)


def carried(s: Samples, curve: Metric, site: int, squares: Array | None = None) -> Carried:
    """`squares` [p, hidden] is the figure's squared norm by dimension, where that is known."""
    if not np.isfinite(curve.above[:, site]).all() or site == 0:
        return Carried(None, None)
    dims = None if squares is None else few(np.arange(squares.shape[1]), squares[site])
    if tokens := few(s["token"], curve.below[:, site]):
        return Carried(tokens, dims)
    return Carried(few(s["token"], curve.above[:, site]), dims, "numerator")


def without(s: Samples, metric: Metric, tokens: Few) -> Array:
    """The pooled figure of the other tokens' samples."""
    others = ~np.isin(s["token"], tokens.ids)
    return metric.where(others).pooled if others.any() else np.full(metric.above.shape[1:], np.nan)


def heavy_tokens(s: Samples, amounts: Array) -> Few:
    """Those that carry the amounts, or else the one that comes nearest to it."""
    return few(s["token"], amounts) or heaviest(s["token"], amounts)[0]


def followed(s: Samples, site: int) -> tuple[Few, list[Array]]:
    """A mean patch's heaviest tokens, and retained [m]: pooled, median and without them."""
    whole = summary.retained(s, "mean")
    kept = Metric(whole.above[:, site], whole.below[:, site])
    tokens = heavy_tokens(s, kept.below[:, 0])
    return tokens, [kept.pooled, kept.median, without(s, kept, tokens)]


def dimensions(folder: Path, s: Samples) -> dict[str, dict[str, Array]]:
    """`Samples.dimensions` of a main run, if its activations and its means are in the folder.

    The patch under `mean` is known for every sample. The rest comes from the saved samples.
    """
    paths = [folder / f"{name}_{s.size}.pt" for name in ("acts", "means")]
    if not all(path.exists() for path in paths):
        return {}
    acts, table = (files.load(path, mapped=True) for path in paths)
    means = Means(table["token_ids"], table["means"], table["global_mean"])
    rows = {(s.size, *name): i for i, name in enumerate(zip(acts["doc"], acts["T"], strict=True))}
    if not (rows.keys() >= set(s.names) and np.isin(s["token"], means.token_ids.numpy()).all()):
        raise Refusal(f"{paths[0]} and {paths[1].name} are not of the run in metrics_{s.size}.npz")

    clean = acts["clean"]
    offsets = torch.zeros(clean.shape[1:], dtype=torch.float64)  # [p, hidden]
    patch, final = offsets.new_zeros(2, len(acts["ablations"]), *offsets.shape)
    sites = torch.arange(len(offsets))
    for name, token in zip(s.names, s["token"].tolist(), strict=True):
        row = rows[name]
        offsets += (clean[row].float() - means.of(token)).square()
        if row < len(acts["patched"]):
            patched = acts["patched"][row, :, 1:]  # [C, p, m, hidden]
            patch += (patched[:, sites, sites].float() - clean[row]).square()
            final += (patched[:, :, -1].float() - clean[row, -1]).square()
    found = {
        condition: {"patch": patch[c].numpy(), "final": final[c].numpy()}
        for c, condition in enumerate(acts["ablations"])
    }
    found["mean"]["patch"] = offsets.numpy()
    return found
