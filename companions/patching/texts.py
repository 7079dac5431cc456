"""The summaries in words and tables. Every pooled figure stands beside its median."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from qwen_lesion import stats
from qwen_lesion.companions.patching import carriers, summary
from qwen_lesion.companions.patching.carriers import Carried, Few
from qwen_lesion.companions.patching.settings import NOISE_SCALES
from qwen_lesion.companions.patching.summary import Metric, Samples
from qwen_lesion.report import document as doc
from qwen_lesion.stats import Array

AT_DEPTHS = "Triples are at depths 0.25 / 0.5 / 0.75."
LEGEND = (
    "A figure is pooled, as a ratio of means; the median of the samples' own values follows in "
    f"brackets. † marks a figure that up to {carriers.FEW} tokens or dimensions carry: they hold "
    f"{carriers.MOST:.0%} or more of its numerator or its denominator, and twice their even share."
)
HEADLINES = ("disruption", "retained", "pullback", "KL")
BUCKETS = ((1, 100), (100, 300), (300, 1000), (1000, np.inf))


def number(value: float) -> str:
    return f"{value:.3g}" if np.isfinite(value) else "–"


def triple(s: Samples, curve: Array) -> str:
    return " / ".join(map(number, curve[s.landmarks]))


@dataclass(frozen=True)
class Curve:
    """A final-site metric by patched site, as it is written."""

    samples: Samples
    metric: Metric
    squares: Array | None = None  # [p, hidden]: the squared norm that sets its scale

    @cached_property
    def pooled(self) -> Array:
        return self.metric.pooled

    @cached_property
    def median(self) -> Array:
        return self.metric.median

    def carried(self, site: int) -> Carried:
        return carriers.carried(self.samples, self.metric, site, self.squares)

    def marked(self, site: int) -> str:
        return number(self.pooled[site]) + "†" * bool(self.carried(site))

    def cell(self, site: int) -> str:
        if not np.isfinite(self.pooled[site]):
            return "–"
        return f"{self.marked(site)} ({number(self.median[site])})"

    def triple(self) -> str:
        return " / ".join(map(self.cell, self.samples.landmarks))


def curves(s: Samples, c: str) -> dict[str, Curve]:
    patch, final = (s.dimensions.get(c, {}).get(key) for key in ("patch", "final"))
    found = {"disruption": Curve(s, summary.disruption(s, c).final, final)}
    if "sq_no_massive" in s.arrays:
        found["no massive dims"] = Curve(s, summary.disruption(s, c, "_no_massive").final)
    found |= {
        "retained": Curve(s, summary.retained(s, c).final, patch),
        "along": Curve(s, summary.along(s, c).final, final),
        "induced": Curve(s, summary.induced(s, c).final, final),
        "KL": Curve(s, summary.average(s, "kl", c)),
        "dloss": Curve(s, summary.average(s, "dloss", c)),
    }
    return found | ({"pullback": Curve(s, summary.pullback(s).final)} if c == "resample" else {})


def table(rows: Sequence[Mapping[str, str]]) -> doc.Block:
    header = list(dict.fromkeys(key for row in rows for key in row))
    return doc.Table(header, [[row.get(key, "–") for key in header] for row in rows])


def by_site(columns: Mapping[str, Curve | Array], sites: Iterable[int]) -> doc.Block:
    def cell(column: Curve | Array, site: int) -> str:
        return column.cell(site) if isinstance(column, Curve) else number(column[site])

    return table([{"site": str(p)} | {k: cell(v, p) for k, v in columns.items()} for p in sites])


def heading(s: Samples) -> list[doc.Block]:
    counts = (
        f"{len(s['doc'])} samples of {len(set(s['token']))} tokens "
        f"from {len(set(s['doc']))} documents"
    )
    return [
        doc.Heading(f"{s['model']}"),
        doc.Paragraph(f"{s.blocks} blocks, {s['dtype']}, {counts}."),
    ]


def words(s: Samples, found: Few) -> str:
    return ", ".join(
        json.dumps(s.words[token], ensure_ascii=False) if token in s.words else f"token {token}"
        for token in found.ids
    )


def tokens(s: Samples, found: Few, of: str = "") -> str:
    """Such as: 82% in 6 samples of " the"."""
    count = np.isin(s["token"], found.ids).sum()
    return f"{found.share:.0%}{of} in {count} sample{'s' * int(count > 1)} of {words(s, found)}"


def dimensions(found: Few, of: str = "") -> str:
    names = ", ".join(map(str, found.ids))
    return f"{found.share:.0%}{of} in dimension{'s' * (len(found.ids) > 1)} {names}"


def largest_dimension(squares: Array) -> str:
    if not squares.any():
        return "–"
    return dimensions(carriers.heaviest(np.arange(len(squares)), squares)[0])


def carried_figures(s: Samples, c: str) -> Iterator[dict[str, str]]:
    """A row for each of a condition's headline figures that a few tokens or dimensions carry."""
    for name, curve in curves(s, c).items():
        for depth, site in zip(summary.DEPTHS, s.landmarks, strict=True):
            if name in HEADLINES and (found := curve.carried(site)):
                row = {"figure": f"{name} under {c} at depth {depth}"}
                row |= {"pooled": number(curve.pooled[site]), "median": number(curve.median[site])}
                if found.tokens:
                    row["tokens"] = tokens(s, found.tokens, f" of its {found.part}")
                    row["without them"] = number(
                        carriers.without(s, curve.metric, found.tokens)[site]
                    )
                if found.dimensions:
                    norm = "‖u‖²" if name == "retained" else "‖Δ‖²"
                    row["dimensions"] = dimensions(found.dimensions, f" of {norm}")
                yield row


