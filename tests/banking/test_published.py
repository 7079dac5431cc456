"""B26: the published figures, from the published rows. Skipped without that data."""

import pytest

from qwen_lesion.companions.banking import candidates, sandbox
from qwen_lesion.companions.banking.evidence import Evidence
from qwen_lesion.companions.banking.folder import POOL, TRAIN
from tests.banking.conftest import banking, needs_sandbox
from tests.studies import snapshot


def flatten(tree, path=""):
    if not isinstance(tree, dict):
        return {path: tree}
    return {k: v for key in tree for k, v in flatten(tree[key], f"{path}/{key}").items()}


def test_every_stored_mean_interval_and_verdict_is_recomputed(published):
    stored, found = published.read("runs/verdict.json"), Evidence(published).verdict
    assert list(found["paired"]) == list(stored["paired"])
    found = flatten(found)
    for key, value in flatten(stored).items():
        places = 1 if key.endswith(("uniq", "mean_freq")) else 2 if key.startswith("/recov") else 3
        places += key.endswith("p_one_sided")
        assert found[key] == pytest.approx(value, abs=0.5001 * 10**-places), key


def test_analyze_prints_the_other_figures_and_changes_nothing(published, tmp_path):
    before = snapshot(published.path)
    ended = banking("analyze", published.path, "--no-regrade", "--out", tmp_path)
    printed = " ".join(ended.out.split())
    for figure in (
        "90 of 90 9 / 35 / 35 74 / 79",
        "75 of 75 12 / 23 / 25 57 / 60",
        "565 / 644",
        "Leakage is 0 / 0",
        "2,130 (70) from 3,184 (746) draws; by depth, 122 (43) / 935 (20) / 1,073 (7). 20 tasks",
        "force on 2,119",
        "no-think 0.470527 0.748915 0.476 0.228 think 0.844549 0.960999 0.611 0.081",
        "44.253 / 90.778 / 73.662, and the quotas are 15 / 30 / 25",
        "exec 70 (70) 43 / 20 / 7 31 equal conf_strat 70 (30) 15 / 30 / 25 31 equal",
        "conf_global 70 (43) 36 / 29 / 5 31 equal rand (faulty) 70 (2) 7 / 29 / 34 42 equal",
        "70 (16) rows (correct), and the gate passes",
        "0.189 (s.d. 0.035), so the stratified arm is 2.3×",
        "gained 4 tasks and lost 0 (exact one-sided sign test: p = 0.0625)",
        "25 18 9 19 8 10 the first task of each function 12 8 6 8 5 6",
        "the first task of each function 23 2 6 3 1 3",
        "both dedup operations 10 9 0 7 0",
        "777 (47) candidates (correct), and 17 mixed",
    ):
        assert figure in printed
    assert snapshot(published.path) == before and (tmp_path / "summary.png").exists()


def test_each_published_candidate_is_its_own_extraction(published):
    codes = [row["code"] for row in published.read(POOL)]
    assert [code for code in codes if candidates.extract(code) != code] == []


@needs_sandbox
def test_some_candidates_keep_their_labels(published):
    given, rows = published.read(TRAIN), published.read(POOL)[:60]
    grades = sandbox.grade([(given[row["ti"]], row["code"]) for row in rows], True)
    assert [row | grade for row, grade in zip(rows, grades, strict=True)] == rows
    assert 0 < sum(grade["full_pass"] for grade in grades) < 60


@needs_sandbox
@pytest.mark.slow
def test_all_candidates_keep_their_labels(published):
    printed = banking("analyze", published.path).out
    assert "2,130 of the pool's 2,130" in printed and "777 of the fixed set's 777" in printed
