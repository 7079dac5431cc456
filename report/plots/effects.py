"""Plots of what the lesions did to accuracy and confidence. `drops` and `probe` are S46's."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes

from qwen_lesion.report import document as doc
from qwen_lesion.report import evidence, style, words
from qwen_lesion.report.plots import marks
from qwen_lesion.report.result import MARGINS, RANDOM, Analysis, Result, Statistic
from qwen_lesion.report.sections import hypotheses
from qwen_lesion.report.words import CONDITIONS

Values = Sequence[float | None]
DROPS: tuple[Statistic, ...] = ("accuracy_drop", "confidence_drop")


def series(result: Result) -> list[tuple[str, Analysis, str, marks.Look]]:
    """Each group of lesions: its label, where its figures are, and its look."""
    found, lesion = result.main, marks.CONDITION["targeted"]
    groups = [
        (CONDITIONS[name], found, name, marks.CONDITION[name] | {"markersize": 6.5, "alpha": 0.8})
        for name in RANDOM
        if name in found.table
    ]
    if result.second:
        look = {"color": style.INK, "marker": "P", "markersize": 9}
        groups += [("second family", result.second, "targeted", look)]
    return [*groups, ("targeted lesions", found, "targeted", lesion | {"markersize": 7})]


def scatter(axes: Axes, x: Values, y: Values, look: marks.Look) -> int:
    """Draw the pairs that are estimable, and count them."""
    pairs = [(a, b) for a, b in zip(x, y, strict=True) if a is not None and b is not None]
    edge: marks.Look = {"markeredgecolor": "white", "markeredgewidth": 0.5}
    axes.plot([a for a, _ in pairs], [b for _, b in pairs], linestyle="", **edge | look)
    return len(pairs)


def drops(result: Result) -> doc.Figure:
    """One panel for any number of tasks: the target, and the mean of the others."""
    found = result.main
    figure, [axes] = style.panels(1, 1, 4.1, width=5.2)
    extent = [0.0, 0.1]
    for name, source, condition, look in series(result):
        # [accuracy or confidence, task, member]
        every = np.array(
            [[source.members(condition, t, key) for t in found.tasks] for key in DROPS]
        )
        target, others = every[:, 0], every[:, 1:].mean(1)
        if condition == "targeted":
            axes.plot(*np.stack([others, target], 1), color=look["color"], linewidth=1, zorder=2.5)
        label = words.marked_text(name, source.unreliable(["healthy", condition], found.tasks))
        look = look | {"zorder": 3 if condition == "targeted" else 2}
        axes.plot(others[0], others[1], linestyle="", markerfacecolor="none", **look)
        scatter(axes, target[0], target[1], look | {"label": label})
        extent += [*target.flat, *others.flat]
    axes.axline((0, 0), slope=1, **style.GUIDE)
    axes.axhline(0, color=style.GREY, linewidth=0.8, zorder=1)
    margin = 0.06 * (max(extent) - min(extent))
    limits = (min(extent) - margin, max(extent) + margin)
    axes.set(xlabel="accuracy drop", ylabel="confidence drop", xlim=limits, ylim=limits)
    axes.set(title=f"Filled: {marks.short(found.target, 20)}. Hollow: the other tasks")
    style.legend(figure, columns=2)
    elsewhere = ("the mean of " if len(found.tasks) > 2 else "") + words.series(found.tasks[1:])
    caption = (
        f"Each lesion is drawn for {found.target} and for {elsewhere}. The slope of the line "
        "between the two is its index; the dashed one has slope 1."
    )
    title = "Accuracy drop against confidence drop"
    return marks.finish(figure, "drops", title, caption, marks.source(result, found.items))


def probe(result: Result) -> doc.Figure:
    found, target = result.main, result.main.target
    figure, [read, margins] = style.panels(1, 2, 4.7)
    drawn = 0
    for name, source, condition, look in series(result):
        scores = (
            source.figures["probe"]["per_lesion"]
            if condition == "targeted"
            else source.checks["probe_on_random"][condition]["per_member"]
        )
        look = look | {"label": words.marked_text(name, source.unreliable([condition], [target]))}
        drawn += scatter(read, source.members(condition, target, "auroc"), scores, look)
    least = found.protocol["hypotheses"]["min_probe_auroc"]
    read.axhline(least, **style.BOUND, label="H3's bound")
    read.axvline(0.5, **style.GUIDE)
    read.axhline(0.5, **style.GUIDE)
    read.set(title="Probe and self-report", ylabel="probe AUROC: lesioned or healthy?")

    pairs = 0
    for name, margin, look in (
        ("without a history", "awareness", {"color": style.ORANGE, "marker": "o"}),
        ("after a history", "observer", {"color": style.PURPLE, "marker": "v"}),
    ):
        if not found.figure(margin, target, "margin").figure:
            continue
        label = words.marked_text(name, found.unreliable(MARGINS[margin], [target]))
        x, y = (found.members(condition, target, "auroc") for condition in MARGINS[margin])
        pairs += scatter(margins, x, y, look | {"label": label, "markersize": 8})
    margins.axline((0.5, 0.5), slope=1, **style.GUIDE)
    margins.set(title="Self-report and a healthy reader", ylabel="healthy model's AUROC")
    for axes, count in ((read, drawn), (margins, pairs)):
        axes.set(xlabel="self-report AUROC on the target: right or wrong?")
        low = min(0.45, axes.dataLim.x0 - 0.03, axes.dataLim.y0 - 0.03)
        axes.set(xlim=(low, 1.03), ylim=(low, 1.03))
        if count:
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2)
        else:
            marks.say(axes, words.TOO_FEW)
    caption = (
        "Each point is one lesion. Left: how well a probe detects it, over all tasks, against how "
        "well the lesioned model's confidence predicts its own answers; dashed lines are chance. "
        "Right: below the diagonal, it predicts them better than the healthy model does."
    )
    title = "Probe AUROC against self-report AUROC"
    return marks.finish(figure, "probe", title, caption, marks.source(result, found.items))


def random(result: Result) -> doc.Figure:
    found, phase = result.main, result.data["phases"]["controls"]
    controls = phase["controls"] if phase else []
    names = [name for name in ("targeted", *RANDOM) if name in found.table]
    figure, panels = marks.grid(2 * len(found.tasks), 2, 1.4, sharex="col", sharey=True)
    titles = dict(zip(found.tasks, marks.names(found.tasks, "task"), strict=True))
    cells = [(task, key) for task in found.tasks for key in DROPS]
    for (task, key), axes in zip(cells, panels, strict=True):
        for row, name in enumerate(names):
            values = np.array(found.members(name, task, key))
            matched = [c["matched"] for c in controls if f"random_{c['cut']['family']}" == name]
            filled = np.array(matched or [True] * len(values))
            heights = row + np.linspace(-0.3, 0.3, len(values) + 2)[1:-1]
            look: marks.Look = marks.CONDITION[name] | {"linestyle": "", "markersize": 5}
            axes.plot(values[filled], heights[filled], **look)
            axes.plot(values[~filled], heights[~filled], **look, **marks.HOLLOW)
        mean = fmean(found.members("targeted", task, key))
        axes.axvline(mean, color=style.VERMILION, linewidth=1, zorder=1)
        doubt = any(found.cell(name, task, key).unreliable for name in names)
        axes.set(title=words.marked_text(f"{titles[task]}: {key.replace('_', ' ')}", doubt))
        axes.locator_params(axis="x", nbins=5)
        marks.rows(axes, [CONDITIONS[name] for name in names])
    caption = (
        "Each point is one lesion or control, and the line is the mean of the targeted lesions. "
        "Hollow controls missed the match on dev."
    )
    title = "The targeted effects inside the two random distributions"
    return marks.finish(figure, "random", title, caption, marks.source(result, found.items))


def reliability(result: Result) -> doc.Figure:
    found = result.shown
    figure, panels = marks.grid(len(found.tasks), marks.ACROSS, 3, sharey=True)
    for task, title, axes in zip(
        found.tasks, marks.names(found.tasks, "task"), panels, strict=True
    ):
        axes.axline((0, 0), slope=1, **style.GUIDE, label="calibrated")
        for name, by_task in found.checks["reliability"].items():
            bands = [band for band in by_task[task] if band["n"]]
            x, n = np.array([(band["confidence"], band["n"]) for band in bands]).T
            y, look = np.array([band["right"] for band in bands]) / n, marks.CONDITION[name]
            label = words.marked_text(name, found.unreliable([name], found.tasks))
            axes.plot(x, y, linewidth=1.2, markersize=3, label=label, **look)
            axes.scatter(x, y, 10 + 200 * n / n.sum(), alpha=0.55, linewidths=0, **look)
        axes.set(title=title, xlabel="confidence", xlim=(0, 1), ylim=(-0.06, 1.08))
    panels[0].set(ylabel="accuracy")
    style.legend(figure)
    caption = (
        "Answers are grouped into equal bands of confidence. A marker's area "
        "grows with its share of the answers. Under the diagonal the model is overconfident."
    )
    title = f"Reliability diagrams, on {found.items}"
    return marks.finish(figure, "reliability", title, caption, marks.source(result, found.items))


def forest(result: Result) -> doc.Figure:
    found, rule = result.main, result.protocol["hypotheses"]
    groups: dict[str, list[evidence.Interval]] = {name: [] for name in result.data["hypotheses"]}
    for one in evidence.intervals(found, marks.names(found.tasks, "task", 20)):
        groups[one.hypothesis].append(one)
    bounds = {
        "specificity index": [rule["index"], 1],
        "probe AUROC": [rule["min_probe_auroc"]],
    } | {one.label: [-rule["equivalence"], rule["equivalence"]] for one in groups["H4"]}
    heights = [len(group) for group in groups.values()]
    figure, panels = style.panels(len(groups), 1, 3.3 + 0.24 * sum(heights), height_ratios=heights)
    for (name, group), axes in zip(groups.items(), panels, strict=True):
        estimates = [found.figure(*one.path) for one in group]
        for row, (one, estimate) in enumerate(zip(group, estimates, strict=True)):
            if (wide := found.figure("widened", *one.path)).bounded:
                axes.plot(marks.ends(wide), [row, row], color=style.SKY, linewidth=6, alpha=0.45)
            for bound in bounds.get(one.label, []):
                axes.plot([bound] * 2, [row - 0.5, row + 0.5], color=style.VERMILION, linewidth=1.2)
            marks.interval(axes, row, estimate, {"color": style.BLUE, "marker": "o"})
            digits = (
                words.marked_text(estimate.digits, estimate.unreliable) if estimate.figure else ""
            )
            axes.text(1.02, row, digits, transform=axes.get_yaxis_transform(), va="center")
        axes.axvline(0, color=style.GREY, linewidth=1, zorder=1)
        left, right = axes.get_xlim()
        axes.set_xlim(min(left, -0.05 * right, -0.025), max(right, -0.05 * left, 0.025))
        marks.rows(axes, [one.label for one in group])
        verdict = doc.spans(hypotheses.verdict(result, name))
        said = "".join(part if isinstance(part, str) else part.text for part in verdict)
        axes.set_title(f"{name}: {said}", weight="bold")
    caption = (
        "Dark bars are the registered intervals, and pale ones the widened, exploratory ones. "
        "Upright ticks are the registered bounds. Each hypothesis has its own scale."
    )
    title = "Every interval behind H1–H5"
    return marks.finish(figure, "forest", title, caption, marks.source(result, found.items))