def warnings(s: Samples) -> list[str]:
    """The carried figures of the mean ablation, which are the ones that get quoted."""
    found = []
    for row in carried_figures(s, "mean"):
        carrying = ", and ".join(row[key] for key in ("tokens", "dimensions") if key in row)
        others = f" Without those samples it is {row['without them']}." if "tokens" in row else ""
        found.append(
            f"{s.size}: {row['figure']} is {row['pooled']} pooled, with a median of "
            f"{row['median']}. It has {carrying}.{others}"
        )
    return found


def weights(s: Samples) -> list[doc.Block]:
    """The heaviest tokens and dimension at every site, whether or not they cross the threshold."""
    kept, injected = summary.retained(s, "mean").final, s.injected("mean")[:, :, 0]
    squares, rows = s.dimensions.get("mean"), []
    for site in range(1, s.blocks + 1):
        heavy = carriers.heavy_tokens(s, injected[:, site])
        row = {"site": str(site), "‖u‖² by token": tokens(s, heavy)}
        row["retained without it"] = number(carriers.without(s, kept, heavy)[site])
        if squares:
            row["‖u‖² by dimension"] = largest_dimension(squares["patch"][site])
            row["final ‖Δ‖², saved samples"] = largest_dimension(squares["final"][site])
        rows.append(row)
    unknown = "Dimensions are examined only in a main run, beside its acts and means files."
    title = doc.Heading("The heaviest token and dimension under mean", 3)
    return [title, *[doc.Paragraph(unknown)] * (not squares), table(rows)]


def followed(s: Samples) -> list[doc.Block]:
    """The numbers of `plots.followed`."""
    rows = [{"measured site": str(site)} for site in range(s.blocks + 1)]
    for depth, site in zip(summary.DEPTHS, s.landmarks, strict=True):
        _, lines = carriers.followed(s, site)
        for row, values in zip(rows, np.transpose(lines), strict=True):
            row[f"patch at depth {depth}"] = " / ".join(map(number, values))
    return [
        doc.Heading("Retained under mean, at each later site", 3),
        doc.Paragraph("Triples are pooled / median / pooled without the heaviest tokens."),
        table(rows[s.landmarks[0] :]),
    ]


def ablations(s: Samples) -> list[doc.Block]:
    """Each condition's final-site metrics, by patched site."""
    share, top = summary.top_three(s)
    named = doc.code(" ".join(f"{s.size}:{d}:{t}" for d, t in top))
    about = (
        f"The largest sq before a patch is {np.tril(s['sq'], -1).max():g}. "
        f"The half-depth is {half_depth(s)}. Three samples (",
        named,
        f") hold {share:.1%} of what early patches do to the middle sites.",
    )
    rows = [row for c in s.conditions for row in carried_figures(s, c)]
    none = f"None of {', '.join(HEADLINES)}, at the depths 0.25, 0.5 and 0.75."
    blocks = [
        *heading(s),
        *map(doc.Notice, warnings(s)),
        doc.Paragraph(about),
        doc.Heading("Figures that a few tokens or dimensions carry", 3),
        table(rows) if rows else doc.Paragraph(none),
    ]
    for c in s.conditions:
        blocks += [doc.Heading(c, 3), by_site(curves(s, c), range(s.blocks + 1))]
    return blocks + weights(s) + followed(s)


def half_depth(s: Samples) -> str:
    curve = summary.disruption(s, "mean").final
    return f"{summary.half_depth(s, curve.pooled):.2f} ({summary.half_depth(s, curve.median):.2f})"


def noise(s: Samples) -> list[doc.Block]:
    """Is resampling the sum of its parts: taking the context out, and putting another in?"""
    kl = {c: s.of("kl", c) for c in ("mean", "add_context_x1", "resample")}
    both = kl["sum of the first two"] = kl["mean"] + kl["add_context_x1"]
    columns = {name: Curve(s, Metric.of(values)) for name, values in kl.items()}
    columns["resample / sum"] = Curve(s, Metric.of(kl["resample"], both))
    scales = ", ".join(f"{scale:g}" for scale in NOISE_SCALES)
    return [
        *ablations(s),
        doc.Heading("KL of resample, beside that of its two parts", 3),
        doc.Paragraph(f"At depths 0.25, 0.5 and 0.75. The added noise has the scales {scales}."),
        by_site(columns, s.landmarks),
    ]


