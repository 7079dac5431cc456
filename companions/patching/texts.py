"""The summaries in words and tables (P10, P23), as Markdown."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from qwen_lesion import stats
from qwen_lesion.companions.patching import summary
from qwen_lesion.companions.patching.settings import NOISE_SCALES, Settings
from qwen_lesion.companions.patching.summary import Samples
from qwen_lesion.report import document as doc
from qwen_lesion.stats import Array

AT_DEPTHS = "Triples are at depths 0.25 / 0.5 / 0.75."
BUCKETS = ((100, 300), (300, 1000), (1000, np.inf))


def number(value: float) -> str:
    return f"{value:.3g}" if np.isfinite(value) else "–"


def triple(s: Samples, curve: Array) -> str:
    return " / ".join(map(number, curve[s.landmarks]))


def table(rows: Sequence[Mapping[str, str]]) -> doc.Block:
    header = list(dict.fromkeys(key for row in rows for key in row))
    return doc.Table(header, [[row.get(key, "–") for key in header] for row in rows])


def by_site(curves: Mapping[str, Array], sites: Iterable[int]) -> doc.Block:
    return table([{"site": str(p)} | {k: number(v[p]) for k, v in curves.items()} for p in sites])


def heading(s: Samples) -> list[doc.Block]:
    counts = f"{len(s['doc'])} samples from {len(set(s['doc']))} documents"
    return [
        doc.Heading(f"{s['model']}"),
        doc.Paragraph(f"{s.blocks} blocks, {s['dtype']}, {counts}."),
    ]


def ablations(s: Samples) -> list[doc.Block]:
    """Each condition's final-site metrics, by patched site."""
    share, top = summary.top_three(s)
    named = doc.code(" ".join(f"{s.size}:{d}:{t}" for d, t in top))
    blocks = [
        *heading(s),
        doc.Paragraph(
            (
                f"The largest sq before a patch is {np.tril(s['sq'], -1).max():g}. "
                f"The half-depth is {summary.half_depth(s):.2f}. Three samples (",
                named,
                f") hold {share:.1%} of what early patches do to the middle sites.",
            )
        ),
    ]
    for c in s.conditions:
        curves = {"disruption": summary.disruption(s, c)[:, -1]}
        if "sq_no_massive" in s.arrays:
            curves["no massive dims"] = summary.disruption(s, c, "_no_massive")[:, -1]
        curves |= {
            "median": summary.median_disruption(s, c),
            "retained": summary.retained(s, c)[:, -1],
            "along": summary.along(s, c),
            "induced": summary.induced(s, c)[:, -1],
            "KL": s.of("kl", c).mean(0),
            "dloss": s.of("dloss", c).mean(0),
        }
        curves |= {"pullback": summary.pullback(s)} if c == "resample" else {}
        blocks += [doc.Heading(c, 3), by_site(curves, range(s.blocks + 1))]
    return blocks


def noise(s: Samples) -> list[doc.Block]:
    """Is resampling the sum of its parts: taking the context out, and putting another in?"""
    kl = {c: s.of("kl", c).mean(0) for c in ("mean", "add_context_x1", "resample")}
    both = kl["mean"] + kl["add_context_x1"]
    kl |= {"sum of the first two": both, "resample / sum": stats.ratio(kl["resample"], both)}
    scales = ", ".join(f"{scale:g}" for scale in NOISE_SCALES)
    return [
        *ablations(s),
        doc.Heading("KL of resample, beside that of its two parts", 3),
        doc.Paragraph(f"At depths 0.25, 0.5 and 0.75. The added noise has the scales {scales}."),
        by_site(kl, s.landmarks),
    ]


def groups(s: Samples) -> dict[str, Samples]:
    return {"off-topic": s.where(~s["on_topic"]), "on-topic": s.where(s["on_topic"])}


