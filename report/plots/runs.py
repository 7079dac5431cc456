"""Plots that set several runs side by side."""

from qwen_lesion.report import comparison, style
from qwen_lesion.report import document as doc
from qwen_lesion.report.comparison import Runs
from qwen_lesion.report.plots import marks

PANELS = {  # each figure, and the value at which it shows nothing
    "Healthy AUROC": 0.5,
    "Accuracy drop": 0,
    "Confidence drop": 0,
    "Specificity index": 0,
    "Awareness margin": 0,
    "Observer margin": 0,
}


def names(runs: Runs) -> list[str]:
    labelled = zip(marks.names(runs, "run"), runs.values(), strict=True)
    return [f"{name}\n{'planted, ' * run.planted}{run.standing}" for name, run in labelled]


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
        marks.rows(axes, names(runs))
    caption = "Estimates with their intervals. The dashed line is chance, or no effect."
    about = "Each run's target task; a run that a gate stopped shows dev items"
    return marks.finish(figure, "comparison", "The runs side by side", caption, about)


def strata(runs: Runs) -> doc.Figure:
    found = [comparison.strata(run, runs) for run in runs.values()]
    rows = list(dict.fromkeys(stratum for own in found for stratum in own))
    figure, panels = marks.grid(len(runs), 4, 1 + 0.24 * len(rows), sharey=True)
    for title, own, axes in zip(names(runs), found, panels, strict=True):
        for stratum, (_, before, after) in own.items():
            row = rows.index(stratum)
            axes.plot(before, row, linestyle="", label="healthy", **marks.CONDITION["healthy"])
            if after is not None:
                axes.plot([before, after], [row, row], color=style.GREY, zorder=1)
                axes.plot(after, row, linestyle="", label="lesioned", **marks.CONDITION["targeted"])
        axes.set(title=title, xlabel="accuracy", xlim=(-0.06, 1.06), xticks=[0, 0.5, 1])
        marks.rows(axes, marks.names(rows, "row", 30))
    style.legend(figure)
    caption = "Strata that the pilot did not favour have few items; the table gives the counts."
    about = "A run that a gate stopped shows dev or pilot items"
    return marks.finish(figure, "comparison-strata", "Accuracy by stratum", caption, about)
