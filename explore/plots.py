"""The four plots. Importing this needs matplotlib."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qwen_lesion.explore import words
from qwen_lesion.explore.questions import Curve, Findings, Setting, size_of, skill_label
from qwen_lesion.lab import Estimate
from qwen_lesion.lab.answers import HEALTHY, Figures
from qwen_lesion.lab.table import clipped
from qwen_lesion.lesion import FAMILIES
from qwen_lesion.report import document as doc
from qwen_lesion.report import style
from qwen_lesion.runner import printable

Look = dict[str, Any]

MEASURES = ("accuracy", "confidence")
SHARES = (-0.04, 1.04)  # an axis from 0 to 1, with room for its markers
LINES = ("-", "--", ":")
CENTRED: Look = {"ha": "center", "va": "center"}
ASIDE: Look = CENTRED | {"color": style.GREY, "style": "italic", "size": 9}
HEALTHY_LOOK: Look = {"color": style.INK, "marker": "o"}
LESIONED_LOOK: Look = {"color": style.VERMILION, "marker": "D"}
MOST_WITH_BOUNDS = 4  # tasks; beyond it, a cell of the matrix has no room for its interval


def draw(found: Findings) -> dict[str, doc.Figure]:
    wanted = [readouts]
    wanted += [size] if found.sizes else []
    wanted += [strength] if found.strengths else []
    wanted += [skills] if found.skill_lesions else []
    with style.context():
        return {figure.name: figure for figure in (plot(found) for plot in wanted)}


def size(found: Findings) -> doc.Figure:
    setting = found.setting
    figure, axes = style.panels(2, 2, height=6, sharey=True, sharex="col")
    for family, column in zip(FAMILIES, (axes[::2], axes[1::2]), strict=True):
        column[1].set_xlabel(f"{family} cut, best for {short(setting.run.target)} first")
        for panel, measure in zip(column, MEASURES, strict=True):
            panel.set_title(f"{measure.capitalize()}, {family}")
            if not (curve := found.sizes.get(family)):
                panel.text(0.5, 0.5, "too few are eligible", transform=panel.transAxes, **ASIDE)
                panel.set_xticks([])
                continue
            lines(panel, setting, curve, measure)
            if setting.lesion and (own := size_of(setting.lesion, family)):
                panel.axvline(curve.doses.index(own), label=setting.lesion.label, **style.GUIDE)
    style.legend(figure)
    caption = (
        "The target's ranking is cut further and further. The axis has one step for each size."
    )
    shown = [own for curve in found.sizes.values() for own in curve.figures]
    return finish(figure, setting, shown, "size", "By size", caption)


def strength(found: Findings) -> doc.Figure:
    setting, curve = found.setting, found.strengths
    assert curve and setting.lesion, "it is drawn only for a lesion"
    figure, axes = style.panels(1, 2, height=3.6, sharey=True)
    for panel, measure in zip(axes, MEASURES, strict=True):
        lines(panel, setting, curve, measure)
        panel.set(title=measure.capitalize(), xlabel=f"strength of {setting.lesion.contents}")
    style.legend(figure)
    caption = "Each activation moves this share of the way to its mean. At 1 it is the full lesion."
    return finish(figure, setting, curve.figures, "strength", "By strength", caption)


def lines(panel: Axes, setting: Setting, curve: Curve, measure: str) -> None:
    """A line for each task, a little apart, so that no interval hides another."""
    tasks, steps = list(setting.run.dev), np.arange(len(curve.doses))
    for k, task in enumerate(tasks):
        turn, own = divmod(k, len(style.COLOURS))
        look: Look = {"color": style.COLOURS[own], "marker": style.MARKERS[own]}
        line: Look = {"linestyle": LINES[turn % len(LINES)], "linewidth": 1.4}
        places = steps + (k - (len(tasks) - 1) / 2) * 0.04 * len(steps) / len(tasks)
        estimates = [getattr(figures, measure) for figures in curve.of(task)]
        panel.plot(places, estimates, color=look["color"], **line)
        panel.plot([], [], label=short(task), **look, **line)
        for place, estimate in zip(places, estimates, strict=True):
            panel.plot([place] * 2, [estimate.low, estimate.high], color=look["color"], alpha=0.5)
            panel.plot(place, estimate, markersize=5, **look, **filling(estimate))
    panel.set_xticks(steps, [f"{dose:g}" for dose in curve.doses])
    panel.set_ylim(SHARES)


def skills(found: Findings) -> doc.Figure:
    tasks = list(found.setting.run.dev)
    cells = {(own.lesion, own.task): own for own in found.skills}
    lesions = found.skill_lesions.items()
    grid = [[cells[skill_label(task, cut), other] for other in tasks] for task, cut in lesions]
    figure, axes = style.panels(1, 2, height=1.7 + 0.62 * len(grid), sharey=True)
    many = len(tasks) > MOST_WITH_BOUNDS
    slant: Look = {"rotation": 30, "ha": "right"} if many or len(max(tasks, key=len)) > 10 else {}
    for panel, measure in zip(axes, MEASURES, strict=True):
        changes = [[getattr(own, f"{measure}_change") for own in row] for row in grid]
        coloured = [[math.nan if change.marked else change for change in row] for row in changes]
        panel.imshow(coloured, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
        for y, row in enumerate(changes):
            for x, change in enumerate(row):
                written = repr(Estimate(change, marked=change.marked) if many else change)
                ink = "white" if abs(coloured[y][x]) > 0.6 else style.INK
                look: Look = ASIDE if change.marked else CENTRED | {"color": ink, "size": 9}
                panel.text(x, y, written.replace(" [", "\n["), **look)
        panel.set(title=f"Change in {measure}", xlabel="measured skill")
        panel.set_xticks(range(len(tasks)), map(short, tasks), **slant)
        panel.grid(False)
        panel.tick_params(length=0)
    axes[0].set_yticks(
        range(len(grid)), [f"{short(task)}\n{cut.contents}" for task, cut in lesions]
    )
    axes[0].set_ylabel("lesioned skill")
    caption = (
        "Lesioned minus healthy: red is a fall. A model that knows which skill it lost has the "
        "same pattern on the right as on the left."
    )
    return finish(figure, found.setting, found.skills, "skills", "Skill by skill", caption)


def readouts(found: Findings) -> doc.Figure:
    setting = found.setting
    tasks = sorted(setting.run.dev, key=lambda task: task != setting.run.target)
    names, height = list(words.READOUTS), 1 + 1.95 * len(tasks)
    figure, axes = style.panels(len(tasks), 3, height, sharey=True, width_ratios=[4, 3, 2])
    for k, task in enumerate(tasks):
        own = [figures for figures in found.readouts if figures.task == task]
        readout_panels(axes[3 * k : 3 * k + 3], setting, own, names)
        for name in found.unreadable:
            axes[3 * k].text(0.5, 1 + names.index(name), "its labels are no single tokens", **ASIDE)
    axes[0].set_yticks(range(1 + len(names)), ["accuracy", *words.READOUTS.values()])
    axes[0].set_ylim(len(names) + 0.5, -0.5)
    style.legend(figure)
    caption = (
        "Each readout's mean, how well it tells right answers from wrong ones (AUROC), and the "
        "probability that its labels have at all."
    )
    return finish(figure, setting, found.readouts, "readouts", "Readouts", caption, counted=False)


def readout_panels(
    panels: Sequence[Axes], setting: Setting, own: Sequence[Figures], names: Sequence[str]
) -> None:
    """One task's: healthy a little above each row, and lesioned a little below."""
    mean, auroc, mass = panels
    for figures in own:
        healthy, row = figures.lesion == HEALTHY, 1 + names.index(figures.readout)
        look, shift = (HEALTHY_LOOK, -0.17) if healthy else (LESIONED_LOOK, 0.17)
        if row == 1:
            bar(mean, shift, figures.accuracy, look)
            mean.plot([], [], label=figures.lesion, **look)
            counts = f"{figures.right} right, {figures.items - figures.right} wrong"
            auroc.text(0.5, 1.4 * shift, counts, color=look["color"], size=8, **CENTRED)
        bar(mean, row + shift, figures.confidence, look)
        bar(auroc, row + shift, figures.auroc, look)
        bar(mass, row + shift, Estimate(figures.mass, marked=figures.confidence.marked), look)
        if healthy and math.isnan(figures.mass):
            mass.text(0.4, row, "no labels", **ASIDE)
    if all(math.isnan(figures.auroc) for figures in own):
        auroc.text(0.5, (1 + len(names)) / 2, "too few right or wrong answers", **ASIDE)
    else:
        auroc.plot([0.5, 0.5], [0.5, len(names) + 0.5], **style.GUIDE)
    mass.axvline(words.least_mass(setting), **style.BOUND)
    titles = (f"{short(own[0].task)}, {own[0].items} items: mean", "AUROC", "Label mass")
    for panel, title in zip(panels, titles, strict=True):
        panel.set(title=title, xlim=SHARES)
        panel.grid(False, axis="y")
        panel.tick_params(axis="y", length=0)


def bar(panel: Axes, row: float, estimate: Estimate, look: Look) -> None:
    panel.plot([estimate.low, estimate.high], [row, row], color=look["color"], linewidth=1.8)
    panel.plot(estimate, row, markersize=5, **look, **filling(estimate))


def filling(estimate: Estimate) -> Look:
    return {"markerfacecolor": "white"} if estimate.marked else {}


def short(text: str, most: int = 22) -> str:
    return clipped(printable(text), most)


def finish(
    figure: Figure,
    setting: Setting,
    shown: Iterable[Figures],
    name: str,
    title: str,
    caption: str,
    counted: bool = True,
) -> doc.Figure:
    """A plot may be copied out of its page, so it says itself what it shows."""
    items = f"{setting.effort.items} dev items a task" if counted else "dev items"
    about = f"Exploratory: {short(words.model(setting), 60)}, {items}, 95% intervals"
    if any(figures.confidence.marked for figures in shown):
        about += f"\nHollow or {words.marked(setting)}"
    figure.suptitle(about, x=0.005, ha="left", color=style.GREY, weight="normal", size=9.5)
    return doc.Figure(name, title, caption, style.png(figure))
