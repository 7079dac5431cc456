"""What a finished comparison on a small model shows, as numbers and a figure. It needs no model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
from matplotlib.axes import Axes

from qwen_lesion import stats
from qwen_lesion.companions.banking import comparisons, sections, tasks
from qwen_lesion.companions.banking.figure import PICKED_BY
from qwen_lesion.companions.banking.folder import Folder
from qwen_lesion.companions.banking.records import Rows
from qwen_lesion.companions.banking.settings import ARMS
from qwen_lesion.report import style
from qwen_lesion.stats import Array

Records = Sequence[Mapping[str, Any]]  # of one model, for each task
SEEDS = (1, 2)
ROWS = ("exec", "conf_strat", "conf_global", "base")  # of the figure
PAIRS = (*comparisons.PAIRS, *((model, "rand") for model in ROWS))
PANELS = {
    "reference_loss": ("Loss on a correct solution", "nats a token (lower is better)"),
    "wrong_loss": ("Loss on a wrong solution", "nats a token"),
    "gain_from_examples": ("Gain from the right examples", "nats (higher is better)"),
}


class Measure(NamedTuple):
    kind: str  # of the files that it reads
    value: Callable[[Records], list[float]]  # for each task


class Estimate(TypedDict):
    """A mean over tasks and seeds. Its interval redraws the tasks, and keeps the seeds."""

    mean: float
    ci: list[float]
    seeds: list[float]  # each seed's own mean


Estimates = dict[str, Estimate]  # by model, and by a_vs_b for a difference


class Results(TypedDict):
    arms: dict[str, dict[str, Any]]
    measures: dict[str, Estimates]


def gains(records: Records) -> list[float]:
    """How much likelier each solution is after its own task than after the previous one.

    Both terms are of one solution, so its length and style cancel in every draw of a bootstrap.
    """
    by_depth = [[r for r in records if len(r["steps"]) == depth] for depth in (1, 2, 3)]
    return [own[i - 1]["losses"][1] - r["losses"][0] for own in by_depth for i, r in enumerate(own)]


MEASURES = {
    "samples_passing": Measure("solved", lambda rs: [r["cov_full"] / r["K"] for r in rs]),
    "greedy_passing": Measure("solved", lambda rs: [r["greedy_full"] for r in rs]),
    "reference_loss": Measure(
        "reference", lambda rs: [r["losses"][0] / r["tokens"][0] for r in rs]
    ),
    "wrong_loss": Measure("reference", lambda rs: [r["losses"][1] / r["tokens"][1] for r in rs]),
    "gain_from_examples": Measure("reference", gains),
    "sampled_loss": Measure(
        "sampled", lambda rs: [sum(r["losses"]) / sum(r["tokens"]) for r in rs]
    ),
}


def estimate(values: Array, weights: Array) -> Estimate:
    """`values` is [seeds, tasks]."""
    means = stats.exact(values.mean(0) @ weights / weights.sum(0))
    seeds = stats.exact(values.mean(1)).tolist()
    return {"mean": float(means[0]), "ci": comparisons.bounds(means[1:]), "seeds": seeds}


def estimates(folder: Folder, measure: Measure) -> Estimates:
    """Tasks that are one function are drawn together."""

    def values(*models: str) -> Array:
        files = (folder.read(f"runs/{measure.kind}_{model}.json") for model in models)
        return np.array([measure.value(file["records"]) for file in files], float)

    found = {"base": values("base")} | {a: values(*(f"{a}_{s}" for s in SEEDS)) for a in ARMS}
    found |= {f"{a}_vs_{b}": found[a] - found[b] for a, b in PAIRS}
    records = folder.read(f"runs/{measure.kind}_base.json")["records"]
    functions = [
        tasks.signature(tuple(r["steps"])) if measure.kind == "sampled" else index
        for index, r in enumerate(records)
    ]
    chance = np.random.RandomState(0)
    weights = stats.resample([0] * len(records), comparisons.DRAWS, chance, functions)
    return {name: estimate(own, weights) for name, own in found.items()}


def summarise(folder: Folder, chosen: Mapping[str, Rows]) -> Results:
    def training(arm: str) -> dict[str, Any]:
        runs = [folder.read(f"runs/train_{arm}_{seed}.json") for seed in SEEDS]
        return {
            "solutions": len(chosen[arm]),
            "correct": sum(row["full_pass"] for row in chosen[arm]),
            **{key: runs[0][key] for key in ("prompt_tokens", "target_tokens")},
            "seconds": [round(run["seconds"]) for run in runs],
        }

    return {
        "arms": {arm: training(arm) for arm in ARMS},
        "measures": {name: estimates(folder, measure) for name, measure in MEASURES.items()},
    }


def lines(results: Results) -> Iterator[str]:
    for measure, own in results["measures"].items():
        yield from ("", f"{measure}: the mean [95% interval], and each seed's own")
        for name, found in own.items():
            seeds = " ".join(f"{value:+.3f}" for value in found["seeds"])
            yield f"{name:<26}{sections.interval(found['mean'], found['ci'])}  {seeds}"


def against_random(axes: Axes, found: Estimates) -> None:
    for row, model in enumerate(ROWS):
        own = found[f"{model}_vs_rand"]
        axes.plot(own["ci"], [row, row], "-", color=style.BLUE, label="95% interval over tasks")
        axes.plot(own["mean"], row, "o", color=style.BLUE, label="mean")
        below = [row + 0.2] * len(own["seeds"])
        axes.plot(own["seeds"], below, "^", color=style.ORANGE, markersize=4, label="one seed")
    axes.axvline(0, **style.GUIDE, label="trained on a random pick (rand)")
    axes.locator_params(axis="x", nbins=3)


def draw(results: Results, model: str) -> bytes:
    def label(name: str) -> str:
        if not (arm := results["arms"].get(name)):
            return "not trained"
        return f"{PICKED_BY[name]}\n{name}: {arm['correct']} of {arm['solutions']} correct"

    with style.context():
        figure, panels = style.panels(1, len(PANELS), 4, sharey=True)
        for axes, (name, (title, unit)) in zip(panels, PANELS.items(), strict=True):
            against_random(axes, results["measures"][name])
            axes.set_title(title)
            axes.set_xlabel(unit)
        panels[0].set_yticks(range(len(ROWS)), list(map(label, ROWS)))
        panels[0].set_ylim(len(ROWS) - 0.5, -0.5)
        figure.suptitle(
            f"{model.rpartition('/')[2]} on unseen tasks: the difference from the random arm"
        )
        style.legend(figure)
        return style.png(figure)
