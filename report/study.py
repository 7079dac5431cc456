"""One run's report: the first screen, and then each section folded away with its plots."""

from collections.abc import Iterable, Mapping

from qwen_lesion.report import Json
from qwen_lesion.report import document as doc
from qwen_lesion.report.result import Result
from qwen_lesion.report.sections import (
    checks,
    gates,
    hypotheses,
    ladder,
    lesions,
    opening,
    record,
    tables,
)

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
    unused = dict(plots or {})

    def plot(*names: str) -> list[doc.Block]:
        """Those that exist, and each only once."""
        return [unused.pop(name) for name in names if name in unused]

    if not result.stopped_at:
        first = "drops"
    else:
        first = "sizes" if result.stopped_at == "L1" and result.lesions else "gates"
    screen = list(opening.screen(result, [NO_PLOTS] if plots is None else plot(first)))
    folds: dict[str, Iterable[doc.Block]] = {
        "The figures behind the ladder": ladder.section(result, coverage),
        "Gates": [*gates.section(result), *plot("gates")],
        "Registered hypotheses, H1–H5": [
            *hypotheses.section(result),
            *plot("forest"),
            *hypotheses.figures(result, coverage),
            *plot("probe"),
            *hypotheses.second_family(result),
        ],
        "Lesions": [*lesions.section(result), *plot("attribution", "sizes")],
        "Random controls": [*lesions.controls(result), *plot("random")],
        "Results": [*tables.section(result), *plot("reliability")],
        "Examples": tables.examples(result),
        "Exploratory checks": [*checks.section(result), *plot("predictions")],
        "Limitations": record.limitations(result),
        "Deviations and corrections": record.deviations(result),
        "Ledger": record.spend(ledger),
        "Provenance": record.provenance(result),
    }
    sections = [doc.Details(title, list(blocks)) for title, blocks in folds.items()]
    return doc.Document(
        f"{result.model}: does its confidence track a lost skill?",
        [*screen, *(section for section in sections if section.blocks)],
    )