def groups(s: Samples) -> dict[str, Samples]:
    return {"off-topic": s.where(~s["on_topic"]), "on-topic": s.where(s["on_topic"])}


def steered(s: Samples, scale: float) -> dict[str, Curve]:
    found = {"uptake": summary.uptake(s, scale).final}
    for kind in ("steer", "random"):
        condition = f"{kind}_x{scale:g}"
        found[f"dtopic, {kind}"] = summary.average(s, "dtopic", condition)
        found[f"retained, {kind}"] = summary.retained(s, condition).final
        found[f"KL, {kind}"] = summary.average(s, "kl", condition)
    return {name: Curve(s, metric) for name, metric in found.items()}


def steering(s: Samples, vectors: Mapping[str, Tensor] | None) -> list[doc.Block]:
    blocks = [*heading(s), doc.Paragraph(AT_DEPTHS)]
    for name, group in groups(s).items():
        scales = {f"{scale:g}": steered(group, scale) for scale in s["scales"].tolist()}
        rows = [
            {"scale": scale} | {key: curve.triple() for key, curve in own.items()}
            for scale, own in scales.items()
        ]
        blocks += [doc.Heading(f"{name}, {len(group['doc'])} rows", 3), table(rows)]
        blocks += [
            doc.Details(f"{name} at ×{scale}, by site", [by_site(own, range(1, s.blocks + 1))])
            for scale, own in scales.items()
        ]
    rows = []
    for index, topic in enumerate(s["topics"]):
        own_rows = s["topic"] == index
        spread = vectors["spread"][index].numpy() if vectors else s["spread"][own_rows].mean(0)
        size = stats.ratio(s["vector_dot"][index].diagonal(), spread)
        row = {"topic": str(topic), "‖v‖² / E spread": triple(s, size)}
        if vectors:
            squares = vectors["vectors"][index, s.landmarks].square().numpy()
            row["‖v‖² by dimension"] = " / ".join(map(largest_dimension, squares))
        for name, group in groups(s.where(own_rows)).items():
            row[f"clean topic log P, {name}"] = number(group["clean_topic_logp"].mean())
        rows.append(row)
    return [*blocks, doc.Heading("topics", 3), table(rows)]


def key_numbers(main: Sequence[Samples], robust: Sequence[Samples]) -> list[doc.Block]:
    """The published study's table, with a column for each model."""
    columns: dict[str, dict[str, str]] = {}
    for s in main:
        mean, resample = curves(s, "mean"), curves(s, "resample")
        columns[s.size] = {
            "L; half-depth": f"{s.blocks}; {half_depth(s)}",
            **{name: mean[name].triple() for name in ("disruption", "retained", "along")},
            "pullback, resample": resample["pullback"].triple(),
            "KL": mean["KL"].triple(),
            "KL, resample": resample["KL"].triple(),
            "KL, global, depth 0.25": curves(s, "global")["KL"].cell(s.landmarks[0]),
        }
    for s in robust:
        curve = Curve(s, summary.disruption(s, "mean", "_no_massive").final)
        column = columns.setdefault(s.size, {})
        column["robust pass: disruption, no massive dims"] = curve.triple()
        column["massive dims"] = ", ".join(map(str, s["massive_dims"]))
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [{"": name} | {size: c.get(name, "–") for size, c in columns.items()} for name in names]
    about = f"Final-site values, under the mean ablation unless another is named. {AT_DEPTHS}"
    notices = [doc.Notice(text) for s in main for text in warnings(s)]
    return [doc.Paragraph(about), table(rows), *notices]


def precision(
    s: Samples, low: Mapping[str, Tensor], high: Mapping[str, Tensor], min_count: int
) -> list[doc.Block]:
    """How far the bfloat16 means lie from the float32 ones, against the spread."""
    counts, spread = high["counts"].numpy(), s["spread"].mean(0)

    def gap(key: str) -> Array:
        return np.asarray((low[key].double() - high[key].double()).square().sum(-1).numpy())

    ratios = stats.ratio(gap("means"), spread[:, None])  # [site, token]
    columns = {"count-weighted": ratios @ counts / counts.sum()}
    columns["median token"] = np.median(ratios, axis=1)
    for least, most in BUCKETS:
        if (inside := (least <= counts) & (counts < most)).any():
            name = f"counts in [{least}, {most:g}), n = {inside.sum()}"
            columns[name] = ratios[:, inside].mean(1)
    weighted, overall = columns["count-weighted"][1:], stats.ratio(gap("global_mean"), spread)[1:]
    about = (
        f"Gap / E spread runs from {weighted.min():.2g} to {weighted.max():.2g} over the sites, "
        f"and is at most {overall.max():.2g} for the global mean. Sampling alone gives "
        f"1/{min_count} = {1 / min_count:.2g} for a token at the means' minimum count."
    )
    return [
        doc.Heading(str(s["model"])),
        doc.Paragraph(about),
        by_site(columns, range(1, len(spread))),
    ]
