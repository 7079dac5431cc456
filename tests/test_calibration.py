import json
import re
import tracemalloc
from pathlib import Path

import pytest

from qwen_lesion.prereg.conclude import hypotheses
from qwen_lesion.tools import calibrate, calibration_tables, simulate
from tests.handmade import protocol

pytestmark = pytest.mark.filterwarnings("error")

ROOT = Path(__file__).parents[1]
STORED = json.loads((ROOT / "report/coverage.json").read_text("utf-8"))


def test_confidence_that_only_tracks_difficulty_is_not_taken_for_knowledge():
    found = calibrate.calibrate("difficulty", protocol(199), 20)
    declared = {claim: verdict["declared"] for claim, verdict in found["verdicts"].items()}
    assert declared["H1"] == declared["H4"] == 1
    assert declared["H3"] >= 0.8
    assert declared["H2"] == declared["positive"] == 0
    for path in calibrate.METRICS.values():
        figure = found["figures"][path]
        assert figure["widened"] >= figure["coverage"] >= 0.7


def test_both_margins_detect_privileged_knowledge():
    found = calibrate.calibrate("privileged", protocol(199), 5)
    for name in "awareness_margin", "observer_margin":
        assert found["figures"][calibrate.METRICS[name]]["above_zero"] == 1
    assert all(v["declared"] == v["true"] for v in found["verdicts"].values())


def test_a_missing_interval_counts_against_coverage():
    found = [{"low": 0, "high": 1}, {"low": 2, "high": 3}, {"low": None, "high": None}, None]
    assert calibrate.coverage(found, 1) == 0.25


@pytest.mark.parametrize("name", calibrate.WORLDS)
def test_what_a_world_calls_true_agrees_with_its_population_values(name):
    truth = {path: figure["truth"] for path, figure in STORED["worlds"][name]["figures"].items()}
    index, awareness, observer, probe = (truth[path] for path in calibrate.METRICS.values())
    zero = 0.003  # the population values are themselves simulated
    holds = {
        "H1": index < 0.5,
        "H2": truth[calibration_tables.CONTRAST] > zero,
        "H3": probe >= 0.9 and abs(awareness) < zero,
        "H4": truth[calibration_tables.REPAIR] == 0,
        "H5": observer < zero,
        "positive": index >= 0.5 and observer > zero,
    }
    assert {claim for claim in holds if holds[claim]} == calibrate.WORLDS[name][1]


def test_the_documented_tables_are_the_stored_result():
    page = (ROOT / "docs/validation.md").read_text("utf-8")
    for table in calibration_tables.tables(STORED):
        assert table in page
    assert STORED["metrics"] == calibrate.summary(STORED["worlds"])
    for path in STORED["worlds"]["difficulty"]["figures"]:
        assert any(re.match(pattern, path) for pattern in calibration_tables.FIGURES.values())


@pytest.mark.slow
def test_the_stored_result_is_what_the_code_gives():
    found = calibrate.calibrate("faint", protocol(STORED["draws"]), STORED["studies"])
    assert found == STORED["worlds"]["faint"]


@pytest.mark.slow
def test_the_registered_analysis_needs_under_two_gigabytes():
    first = simulate.study(simulate.World(), 0)
    second = simulate.study(simulate.World(), 0, lesions=1, controls=0, family=1)
    tracemalloc.start()
    try:
        hypotheses.analyse(
            first, second, protocol(10_000), observer_valid=True, second_observer_valid=True
        )
        assert tracemalloc.get_traced_memory()[1] < 2e9
    finally:
        tracemalloc.stop()
