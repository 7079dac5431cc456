"""The report's plots. Importing this package needs matplotlib."""

from qwen_lesion.report import document as doc
from qwen_lesion.report import style
from qwen_lesion.report.comparison import Runs
from qwen_lesion.report.plots import development, effects, runs
from qwen_lesion.report.result import Result


def of_study(result: Result) -> dict[str, doc.Figure]:
    """Every plot for which the study got far enough, by name."""
    wanted = [development.gates]
    if result.shown.checks:
        wanted += [effects.reliability]
    if result.status("L1") != "not_run":
        wanted += [development.attribution]
    if result.lesions:
        wanted += [development.sizes, development.predictions]
    if not result.stopped_at:
        wanted += [effects.drops, effects.probe, effects.random, effects.forest]
    with style.context():
        return {figure.name: figure for figure in (draw(result) for draw in wanted)}


def of_runs(results: Runs) -> list[doc.Figure]:
    with style.context():
        return [runs.overview(results), runs.strata(results)]