def steering(s: Samples, vectors: Mapping[str, Any] | None) -> list[doc.Block]:
    blocks = [*heading(s), doc.Paragraph(AT_DEPTHS)]
    for name, g in groups(s).items():
        rows = []
        for scale in s["scales"].tolist():
            curves = {"uptake": summary.uptake(g, scale)[:, -1]}
            curves["dtopic"] = g.of("dtopic", f"steer_x{scale:g}").mean(0)
            for kind in ("steer", "random"):
                curves[f"retained, {kind}"] = summary.retained(g, f"{kind}_x{scale:g}")[:, -1]
                curves[f"KL, {kind}"] = g.of("kl", f"{kind}_x{scale:g}").mean(0)
            rows.append({"scale": f"{scale:g}"} | {k: triple(g, v) for k, v in curves.items()})
        blocks += [doc.Heading(f"{name}, {len(g['doc'])} rows", 3), table(rows)]
    rows = []
    for index, topic in enumerate(s["topics"]):
        own = s["topic"] == index
        spread = vectors["spread"][index].numpy() if vectors else s["spread"][own].mean(0)
        size = stats.ratio(s["vector_dot"][index].diagonal(), spread)
        row = {"topic": str(topic), "‖v‖² / E spread": triple(s, size)}
        for name, g in groups(s.where(own)).items():
            row[f"clean topic log P, {name}"] = number(g["clean_topic_logp"].mean())
        rows.append(row)
    return [*blocks, doc.Heading("topics", 3), table(rows)]


def key_numbers(main: Sequence[Samples], robust: Sequence[Samples]) -> list[doc.Block]:
    """P29's table, with a column for each model."""
    columns: dict[str, dict[str, str]] = {}
    for s in main:
        curves = {
            "disruption": summary.disruption(s, "mean")[:, -1],
            "median disruption": summary.median_disruption(s, "mean"),
            "retained": summary.retained(s, "mean")[:, -1],
            "along": summary.along(s, "mean"),
            "pullback": summary.pullback(s),
            "KL": s.of("kl", "mean").mean(0),
            "KL, resample": s.of("kl", "resample").mean(0),
        }
        columns[s.size] = {"L; half-depth": f"{s.blocks}; {summary.half_depth(s):.2f}"}
        columns[s.size] |= {name: triple(s, curve) for name, curve in curves.items()}
        columns[s.size]["KL, global, depth 0.25"] = number(
            s.of("kl", "global").mean(0)[s.landmarks[0]]
        )
    for s in robust:
        curve = summary.disruption(s, "mean", "_no_massive")[:, -1]
        columns.setdefault(s.size, {})["robust pass: disruption, no massive dims"] = triple(
            s, curve
        )
        columns[s.size]["massive dims"] = ", ".join(map(str, s["massive_dims"]))
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [{"": name} | {size: c.get(name, "–") for size, c in columns.items()} for name in names]
    about = f"Final-site values, under the mean ablation unless another is named. {AT_DEPTHS}"
    return [doc.Paragraph(about), table(rows)]


def precision(s: Samples, low: Mapping[str, Any], high: Mapping[str, Any]) -> list[doc.Block]:
    """P10: how far the bfloat16 means lie from the float32 ones, against the spread."""
    counts, spread = high["counts"].numpy(), s["spread"].mean(0)

    def gap(key: str) -> Array:
        return np.asarray((low[key].double() - high[key].double()).square().sum(-1))

    ratios = stats.ratio(gap("means"), spread[:, None])  # [site, token]
    curves = {"count-weighted": ratios @ counts / counts.sum()}
    for least, most in BUCKETS:
        inside = (least <= counts) & (counts < most)
        name = f"counts in [{least}, {most:g}), n = {inside.sum()}"
        curves[name] = stats.ratio(ratios @ inside, inside.sum())
    weighted, overall = curves["count-weighted"][1:], stats.ratio(gap("global_mean"), spread)[1:]
    about = (
        f"Gap / E spread runs from {weighted.min():.2g} to {weighted.max():.2g} over the sites, "
        f"and is at most {overall.max():.2g} for the global mean. Sampling alone gives "
        f"1/{Settings.min_count} = {1 / Settings.min_count} for a token seen that often."
    )
    return [
        doc.Heading(str(s["model"])),
        doc.Paragraph(about),
        by_site(curves, range(1, len(spread))),
    ]
