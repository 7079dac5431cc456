"""The summary figure: what training did to solving, to the verdict's cells, and to the judge."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from qwen_lesion.companions.banking import comparisons
from qwen_lesion.companions.banking.evidence import CALIBRATIONS, MODELS, Evidence
from qwen_lesion.report import document as doc
from qwen_lesion.report import style
from qwen_lesion.runner import printable

COLOURS = dict(
    zip(MODELS, (style.GREY, style.BLUE, style.ORANGE, style.GREEN, style.PURPLE), strict=True)
)
SOLVING = (  # the mode, the metric in a cell's name and in the means, and the title
    ("nothink", "greedy_full", "greedy@1", "Solved greedily, without thinking"),
    ("think", "cov_any", "cov_any@K", "Solved by any sample, with thinking"),
    ("think", "greedy_full", "greedy@1", "Solved greedily, with thinking (post hoc)"),
)
DECIDING = (("exec", "base"), ("conf_strat", "rand"), ("conf_strat", "exec"))
CAPTION = (
    "The bars of the first three panels are shares of the eval tasks. A cell has a verdict if "
    "exec gained 0.10 or more in it; its differences have 95% intervals. Below, all models judge "
    "one fixed set of candidates, and two judge their own."
)


def nothing(axes: Axes, words: str) -> None:
    axes.text(0.5, 0.5, words, transform=axes.transAxes, ha="center", color=style.GREY)


def bars(
    e: Evidence,
    axes: Axes,
    groups: Sequence[str],
    heights: Mapping[str, Sequence[float | None]],
    form: str,
) -> None:
    """A model has the same place and colour in every group. Its value tells 0 from not measured."""
    for place, model in enumerate(MODELS):
        for group, height in enumerate(heights[model]):
            if height is not None:
                at = group + (place - 2) / 6
                bar = axes.bar(at, height, 0.15, color=COLOURS[model], label=e.label(model))
                axes.bar_label(bar, fmt=form, fontsize=8, rotation=90, padding=2)
    if not axes.patches:
        nothing(axes, "not measured")
    axes.set(xlim=(-0.5, max(len(groups), 1) - 0.5), ylim=(0, 1.2))
    axes.set_xticks(range(len(groups)), groups)
    axes.set_yticks(np.linspace(0, 1, 5))
    axes.grid(False, axis="x")


def solving(e: Evidence, axes: Axes, mode: str, metric: str, key: str) -> None:
    depths = comparisons.depths(e.evals)
    cells = {model: e.compared["eval"].get(f"{model}_{mode}", {}) for model in MODELS}
    heights = {model: [cell[key] for cell in own.values()] for model, own in cells.items()}
    bars(e, axes, [f"depth {depth}" for depth in depths], heights, "%.2f")
    verdicts = {c.removesuffix(".POSTHOC"): v for c, v in e.compared["trichotomy"].items()}
    for group, depth in enumerate(depths):
        if verdict := verdicts.get(f"{mode}.{metric}.d{depth}"):
            axes.axvspan(group - 0.5, group + 0.5, color=style.PALE, zorder=0)
            axes.text(group, 1.1, verdict, ha="center", fontweight="bold")


def differences(e: Evidence, axes: Axes) -> None:
    """The three comparisons that decide each verdict, under the name of its cell."""
    labels: dict[int, str] = {}
    for index, (cell, verdict) in enumerate(e.compared["trichotomy"].items()):
        top = index * (len(DECIDING) + 1)
        where = axes.get_yaxis_transform()
        axes.text(0.02, top, f"{cell}: {verdict}", transform=where, va="center", fontsize=9)
        for row, (first, second) in enumerate(DECIDING, top + 1):
            found = e.compared["paired"][cell][f"{first}_vs_{second}"]
            axes.plot(found["ci"], [row, row], color=COLOURS[first], linewidth=2)
            axes.plot(found["diff"], row, "o", color=COLOURS[first])
            labels[row] = f"{first} −\n{e.label(second)}"
    if not labels:
        nothing(axes, "no cell has a verdict")
        axes.set(xticks=[], yticks=[])
        return
    axes.set_yticks(list(labels), list(labels.values()), fontsize=8)
    axes.set(ylim=(max(labels) + 0.6, -0.6), xlabel="difference")
    rows = np.array(list(labels))
    axes.vlines(np.zeros(len(rows)), rows - 0.5, rows + 0.5, style.GREY, zorder=1)
    axes.grid(False)


def judging(
    e: Evidence, axes: Axes, key: Literal["auroc_within_mean", "mean_p_true_incorrect"]
) -> None:
    kinds = {kind: found for kind, found in e.calibration.items() if found}
    heights = {
        model: [found[model][key] if model in found else None for found in kinds.values()]
        for model in MODELS
    }
    bars(e, axes, [CALIBRATIONS[kind].replace(", ", ",\n") for kind in kinds], heights, "%.3f")


def summary(e: Evidence) -> doc.Figure:
    middle = max(1, len(e.compared["trichotomy"]) / 2)  # its row has room for two cells
    with style.context():
        figure, panels = style.panels(3, 2, 6.6 + 2.8 * middle, height_ratios=[1, middle, 1])
        for axes, (mode, metric, key, title) in zip(panels, SOLVING, strict=False):
            solving(e, axes, mode, metric, key)
            axes.set_title(title)
        cells, within, inflation = panels[len(SOLVING) :]
        differences(e, cells)
        cells.set_title("The cells with a verdict")
        judging(e, within, "auroc_within_mean")
        within.axhline(0.5, **style.GUIDE)
        within.set_title("Within-task AUROC")
        judging(e, inflation, "mean_p_true_incorrect")
        inflation.set_title("P(True) on incorrect candidates")
        title = f"{e.settings.model}: before and after training on each arm"
        figure.suptitle(printable(title))
        style.legend(figure)
        return doc.Figure("summary", "Summary", CAPTION, style.png(figure))
