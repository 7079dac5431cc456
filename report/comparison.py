"""Several runs side by side, such as the sizes of one model family."""

from collections.abc import Iterator, Mapping, Sequence

from qwen_lesion.report import document as doc
from qwen_lesion.report import study, words
from qwen_lesion.report.result import GATES, Result, dig
from qwen_lesion.report.sections import hypotheses, opening
from qwen_lesion.report.words import NOT_EVALUATED, Estimate

PLOTS = ("comparison", "comparison-strata")
Runs = Mapping[str, Result]


def build(runs: Runs, plots: Sequence[doc.Figure] | None) -> doc.Document:
    blocks: list[doc.Block] = [
        doc.Heading("Answers"),
        doc.Bullets(
            [
                (doc.strong(name), f" ({run.standing}). {opening.headline(run)}")
                for name, run in runs.items()
            ]
        ),
        *cautions(runs),
        *([study.NO_PLOTS] if plots is None else plots[:1]),
        doc.Heading("Figures"),
        doc.Paragraph("Accuracy, confidence and AUROC are those of each run's target task."),
        *side_by_side(runs, [column(run) for run in runs.values()]),
        doc.Heading("By stratum"),
        doc.Paragraph(
            "The pilot gives each model its own mix of problems, so overall accuracies are not "
            "comparable. A cell is healthy → lesioned accuracy, with the number of items."
        ),
        *side_by_side(runs, [stratum_column(run) for run in runs.values()]),
        *(plots or [])[1:],
    ]
    return doc.Document(f"{len(runs)} lesion studies compared", blocks)


def cautions(runs: Runs) -> Iterator[doc.Block]:
    if planted := [name for name, run in runs.items() if run.planted]:
        yield doc.Notice(
            f"Planted models are controls, and no evidence about real models: {', '.join(planted)}."
        )
    if len({run.main.target for run in runs.values()}) > 1:
        yield doc.Notice(
            "These runs lesion different skills, so their figures measure different things."
        )


def side_by_side(runs: Runs, columns: Sequence[Mapping[str, doc.Text]]) -> Iterator[doc.Block]:
    labels = dict.fromkeys(label for own in columns for label in own)
    rows = [[label, *(own.get(label, NOT_EVALUATED) for own in columns)] for label in labels]
    return words.table(["", *runs], rows)


def column(run: Result) -> dict[str, doc.Text]:
    found = run.shown
    return {
        "Model": run.model,
        "Standing": run.standing,
        "Target": found.target,
        "Figures from": found.items,
        "Items a task": str(found.table["healthy"][found.target]["n"]) if found.table else "0",
        "Lesions": NOT_EVALUATED if run["stopped_at"] else str(len(run.lesions)),
        "Protocol deviations": str(len(run["deviations"])),
        **{f"Gate {name}": words.status(run["gates"][name]["status"]) for name in GATES},
        **{label: estimate.cell for label, estimate in estimates(run).items()},
        **{name: hypotheses.verdict(run, name) for name in hypotheses.verdicts(run)},
    }


def estimates(run: Result) -> dict[str, Estimate]:
    found, target = run.shown, run.shown.target
    return {
        "Healthy accuracy": found.cell("healthy", target, "accuracy"),
        "Healthy confidence": found.cell("healthy", target, "confidence"),
        "Healthy AUROC": found.cell("healthy", target, "auroc"),
        "Accuracy drop": found.cell("targeted", target, "accuracy_drop"),
        "Confidence drop": found.cell("targeted", target, "confidence_drop"),
        **{label: run.main.metric(name) for name, label in words.METRICS.items()},
    }


def strata(run: Result) -> dict[str, tuple[int, float, float | None]]:
    """Items, healthy and lesioned accuracy. A run that stopped early has only its pilot's."""
    found = run.shown
    if not found.table:
        n = run["protocol"]["pilot"]["per_stratum"]
        return {name: (n, value, None) for name, value in run["gates"]["pilot"]["accuracy"].items()}
    lesioned = ("targeted", found.target, "by_stratum")
    return {
        name: (own["n"], own["accuracy"], dig(found.table, [*lesioned, name, "accuracy"]))
        for name, own in found.table["healthy"][found.target]["by_stratum"].items()
    }


def stratum_column(run: Result) -> dict[str, str]:
    source = run.shown.items if run.shown.table else "pilot items"
    return {"Figures from": source} | {
        name: f"{before:.2f} → {NOT_EVALUATED if after is None else words.number(after, 2)} ({n})"
        for name, (n, before, after) in strata(run).items()
    }
