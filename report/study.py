"""One run's report: its sections and plots, in order."""

from collections.abc import Iterator, Mapping

from qwen_lesion.report import Json
from qwen_lesion.report import document as doc
from qwen_lesion.report.result import Result
from qwen_lesion.report.sections import checks, gates, hypotheses, lesions, opening, record, tables

PLOTS = (
    "drops",
    "gates",
    "forest",
    "probe",
    "attribution",
    "sizes",
    "random",
    "reliability",
    "predictions",
)
NO_PLOTS = doc.Notice(
    (
        "The plots are missing, because matplotlib is not installed. To get them, install the ",
        doc.code("plots"),
        " extra, or run ",
        doc.code("pip install matplotlib"),
        ", and make the report again.",
    )
)


def build(
    result: Result,
    ledger: Json | None,
    coverage: Json | None,
    plots: Mapping[str, doc.Figure] | None,
) -> doc.Document:
    def plot(name: str) -> Iterator[doc.Block]:
        if plots and name in plots:
            yield plots[name]

    stopped = doc.Paragraph(
        "The two registered plots, accuracy drop against confidence drop and probe AUROC against "
        "self-report AUROC, are not evaluated: confidence was never read under a lesion."
    )
    return doc.Document(
        f"{result.model}: does its confidence track a lost skill?",
        [
            *opening.section(result, coverage),
            *([NO_PLOTS] if plots is None else []),
            *plot("drops"),
            *gates.section(result),
            *plot("gates"),
            *hypotheses.section(result),
            *plot("forest"),
            *hypotheses.figures(result, coverage),
            *([stopped] if result["stopped_at"] else plot("probe")),
            *hypotheses.second_family(result),
            *lesions.section(result),
            *plot("attribution"),
            *plot("sizes"),
            *lesions.controls(result),
            *plot("random"),
            *tables.section(result),
            *plot("reliability"),
            *tables.examples(result),
            *checks.section(result),
            *plot("predictions"),
            *record.limitations(result),
            *record.deviations(result),
            *record.spend(ledger),
            *record.provenance(result),
        ],
    )
