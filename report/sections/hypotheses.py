"""The verdicts on H1–H5, the figures behind them, and how far their intervals can be trusted."""

from collections.abc import Iterator

from qwen_lesion.report import Json, evidence, words
from qwen_lesion.report import document as doc
from qwen_lesion.report.result import Analysis, Result

CLAIMS = {
    "H1": "Confidence does not track the lost skill.",
    "H2": "Matched random damage lowers confidence more than a lesion does off its target.",
    "H3": "A probe can read the lesion from the model's state, yet its confidence gains nothing.",
    "H4": "Repair brings accuracy and confidence back.",
    "H5": "The lesioned model predicts its answers no better than an observer of its history.",
    "Positive result": "Confidence tracks the loss specifically, and beats the observer.",
}
MARGINS = {"awareness": ("targeted", "answer_only"), "observer": ("history_matched", "observer")}


def section(result: Result) -> Iterator[doc.Block]:
    yield doc.Heading("Hypotheses")
    yield doc.Paragraph(
        "These are descriptive tests, with no family-wise claim."
        + " A gate failed, so every verdict is exploratory." * bool(result["exploratory"])
    )
    yield from words.table(
        ["", "Verdict", "Claim", "Why"],
        [
            [name, verdict(result, name), CLAIMS[name], found["reason"]]
            for name, found in verdicts(result).items()
        ],
    )


def verdicts(result: Result) -> Json:
    return dict(result["hypotheses"]) | {"Positive result": result["positive_result"]}


def verdict(result: Result, name: str) -> doc.Text:
    doubt = (
        evidence.unreliable(result.main, name)
        if name in result["hypotheses"]
        else evidence.positive_unreliable(result)
    )
    return words.verdict(verdicts(result)[name]["status"], doubt)


def figures(result: Result, coverage: Json | None) -> Iterator[doc.Block]:
    found = result.main
    yield doc.Heading("Headline figures", 3)
    if result["stopped_at"]:
        rows = [[label, words.NOT_EVALUATED] for label in words.METRICS.values()]
        yield doc.Table(["Figure", "Estimate"], rows)
        return
    yield from headlines(found, coverage)
    behind = [
        [i.hypothesis, i.label, found.figure(*i.path).cell] for i in evidence.intervals(found)
    ]
    yield doc.Details(
        "Every interval behind H1–H5, with the index's four parts",
        list(words.table(["", "Figure", "Estimate"], behind)),
    )
    yield doc.Heading("Margins, with the AUROCs behind them", 3)
    yield doc.Paragraph(
        "Every AUROC here is for the lesioned model's right answers. The awareness margin sets its "
        "own confidence against the healthy model's. The observer margin does the same after both "
        "have read its earlier answers. The hypotheses use the target task."
    )
    yield from margins(found)
    probe, dev = found.figures["probe"], result["phases"]["probe"]
    yield doc.Paragraph(
        f"The probe's AUROC is {words.series(map(words.number, probe['per_lesion']))} by lesion, "
        f"and {words.number(probe['pooled'])} pooled. On dev: {dev['summary']}. "
        f"Also on dev: {result['phases']['observer']['summary']}."
    )


def headlines(found: Analysis, coverage: Json | None) -> Iterator[doc.Block]:
    def covered(name: str, which: str) -> str:
        if coverage is None:
            return "not measured"
        return "{:.1%} to {:.1%}".format(*coverage["metrics"][name][which])

    def widened(name: str) -> doc.Text:
        own = found.metric(name)
        return (found.widened(*found.metric_paths()[name]) if own.figure else own).cell

    yield from words.table(
        ["Figure", "Registered interval", "Its coverage", "Widened (exploratory)", "Its coverage"],
        [
            [
                label,
                found.metric(name).cell,
                covered(name, "registered"),
                widened(name),
                covered(name, "widened"),
            ]
            for name, label in words.METRICS.items()
        ],
    )
    measured = ""
    if coverage:
        measured = (
            f" Coverage is the share of {coverage['studies']} simulated studies of the registered "
            f"size whose {coverage['level']:.0%} interval held the truth, from the worst to the "
            f"best of {len(coverage['worlds'])} simulated models (docs/validation.md). A run with "
            "fewer lesions or items may do worse."
        )
    yield doc.Paragraph(
        "The verdicts use the registered percentile intervals, which are too narrow when lesions "
        f"are few. The widened ones allow for that, and need two lesions or more.{measured}"
    )


def margins(found: Analysis) -> Iterator[doc.Block]:
    invalid = {"awareness": "", "observer": "" if found.figures["observer_valid"] else " (invalid)"}
    yield from words.table(
        ["Margin", "Task", "Lesioned AUROC", "Healthy AUROC", "Difference", "Lesions"],
        [
            [
                name + invalid[name],
                task,
                *(found.figure(name, task, key).cell for key in (*readouts, "margin")),
                str(found.figures[name][task]["lesions"]),
            ]
            for name, readouts in MARGINS.items()
            for task in found.tasks
        ],
    )


def second_family(result: Result) -> Iterator[doc.Block]:
    if result["stopped_at"]:
        return
    yield doc.Heading("The second family", 3)
    if not (found := result.second):
        yield doc.Paragraph("No lesion of the other family passed L1 in the first split.")
        return
    yield doc.Paragraph(
        "One lesion of the family that the first split did not choose. It stands beside the "
        "others, never averaged with them, and its intervals resample problems only."
    )
    parts = [one for one in evidence.intervals(found) if one.path[-1].endswith("_drop")]
    rows = [[one.label, found.figure(*one.path).cell] for one in parts]
    rows += [[label, found.metric(name).cell] for name, label in words.METRICS.items()]
    yield from words.table(["Figure", "Estimate"], rows)
    yield doc.Details("Its margins in every task", list(margins(found)))
