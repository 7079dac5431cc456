"""The heatmaps and curves (P24-P26). Each function gives its figures by file name."""

from collections.abc import Mapping, Sequence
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

from qwen_lesion.companions.patching import summary, texts
from qwen_lesion.companions.patching.settings import NOISE_SCALES
from qwen_lesion.companions.patching.summary import Samples
from qwen_lesion.report import document, style
from qwen_lesion.stats import Array

Figures = dict[str, Figure]
DEPTH = "relative depth of the patch"


class Scale(NamedTuple):
    """The middle of each is white, and means that later layers changed nothing."""

    label: str
    low: float
    high: float
    log: bool = False


DISRUPTION = Scale("disruption: E‖Δ‖² / E spread", 1 / 64, 64, log=True)
INDUCED = Scale("induced: disruption at right angles to the patch", 1 / 64, 64, log=True)
RETAINED = Scale("retained share of the injected vector", 0, 2)
REPAIR = Scale("change in retained", -0.25, 0.25)
UPTAKE = Scale("uptake of the topic vector", 1 / 8, 8, log=True)


def titled(figure: Figure, s: Samples, about: str) -> Figure:
    figure.suptitle(document.visible(f"{s['model']}: {about}"))
    return figure


def heatmaps(s: Samples, tables: Mapping[str, Array], scale: Scale, about: str) -> Figure:
    height = {2: 4.6, 3: 3.5}.get(len(tables), 2.9)
    figure, panels = style.panels(1, len(tables), height, sharey=True)
    norm = (LogNorm if scale.log else Normalize)(scale.low, scale.high)
    for axes, (name, table) in zip(panels, tables.items(), strict=True):
        # Clipped, since a log scale would leave a value of 0 or less blank, as if undefined.
        image = axes.imshow(table.clip(scale.low, scale.high), style.DIVERGING, norm)
        axes.set(title=name, xlabel="measured site", facecolor="#C9CED4")
        axes.grid(False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    panels[0].set_ylabel("patched site")
    bar = figure.colorbar(image, ax=panels, extend="both", shrink=0.8)
    if scale.log:
        ticks = np.geomspace(scale.low, scale.high, 7)
        bar.set_ticks(
            ticks.tolist(), labels=[f"{t:.0f}" if t > 0.9 else f"1/{1 / t:.0f}" for t in ticks]
        )
        bar.ax.yaxis.set_minor_locator(NullLocator())
    return titled(figure, s, f"{scale.label}{about}")


def line(axes: Axes, x: Array, y: Array, index: int, label: str) -> None:
    """`y` is a curve, or a curve with its band as `summary.band` gives them."""
    colour, marker = (look[index % len(look)] for look in (style.COLOURS, style.MARKERS))
    look: dict[str, Any] = {"marker": marker, "markersize": 4, "markevery": max(1, len(x) // 8)}
    axes.plot(x, y[0] if y.ndim == 2 else y, color=colour, label=document.visible(label), **look)
    if y.ndim == 2:
        axes.fill_between(x, y[1], y[2], color=colour, alpha=0.18, linewidth=0)


def logarithmic(axes: Axes) -> None:
    axes.set_yscale("log")
    # The default labels are TeX, which the style leaves unparsed.
    axes.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    axes.yaxis.set_major_locator(LogLocator(numticks=8))


def ablations(s: Samples) -> Figures:
    def each(metric: Any, scale: Scale, about: str, *options: str) -> Figure:
        return heatmaps(s, {c: metric(s, c, *options) for c in s.conditions}, scale, about)

    parts = {
        "attention": summary.repair(s, "mean", "attn"),
        "MLP": summary.repair(s, "mean", "mlp"),
    }
    found = {
        "disruption": each(summary.disruption, DISRUPTION, ""),
        "retained": each(summary.retained, RETAINED, ""),
        "repair": heatmaps(s, parts, REPAIR, ", by sublayer, under the mean ablation"),
    }
    if "sq_no_massive" in s.arrays:
        about = ", without massive dims"
        found["disruption_no_massive"] = each(summary.disruption, DISRUPTION, about, "_no_massive")
    return found


def final_disruption(s: Samples, *conditions: str) -> Array:
    """Summed over the conditions, with its band."""
    total = np.sum([s.of("sq", c)[:, :, -1] for c in conditions], axis=0)
    return summary.band(s, total, s["spread"][:, -1])


def kl(s: Samples, *conditions: str) -> Array:
    return summary.band(s, np.sum([s.of("kl", c) for c in conditions], axis=0))


def cross_size(models: Sequence[Samples]) -> Figure:
    figure, panels = style.panels(2, 2, 6.8, sharex=True)
    for index, s in enumerate(models):
        curves = {
            "final disruption, mean": final_disruption(s, "mean"),
            "pullback, resample": summary.band(
                s, s.of("pull", "resample")[:, :, -1], s["donor_gap"][:, -1]
            ),
            "KL in nats, mean": kl(s, "mean"),
            "KL in nats, resample": kl(s, "resample"),
        }
        for axes, (title, curve) in zip(panels, curves.items(), strict=True):
            line(axes, s.depth[1:], curve[:, 1:], index, str(s["model"]).rpartition("/")[2])
            axes.set_title(title)
    for axes in panels[2:]:
        axes.set_xlabel(DEPTH)
    figure.suptitle("What is left of a patch at the end of the model, with 90% bands")
    style.legend(figure)
    return figure


def noise(s: Samples) -> Figures:
    four = ("mean", "resample", "add_context_x1", "add_random_x1")
    metrics: Any = {"disruption": DISRUPTION, "induced": INDUCED, "retained": RETAINED}
    found = {
        name: heatmaps(s, {c: getattr(summary, name)(s, c) for c in four}, scale, "")
        for name, scale in metrics.items()
    }
    scales = np.array(NOISE_SCALES)
    for kind in ("context", "random"):
        figure, (left, right) = style.panels(1, 2, 4.2, sharey=True)
        curves = np.array([kl(s, f"add_{kind}_x{scale:g}") for scale in scales])
        for index, scale in enumerate(scales):
            line(left, s.depth[1:], curves[index, :, 1:], index, f"×{scale:g}")
        for index, site in enumerate(s.landmarks):
            line(right, scales, curves[:, :, site].T, index, f"depth {summary.DEPTHS[index]}")
        guide = curves[0, 0, s.landmarks[0]] * (scales / scales[0]) ** 2
        right.plot(scales, guide, **style.GUIDE, label="growing as s²")
        left.set(xlabel=DEPTH, ylabel="KL in nats")
        right.set(xlabel="scale s", xscale="log")
        right.set_xticks(scales, [f"{scale:g}" for scale in scales])
        right.xaxis.set_minor_locator(NullLocator())
        for axes in (left, right):
            logarithmic(axes)
            axes.legend(loc="lower right", ncols=2)
        found[f"kl_{kind}"] = titled(figure, s, f"added {kind} noise, with 90% bands")

    figure, panels = style.panels(1, 2, 4.2)
    parts = ("mean", "add_context_x1")
    sums = {parts[0]: parts[:1], parts[1]: parts[1:], "their sum": parts, "resample": ("resample",)}
    for axes, metric, title in zip(
        panels, (kl, final_disruption), ("KL in nats", "final disruption"), strict=True
    ):
        for index, (label, conditions) in enumerate(sums.items()):
            line(axes, s.depth[1:], metric(s, *conditions)[:, 1:], index, label)
        axes.set(title=title, xlabel=DEPTH)
    style.legend(figure)
    return found | {"decomposition": titled(figure, s, "resampling beside its two parts")}


def steering(whole: Samples) -> Figures:
    found: Figures = {}
    for group, s in texts.groups(whole).items():
        uptakes = {f"×{scale}": summary.uptake(s, scale) for scale in (8, 32)}
        kept = {f"{kind} ×8": summary.retained(s, f"{kind}_x8") for kind in ("steer", "random")}
        figure, panels = style.panels(1, 3, 3.9)
        for index, scale in enumerate(s["scales"].tolist()):
            curves = {
                "final uptake": summary.uptake(s, scale)[:, -1],
                "change in topic log P": s.of("dtopic", f"steer_x{scale:g}").mean(0),
                "KL in nats": s.of("kl", f"steer_x{scale:g}").mean(0),
            }
            for axes, (title, curve) in zip(panels, curves.items(), strict=True):
                line(axes, s.depth[1:], curve[1:], index, f"×{scale:g}")
                axes.set(title=title, xlabel=DEPTH)
        panels[0].axhline(1, **style.GUIDE)
        logarithmic(panels[2])
        style.legend(figure)
        name = group.replace("-", "_")
        found |= {
            f"uptake_{name}": heatmaps(s, uptakes, UPTAKE, f", {group}"),
            f"retained_{name}": heatmaps(s, kept, RETAINED, f", {group}"),
            f"final_{name}": titled(figure, s, f"steering, {group}"),
        }
    return found
