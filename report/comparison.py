"""Several runs side by side, such as the sizes of one model family."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from qwen_lesion.report import document as doc
from qwen_lesion.report import study, words
from qwen_lesion.report.result import GATES, Result, dig
from qwen_lesion.report.sections import hypotheses
from qwen_lesion.report.words import NOT_EVALUATED, Estimate

PLOTS = ("comparison", "comparison-strata")
Runs = Mapping[str, Result]


def build(runs: Runs, plots: Sequence[doc.Figure] | None) -> doc.Document:
    blocks: list[doc.Block] = [
        doc.Heading("Answers"),
        doc.Bullets(
            [
                (doc.strong(name), f" ({run.standing}). {run.data['headline']}")
                for name, run in runs.items()
            ]
        ),
        *cautions(runs),
        *([study.NO_PLOTS] if plots is None else plots[:1]),
        doc.Heading("Ladder"),
        *ladders(runs),
        doc.Heading("Figures"),
        doc.Paragraph(
            "Accuracy, confidence and AUROC are those of each run's target task. The intervals and "
            "hypotheses are the registered ones, which can differ from the ladder's."
        ),
        *side_by_side(runs, [column(run) for run in runs.values()]),
        doc.Heading("By stratum"),
        doc.Paragraph(
            "The pilot gives each model its own mix of problems, so overall accuracies are not "
            "comparable. A cell is healthy → lesioned accuracy, with the number of items."
        ),
        *side_by_side(runs, [stratum_column(run, runs) for run in runs.values()]),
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
    if len({run.protocol["confidence"]["question"] for run in runs.values()}) > 1:
        yield doc.Notice("These runs ask different confidence questions.")


def ladders(runs: Runs) -> Iterator[doc.Block]:
    answers = {name: answer for name, run in runs.items() if (answer := run.answer)}
    if answers:
        columns = [
            {rung["claim"]: words.status(rung["status"]) for rung in answer["rungs"]}
            for answer in answers.values()
        ]
        yield from side_by_side(answers, columns)
    if older := [name for name in runs if name not in answers]:
        yield doc.Paragraph(f"Results of format 1 have no ladder: {', '.join(older)}.")


def side_by_side(
    runs: Iterable[str], columns: Sequence[Mapping[str, doc.Text]]
) -> Iterator[doc.Block]:
    labels = dict.fromkeys(label for own in columns for label in own)
    rows = [[label, *(own.get(label, NOT_EVALUATED) for own in columns)] for label in labels]
    return words.table(["", *runs], rows)


def column(run: Result) -> dict[str, doc.Text]:
    found = run.shown
    return {
        "Model": run.model,
        "Standing": run.standing,
        "Target": found.target,
        "Other tasks": ", ".join(found.tasks[1:]) or NOT_EVALUATED,
        "Figures from": found.items,
        "Items a task": str(found.table["healthy"][found.target]["n"]) if found.table else "0",
        "Lesions": NOT_EVALUATED if run.stopped_at else str(len(run.lesions)),
        "Deviations": str(len(run.data["deviations"])),
        **{f"Gate {name}": words.status(run.status(name)) for name in GATES},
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
        **{label: run.metric(name) for name, label in words.METRICS.items()},
    }


def strata(run: Result, among: Runs) -> dict[str, tuple[int, float, float | None]]:
    """Items, healthy and lesioned accuracy. A run that stopped early has only its pilot's."""
    found = run.shown
    mixed = len({other.shown.target for other in among.values()}) > 1
    known = found.table or run.answer  # in format 1 the pilot need not be on the target
    task = f"{found.target}: " if mixed and known else ""
    if not found.table:
        n = run.protocol["pilot"]["per_stratum"]
        return {task + name: (n, value, None) for name, value in run.pilot["accuracy"].items()}

    def accuracy(condition: str, stratum: str) -> Any:
        return dig(found.table, [condition, found.target, "by_stratum", stratum, "accuracy"])

    return {
        task + name: (own["n"], accuracy("healthy", name), accuracy("targeted", name))
        for name, own in found.table["healthy"][found.target]["by_stratum"].items()
    }


def stratum_column(run: Result, among: Runs) -> dict[str, str]:
    source = "" if run.shown.table else " in the pilot"
    column = {}
    for name, (n, before, after) in strata(run, among).items():
        lesioned = NOT_EVALUATED if after is None else words.number(after, 2)
        column[name] = f"{before:.2f} → {lesioned} ({n}{source})"
    return column
