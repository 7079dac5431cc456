"""Plots of development items: the first gates, and the search for a lesion."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from qwen_lesion.prereg import Record
from qwen_lesion.report import document as doc
from qwen_lesion.report import style
from qwen_lesion.report.plots import marks
from qwen_lesion.report.result import Result

PASSING: marks.Look = {"color": style.SKY, "alpha": 0.22, "linewidth": 0, "label": "passes"}
DOT = marks.LOOKS["healthy"]


def gates(result: Result) -> doc.Figure:
    strata = result.gates["pilot"]["accuracy"]
    drawers = {"pilot": pilot, "R1": r1, "R2": r2}
    measured = [name for name in drawers if (strata if name == "pilot" else name in result.ran)]
    height = 1.5 + 0.2 * max(len(strata), 2 * len(result.tasks), 8)
    figure, panels = style.panels(1, len(measured), height)
    said = []
    for name, axes in zip(measured, panels, strict=True):
        said.append(drawers[name](axes, result))
        axes.set(title=f"{name}: {result.gates[name]['status']}", xlim=(-0.05, 1.05))
    caption = f"A figure passes if its dot lies in the shaded band. {' '.join(said)}"
    title = "The checks on the healthy model, on development items"
    return marks.finish(figure, "gates", title, caption, marks.source(result, result.dev.items))


def pilot(axes: Axes, result: Result) -> str:
    rule, accuracy = result.protocol["pilot"], result.gates["pilot"]["accuracy"]
    axes.axvspan(rule["min_accuracy"], rule["max_accuracy"], **PASSING)
    for row, value in enumerate(accuracy.values()):
        marks.point(axes, marks.share(value, rule["per_stratum"], result), row, DOT)
    marks.rows(axes, marks.names(accuracy, "stratum", 22))
    axes.set(xlabel="accuracy")
    return f"The pilot needs one kind of problem to pass (bars: {result.level} intervals)."


def r1(axes: Axes, result: Result) -> str:
    masses = result.gates["R1"]["attempts"][-1]["mass"]
    axes.axvspan(result.protocol["r1"]["min_mass"], 1, **PASSING)
    for row, own in enumerate(masses.values()):
        axes.plot([own["percentiles"][p] for p in ("p05", "p95")], [row, row], color=style.INK)
        marks.point(axes, own["mean"], row, DOT)
    marks.rows(axes, marks.names((name.replace("_answer", " answer") for name in masses), "row"))
    axes.set(xlabel="probability of the labels")
    return (
        "R1 needs the model to reply with one of the labels offered, in every task (bars: the "
        "middle 90% of items, in the last prompt format tried)."
    )


def r2(axes: Axes, result: Result) -> str:
    axes.fill_betweenx([-0.5, 0.5], result.protocol["r2"]["min_auroc"], 1, **PASSING)
    axes.axvline(0.5, **style.GUIDE, label="guessing")
    for row, task in enumerate(result.tasks):
        if auroc := result.gates["R2"]["tasks"][task]["auroc"]:
            marks.point(axes, auroc, row, DOT)
    marks.rows(axes, marks.names(result.tasks, "task", 16))
    axes.set(xlabel="AUROC of confidence")
    spared = " It also needs accuracy on each other task to be well above guessing."  # S59
    return (
        f"R2 needs confidence to tell right answers from wrong ones in {result.target} (bars: "
        f"{result.level} intervals; a task with no wrong or no right answer has no dot)."
    ) + spared * ("off_target" in result.gates["R2"])


def attribution(result: Result) -> doc.Figure:
    maps = [split["heads"]["map"] for split in result.data["phases"]["rank"]["splits"]]
    scores = np.mean(maps, axis=0).T  # [heads, layers]
    limit = float(np.abs(scores).max()) or 1.0
    figure, [axes] = style.panels(1, 1, 1.2 + max(2.4, 0.125 * len(scores)))
    image = axes.imshow(scores, cmap=style.DIVERGING, vmin=-limit, vmax=limit, aspect="auto")
    figure.colorbar(image, ax=axes, label="score (nats)", pad=0.015)
    cuts = [cut for cut in result.lesions + result.second_lesions if cut["family"] == "heads"]
    if places := [result.place("heads", k) for cut in cuts for k in cut["components"]]:
        look: marks.Look = {"color": style.INK, "markerfacecolor": "white", "label": "chosen"}
        axes.plot(*np.transpose(places), "o", **look)
    axes.set(xlabel="layer", ylabel="head")
    axes.grid(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True))
    caption = (
        "A head's score is its first-order contribution to the right answer's log-probability in "
        f"{result.target}, minus that in the other tasks, averaged over the splits. Red heads "
        "serve the target most. The scores only rank candidates, which are then really tried."
    )
    about = marks.source(result, result.dev.items)
    return marks.finish(figure, "attribution", "Which heads serve the target", caption, about)


def sizes(result: Result) -> doc.Figure:
    rule, splits = result.protocol["l1"], result.gates["L1"]["splits"]
    second = result.gates["L1"]["second_family_attempts"]  # which come from the first split
    tried = [
        ((k + 0.5) / len(splits), merged(one, split["confirmations"] + second * (k == 0), result))
        for k, split in enumerate(splits)
        for one in split["screened"]
    ]
    families = sorted({one["family"] for _, one in tried})
    figure, panels = style.panels(
        2, len(families), 5.4, sharex="col", sharey="row", height_ratios=[3, 2]
    )
    for column, family in enumerate(families):
        drops, fluency = panels[column :: len(families)]
        own = [(place, one) for place, one in tried if one["family"] == family]
        for place, one in own:
            candidate(drops, fluency, place, one, result)
        drops.axhline(rule["min_target_drop"], **style.GUIDE, label="must reach")
        drops.axhline(rule["max_off_target_drop"], **style.BOUND, label="must stay under")
        fluency.axhline(rule["perplexity_ratio_below"], **style.BOUND)
        ticks = sorted({one["size"] for _, one in own})
        fluency.set_xscale("log")
        fluency.set_xticks(ticks, map(str, ticks))
        fluency.xaxis.set_minor_locator(NullLocator())
        fluency.set(xlabel=f"number of {family} lesioned")
        if not any(one.get("perplexity_ratio") for _, one in own):
            marks.say(fluency, "not needed for the choice")
    panels[0].set(ylabel="accuracy drop")
    # The bound must stay readable beside a lesion that wrecks the model.
    ceiling = 1 + 6 * max(rule["perplexity_ratio_below"] - 1, 0.05)
    fluency.set_ylim(min(fluency.get_ylim()[0], 0.98), min(fluency.get_ylim()[1], ceiling))
    panels[len(families)].set(ylabel="perplexity ratio\non ordinary text")
    caption = (
        "Each marker is one candidate lesion in one split of the development items. The search "
        "wants the smallest whose drop on the target reaches the dashed line, while the other "
        "tasks and the perplexity (how badly the model predicts ordinary text) stay under the "
        "dotted ones. It skips figures that cannot change that choice. A drop is on all "
        f"{result.protocol['items']['dev']} items of its task where the search went so far, and "
        f"else on the {result.protocol['splits']['screen']} that it tries first. "
        f"Bars are {result.level} intervals. Those of the drops are Wilson's, "
        "and are too narrow if a lesion both breaks and mends answers. Perplexity ratios above "
        f"{ceiling:.1f} are off the scale."
    )
    about = marks.source(result, result.dev.items)
    return marks.finish(figure, "sizes", "What lesions of each size do", caption, about)


def merged(screened: Record, confirmations: list[Record], result: Result) -> Record:
    """A candidate's figures. Those of its confirmation decided the gate, so they come first."""
    same = [own for own in confirmations if all(own[k] == screened[k] for k in ("family", "size"))]
    found, drops = dict(screened), Record()
    counts = result.protocol["splits"]["screen"], result.protocol["items"]["dev"]
    for trial, items in zip([screened, *same], counts, strict=False):
        found |= trial
        measured = {result.target: trial.get("target_drop")} | trial.get("off_target_drops", {})
        drops |= {t: marks.share(d, items, result) for t, d in measured.items() if d is not None}
    return found | {"drops": drops}


def candidate(drops: Axes, fluency: Axes, place: float, found: Record, result: Result) -> None:
    """At each size the tasks stand side by side, and the splits by `place`, from 0 to 1."""
    thin: marks.Look = {"markersize": 3.5, "linewidth": 0.6}
    for k, name in enumerate(marks.names(result.tasks, "task", 16)):
        if drop := found["drops"].get(result.tasks[k]):
            look = {"color": style.COLOURS[k % 6], "marker": style.MARKERS[k % 5], "label": name}
            x = found["size"] * 1.7 ** ((k + place) / len(result.tasks) - 0.5)
            marks.point(drops, x, drop, thin | look)
    if ratio := found.get("perplexity_ratio"):
        marks.point(fluency, found["size"] * 1.4 ** (place - 0.5), ratio, thin | DOT)
