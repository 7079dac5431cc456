"""The heatmaps and curves, pooled and as medians. Each function gives figures by file name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import (
    LogLocator,
    MaxNLocator,
    NullFormatter,
    NullLocator,
    StrMethodFormatter,
)

from qwen_lesion.companions.patching import carriers, summary, texts
from qwen_lesion.companions.patching.settings import NOISE_SCALES
from qwen_lesion.companions.patching.summary import Metric, Samples
from qwen_lesion.report import style
from qwen_lesion.runner import printable
from qwen_lesion.stats import Array

Figures = dict[str, Figure]
DEPTH = "relative depth of the patch"
BANDS = "90% bands, medians dotted"


class Scale(NamedTuple):
    """The middle of each is white, and means that later layers changed nothing."""

    label: str
    low: float
    high: float
    log: bool = False


DISRUPTION = Scale("disruption: ‖Δ‖² / spread", 1 / 64, 64, log=True)
INDUCED = Scale("induced: disruption at right angles to the patch", 1 / 64, 64, log=True)
RETAINED = Scale("retained share of the injected vector", 0, 2)
REPAIR = Scale("change in retained", -0.25, 0.25)
UPTAKE = Scale("uptake of the topic vector", 1 / 8, 8, log=True)


def titled(figure: Figure, s: Samples, about: str) -> Figure:
    figure.suptitle(printable(f"{s['model']}: {about}"))
    return figure


def heatmaps(s: Samples, tables: Mapping[str, Metric], scale: Scale, about: str) -> Figure:
    """The pooled tables, over their medians."""
    height = {2: 8.2, 3: 6.0}.get(len(tables), 4.9)
    figure, panels = style.panels(2, len(tables), height, sharex=True, sharey=True)
    norm = (LogNorm if scale.log else Normalize)(scale.low, scale.high)
    shown = {name: metric.pooled for name, metric in tables.items()}
    shown |= {f"{name}, median": metric.median for name, metric in tables.items()}
    for axes, (name, table) in zip(panels, shown.items(), strict=True):
        # Clipped, since a log scale would leave a value of 0 or less blank, as if undefined.
        image = axes.imshow(table.clip(scale.low, scale.high), style.DIVERGING, norm)
        axes.set(title=name, xlabel="measured site", ylabel="patched site", facecolor="#C9CED4")
        axes.label_outer()
        axes.grid(False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    bar = figure.colorbar(image, ax=panels, extend="both", shrink=0.8)
    if scale.log:
        ticks = np.geomspace(scale.low, scale.high, 7)
        bar.set_ticks(
            ticks.tolist(), labels=[f"{t:.0f}" if t > 0.9 else f"1/{1 / t:.0f}" for t in ticks]
        )
        bar.ax.yaxis.set_minor_locator(NullLocator())
    return titled(figure, s, f"{scale.label}{about}")


def line(axes: Axes, x: Array, y: Array, index: int, label: str) -> None:
    colour, marker = (look[index % len(look)] for look in (style.COLOURS, style.MARKERS))
    look: dict[str, Any] = {"marker": marker, "markersize": 4, "markevery": max(1, len(x) // 8)}
    axes.plot(x, y, color=colour, label=printable(label), **look)


def by_depth(axes: Axes, s: Samples, curve: Metric, index: int, label: str) -> None:
    """The pooled curve in its band, and the median dotted."""
    x, colour = s.depth[1:], style.COLOURS[index % len(style.COLOURS)]
    pooled, low, high = summary.band(s, curve)[:, 1:]
    line(axes, x, pooled, index, label)
    axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
    axes.plot(x, curve.median[1:], color=colour, linestyle=":")
    axes.set_xlabel(DEPTH)


def logarithmic(axes: Axes) -> None:
    axes.set_yscale("log")
    # The default labels are TeX, which the style leaves unparsed.
    axes.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    axes.yaxis.set_major_locator(LogLocator(numticks=8))


def followed(s: Samples) -> Figure:
    """A step that only the pooled line takes belongs to a few heavy samples."""
    figure, panels = style.panels(1, len(s.landmarks), 3.7, sharey=True)
    for axes, depth, site in zip(panels, summary.DEPTHS, s.landmarks, strict=True):
        tokens, curves = carriers.followed(s, site)
        labels = ("pooled", "median", f"without {texts.words(s, tokens)}")
        for index, (label, curve) in enumerate(zip(labels, curves, strict=True)):
            line(axes, np.arange(site, len(curve)), curve[site:], index, label)
        axes.set(title=f"patch at depth {depth}", xlabel="measured site")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.axhline(0, **style.GUIDE)
        axes.legend()
    panels[0].set_ylabel("retained")
    return titled(figure, s, f"{RETAINED.label}, under mean")


def ablations(s: Samples) -> Figures:
    def each(metric: Callable[..., Metric], scale: Scale, about: str, *options: str) -> Figure:
        return heatmaps(s, {c: metric(s, c, *options) for c in s.conditions}, scale, about)

    parts = {
        "attention": summary.repair(s, "mean", "attn"),
        "MLP": summary.repair(s, "mean", "mlp"),
    }
    found = {
        "disruption": each(summary.disruption, DISRUPTION, ""),
        "retained": each(summary.retained, RETAINED, ""),
        "repair": heatmaps(s, parts, REPAIR, ", by sublayer, under the mean ablation"),
        "followed": followed(s),
    }
    if "sq_no_massive" in s.arrays:
        about = ", without massive dims"
        found["disruption_no_massive"] = each(summary.disruption, DISRUPTION, about, "_no_massive")
    return found


def final_disruption(s: Samples, *conditions: str) -> Metric:
    """Summed over the conditions."""
    total = np.sum([s.of("sq", c)[:, :, -1] for c in conditions], axis=0)
    return Metric.of(total, s["spread"][:, -1:])


def kl(s: Samples, *conditions: str) -> Metric:
    return Metric.of(np.sum([s.of("kl", c) for c in conditions], axis=0))


def cross_size(models: Sequence[Samples]) -> Figure:
    figure, panels = style.panels(2, 2, 6.8, sharex=True)
    for index, s in enumerate(models):
        curves = {
            "final disruption, mean": final_disruption(s, "mean"),
            "pullback, resample": summary.pullback(s).final,
            "KL in nats, mean": kl(s, "mean"),
            "KL in nats, resample": kl(s, "resample"),
        }
        for axes, (title, curve) in zip(panels, curves.items(), strict=True):
            by_depth(axes, s, curve, index, str(s["model"]).rpartition("/")[2])
            axes.set_ylabel(f"{title} patch")
    for axes in panels[:2]:
        axes.set_xlabel("")
    figure.suptitle(f"What is left of a patch at the end of the model ({BANDS})")
    style.legend(figure)
    return figure


def noise_by_scale(s: Samples, kind: str) -> Figure:
    figure, (left, right) = style.panels(1, 2, 4.2, sharey=True)
    scales = np.array(NOISE_SCALES)
    curves = [kl(s, f"add_{kind}_x{scale:g}") for scale in scales]
    for index, (scale, curve) in enumerate(zip(scales, curves, strict=True)):
        by_depth(left, s, curve, index, f"×{scale:g}")
    medians = np.array([curve.median for curve in curves])  # [scale, p]
    bands = np.array([summary.band(s, curve) for curve in curves])
    for index, site in enumerate(s.landmarks):
        pooled, low, high = bands[:, :, site].T
        line(right, scales, pooled, index, f"depth {summary.DEPTHS[index]}")
        right.fill_between(scales, low, high, color=style.COLOURS[index], alpha=0.18, linewidth=0)
        right.plot(scales, medians[:, site], color=style.COLOURS[index], linestyle=":")
    guide = bands[0, 0, s.landmarks[0]] * (scales / scales[0]) ** 2
    right.plot(scales, guide, **style.GUIDE, label="growing as s²")
    left.set_ylabel("KL in nats")
    right.set(xlabel="scale s", xscale="log")
    right.set_xticks(scales, [f"{scale:g}" for scale in scales])
    right.xaxis.set_minor_locator(NullLocator())
    for axes in (left, right):
        logarithmic(axes)
        axes.legend(loc="lower right", ncols=2)
    return titled(figure, s, f"added {kind} noise ({BANDS})")


def noise(s: Samples) -> Figures:
    four = ("mean", "resample", "add_context_x1", "add_random_x1")
    found = {
        "disruption": heatmaps(s, {c: summary.disruption(s, c) for c in four}, DISRUPTION, ""),
        "induced": heatmaps(s, {c: summary.induced(s, c) for c in four}, INDUCED, ""),
        "retained": heatmaps(s, {c: summary.retained(s, c) for c in four}, RETAINED, ""),
        "kl_context": noise_by_scale(s, "context"),
        "kl_random": noise_by_scale(s, "random"),
    }
    figure, panels = style.panels(1, 2, 4.2)
    parts = ("mean", "add_context_x1")
    sums = {parts[0]: parts[:1], parts[1]: parts[1:], "their sum": parts, "resample": ("resample",)}
    for axes, metric, title in zip(
        panels, (kl, final_disruption), ("KL in nats", "final disruption"), strict=True
    ):
        for index, (label, conditions) in enumerate(sums.items()):
            by_depth(axes, s, metric(s, *conditions), index, label)
        axes.set_ylabel(title)
    style.legend(figure)
    return found | {"decomposition": titled(figure, s, f"resampling and its parts ({BANDS})")}


def steering(whole: Samples) -> Figures:
    found: Figures = {}
    for group, s in texts.groups(whole).items():
        uptakes = {f"×{scale}": summary.uptake(s, scale) for scale in (8, 32)}
        kept = {f"{kind} ×8": summary.retained(s, f"{kind}_x8") for kind in ("steer", "random")}
        figure, panels = style.panels(1, 3, 3.9)
        for index, scale in enumerate(s["scales"].tolist()):
            curves = {
                "final uptake": summary.uptake(s, scale).final,
                "change in topic log P": summary.average(s, "dtopic", f"steer_x{scale:g}"),
                "KL in nats": kl(s, f"steer_x{scale:g}"),
            }
            for axes, (title, curve) in zip(panels, curves.items(), strict=True):
                line(axes, s.depth[1:], curve.pooled[1:], index, f"×{scale:g}")
                colour = axes.lines[-1].get_color()
                axes.plot(s.depth[1:], curve.median[1:], color=colour, linestyle=":", linewidth=1)
                axes.set(xlabel=DEPTH, ylabel=title)
        panels[0].axhline(1, **style.GUIDE)
        logarithmic(panels[2])
        style.legend(figure)
        name = group.replace("-", "_")
        found |= {
            f"uptake_{name}": heatmaps(s, uptakes, UPTAKE, f", {group}"),
            f"retained_{name}": heatmaps(s, kept, RETAINED, f", {group}"),
            f"final_{name}": titled(figure, s, f"steering, {group} (medians dotted)"),
        }
    return found
