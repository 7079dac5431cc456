"""The summary figure (B21)."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from qwen_lesion.companions.banking import comparisons
from qwen_lesion.companions.banking.evidence import CALIBRATIONS, MODELS, Evidence
from qwen_lesion.report import document as doc
from qwen_lesion.report import style

COLOURS = dict(
    zip(MODELS, (style.GREY, style.BLUE, style.ORANGE, style.GREEN, style.PURPLE), strict=True)
)


def bars(
    e: Evidence,
    axes: Axes,
    title: str,
    groups: Sequence[str],
    heights: Mapping[str, list[float | None]],
) -> None:
    """A model has the same place and colour in every group. Its value tells 0 from not measured."""
    for place, model in enumerate(MODELS):
        for group, height in enumerate(heights.get(model, [])):
            if height is not None:
                bar = axes.bar(
                    group + (place - 2) / 6,
                    height,
                    0.15,
                    color=COLOURS[model],
                    label=e.label(model),
                )
                axes.bar_label(bar, fmt="%.2f", fontsize=8, rotation=90, padding=2)
    if not axes.patches:
        axes.text(0.5, 0.5, "not measured", transform=axes.transAxes, ha="center", color=style.GREY)
    axes.set(title=title, xlim=(-0.5, len(groups) - 0.5), ylim=(0, 1.15))
    axes.set_xticks(range(len(groups)), groups)
    axes.set_yticks(np.linspace(0, 1, 5))
    axes.grid(False, axis="x")


def summary(e: Evidence) -> doc.Figure:
    with style.context():
        figure, panels = style.panels(2, 2, 6.6)
        depths = [f"depth {depth}" for depth in comparisons.depths(e.evals)]
        for axes, mode, key, title in (
            (panels[0], "nothink", "greedy@1", "Solved greedily, without thinking"),
            (panels[1], "think", "cov_any@K", "Solved by any sample, with thinking"),
        ):
            cells = {model: e.verdict["eval"].get(f"{model}_{mode}", {}) for model in MODELS}
            bars(
                e,
                axes,
                title,
                depths,
                {m: [c[key] for c in own.values()] for m, own in cells.items()},
            )
        judges = [CALIBRATIONS[kind].partition(", ")[2] for kind in ("", "_think")]
        for axes, key, title in (
            (panels[2], "auroc_within_mean", "Fixed set: within-task AUROC"),
            (panels[3], "mean_p_true_incorrect", "Fixed set: P(True) on incorrect candidates"),
        ):
            found = (e.calibration[""], e.calibration["_think"])
            bars(
                e, axes, title, judges, {m: [f.get(m, {}).get(key) for f in found] for m in MODELS}
            )
        panels[2].axhline(0.5, **style.GUIDE)
        figure.suptitle(doc.visible(f"{e.record['model']}: before and after training on each arm"))
        style.legend(figure)
        caption = "Above, the share of eval tasks. Below, each model judges the same candidates."
        return doc.Figure("summary", "Summary", caption, style.png(figure))
