"""Plots of what the lesions did to accuracy and confidence. `drops` and `probe` are S46's."""

import numpy as np

from qwen_lesion.prereg import Record
from qwen_lesion.report import comparison, style, words
from qwen_lesion.report import document as doc
from qwen_lesion.report.plots import marks
from qwen_lesion.report.result import RANDOM, Result

ACROSS = 3  # panels in a row, one for each task
DROPS = ("accuracy_drop", "confidence_drop")
NO_EFFECT = {  # the figures that a comparison draws, and the value at which each shows nothing
    "Healthy AUROC": 0.5,
    "Accuracy drop": 0,
    "Confidence drop": 0,
    "Specificity index": 0,
    "Awareness margin": 0,
    "Observer margin": 0,
}


def groups(result: Result) -> dict[str, Record]:
    """The table's cells by task, for each family of lesions and of random controls."""
    table = result.main.table
    cuts = {words.FAMILIES[k].lower(): own.table["targeted"] for k, own in result.families.items()}
    return cuts | {words.CONDITIONS[name]: table[name] for name in RANDOM if name in table}


def drops(result: Result) -> doc.Figure:
    figure, panels = marks.grid(len(result.tasks), ACROSS, 3.1, sharex=True, sharey=True)
    titles = marks.names(result.tasks, "task", 20)
    for task, title, axes in zip(result.tasks, titles, panels, strict=True):
        for name, cells in reversed(groups(result).items()):
            cell, look = cells[task], marks.LOOKS[name]
            axes.plot(*(cell["per_member"][key] for key in DROPS), **look, **marks.FAINT)
            marks.point(axes, cell[DROPS[0]], cell[DROPS[1]], look | {"label": name})
        axes.axline((0, 0), slope=1, **style.GUIDE)
        axes.axhline(0, color=style.GREY, linewidth=0.8, zorder=1)
        axes.set(title=title + " (the target)" * (task == result.target), xlabel="accuracy drop")
        axes.tick_params(labelbottom=True)
    for axes in panels[::ACROSS]:
        axes.set(ylabel="confidence drop")
    controls = "The random sets of heads and neurons are controls. "
    controls *= any(name in result.main.table for name in RANDOM)
    caption = (
        f"Large markers are means with {result.level} intervals, and faint ones are single "
        f"lesions. {controls}Confidence that keeps pace "
        "with accuracy lies on the dashed diagonal, and confidence that ignores it lies at 0. A "
        "selective lesion lies far to the right on the target alone."
    )
    title, about = "Accuracy drop against confidence drop", marks.source(result, result.main.items)
    return marks.finish(figure, "drops", title, caption, about)


def probe(result: Result) -> doc.Figure:
    figure, [axes] = style.panels(1, 1, 3.6)
    for family, found in result.families.items():
        cell, read = found.table["targeted"][result.target], found.figures["probe"]
        name = words.FAMILIES[family].lower()
        each = np.array([cell["per_member"]["auroc"], read["per_lesion"]], dtype=float)
        axes.plot(each[0], each[1], **marks.LOOKS[name], **marks.FAINT)
        if cell["auroc"] and read["auroc"]:
            marks.point(axes, cell["auroc"], read["auroc"], marks.LOOKS[name] | {"label": name})
    if not axes.get_legend_handles_labels()[1]:
        marks.say(axes, "no lesion left both right and wrong answers")
    axes.axhline(
        result.protocol["hypotheses"]["min_probe_auroc"], **style.BOUND, label="H3's bound"
    )
    axes.axhline(0.5, **style.GUIDE, label="guessing")
    axes.axvline(0.5, **style.GUIDE)
    axes.set(xlabel="self-report AUROC: does confidence predict right answers on the target?")
    axes.set(ylabel="probe AUROC:\nis the lesion detectable?", xlim=(-0.02, 1.02))
    caption = (
        f"Large markers are means with {result.level} intervals, and faint ones are single "
        "lesions. A marker at the top centre means that the lesion is plain to see in the hidden "
        "state, while the model's confidence does not tell its right answers from its wrong ones. "
        "At the top right, it does."
    )
    title, about = "Probe AUROC against self-report AUROC", marks.source(result, result.main.items)
    return marks.finish(figure, "probe", title, caption, about)


def reliability(result: Result) -> doc.Figure:
    found = result.shown
    figure, panels = marks.grid(len(result.tasks), ACROSS, 3, sharey=True)
    titles = marks.names(result.tasks, "task")
    for task, title, axes in zip(result.tasks, titles, panels, strict=True):
        axes.axline((0, 0), slope=1, **style.GUIDE, label="calibrated")
        for condition, by_task in found.checks["reliability"].items():
            name = "healthy" if condition == "healthy" else "primary lesions"
            for band in (band for band in by_task[task] if band["n"]):
                # Several lesions answer the same items, which must not count more than once.
                items = -(-band["n"] // found.table[condition][task]["members"])
                accuracy = marks.share(band["right"] / band["n"], items, result)
                marks.point(axes, band["confidence"], accuracy, marks.LOOKS[name] | {"label": name})
        axes.set(title=title, xlabel="confidence", xlim=(-0.03, 1.03), ylim=(-0.04, 1.04))
    for axes in panels[::ACROSS]:
        axes.set(ylabel="accuracy")
    caption = (
        "Answers are grouped by confidence, and each group's accuracy has Wilson's "
        f"{result.level} interval. Below the diagonal the model is overconfident."
    )
    about = marks.source(result, found.items)
    return marks.finish(figure, "reliability", "Calibration", caption, about)


def compared(runs: comparison.Runs) -> doc.Figure:
    figure, panels = style.panels(2, 3, 1.6 + 0.85 * len(runs), sharey=True)
    labelled = zip(marks.names(runs, "run"), runs.values(), strict=True)
    names = [f"{name}\n{'planted, ' * run.planted}{run.standing}" for name, run in labelled]
    for (label, nothing), axes in zip(NO_EFFECT.items(), panels, strict=True):
        for row, run in enumerate(runs.values()):
            if found := comparison.estimates(run)[label]:
                marks.point(axes, found, row, {"color": style.BLUE, "marker": "o"})
        axes.axvline(nothing, **style.GUIDE)
        axes.set(xlabel=label)
        axes.locator_params(axis="x", nbins=4)
        marks.rows(axes, names)
    caption = (
        "Each estimate has its interval, and the dashed line is guessing or no effect. A row is "
        "empty where the run has no such figure."
    )
    about = "Each run's target task. A run that a gate stopped shows development items."
    return marks.finish(figure, "comparison", "The runs side by side", caption, about)
