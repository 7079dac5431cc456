"""Plots that set several runs side by side."""

from qwen_lesion.report import comparison, style
from qwen_lesion.report import document as doc
from qwen_lesion.report.comparison import Runs
from qwen_lesion.report.plots import marks
from qwen_lesion.report.result import Result

PANELS = {  # each figure, and the value at which it shows nothing
    "Healthy AUROC": 0.5,
    "Accuracy drop": 0,
    "Confidence drop": 0,
    "Specificity index": 0,
    "Awareness margin": 0,
    "Observer margin": 0,
}


def name(label: str, run: Result) -> str:
    return f"{marks.short(label, 26)}\n{'planted, ' * run.planted}{run.standing}"


def overview(runs: Runs) -> doc.Figure:
    figure, panels = style.panels(2, 3, 1.6 + 0.85 * len(runs), sharey=True)
    for (title, nothing), axes in zip(PANELS.items(), panels, strict=True):
        estimates = [comparison.estimates(run)[title] for run in runs.values()]
        for row, estimate in enumerate(estimates):
            marks.interval(axes, row, estimate, {"color": style.BLUE, "marker": "o"})
            if estimate.figure and estimate.unreliable:
                place = (estimate.figure["estimate"], row)
                axes.annotate(doc.MARK, place, xytext=(4, 4), textcoords="offset points")
        axes.axvline(nothing, **style.GUIDE)
        left, right = axes.get_xlim()
        axes.set(title=title, xlim=(min(left, nothing - 0.05), max(right, nothing + 0.05)))
        axes.locator_params(axis="x", nbins=4)
        marks.rows(axes, [name(*entry) for entry in runs.items()])
    caption = "Estimates with their intervals. The dashed line is chance, or no effect."
    about = "Each run's target task; a run that a gate stopped shows dev items"
    return marks.finish(figure, "comparison", "The runs side by side", caption, about)


def strata(runs: Runs) -> doc.Figure:
    found = [comparison.strata(run) for run in runs.values()]
    names = list(dict.fromkeys(stratum for own in found for stratum in own))
    columns = min(len(runs), 4)
    rows = -(-len(runs) // columns)
    height = 0.8 + rows * (1 + 0.24 * len(names))
    figure, panels = style.panels(rows, columns, height, sharey=True)
    for entry, own, axes in zip(runs.items(), found, panels, strict=False):
        for stratum, (_, before, after) in own.items():
            row = names.index(stratum)
            axes.plot(before, row, linestyle="", label="healthy", **marks.CONDITION["healthy"])
            if after is not None:
                axes.plot([before, after], [row, row], color=style.GREY, zorder=1)
                axes.plot(after, row, linestyle="", label="lesioned", **marks.CONDITION["targeted"])
        axes.set(title=name(*entry), xlabel="accuracy", xlim=(-0.06, 1.06), xticks=[0, 0.5, 1])
        marks.rows(axes, [marks.short(stratum, 26) for stratum in names])
    for axes in panels[len(runs) :]:
        axes.remove()
    style.legend(figure)
    caption = "Strata that the pilot did not favour have few items; the table gives the counts."
    about = "A run that a gate stopped shows dev or pilot items"
    return marks.finish(figure, "comparison-strata", "Accuracy by stratum", caption, about)
