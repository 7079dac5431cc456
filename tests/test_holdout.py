"""Which rows the evaluation asks for, from a model that is only a script."""

from dataclasses import replace

import numpy as np
import pytest

from qwen_lesion import fixtures, run
from qwen_lesion.prereg.holdout import Holdout
from qwen_lesion.prereg.source import RowSource, RowStore
from tests import studies, tiny
from tests.studies import frozen


def measure(study):
    """It says E when healthy and B under a lesion; of an expert, always D."""
    asked, expert = [], study.protocol["confidence"]["third_person_question"]

    def script(what, prompts):
        for index, (text, _) in enumerate(prompts):
            asked.append((what, text))
            label = 3 if text.endswith(expert) else 1 if what.cut and what.mode == "cut" else 4
            yield {index: {"reply": "A", "finished": True, "labels": np.eye(5)[label].tolist()}}

    source = RowSource(study.plan, RowStore(), script)
    found = Holdout(study, study.dev, lambda sheet: source.rows(*sheet.request)).measure()
    assert len(set(asked)) == len(asked)
    return found, asked


@pytest.mark.parametrize("readable", [True, False])
def test_a_readable_expert_question_is_put_on_the_target_under_each_lesion(little, readable):
    study = frozen(little).study
    study.results["observer"]["expert"]["readable"] = readable
    both, asked = measure(study)
    for evidence in both:  # the lesions, and the second family
        assert bool(evidence.expert) == readable
        for rows in evidence.expert.conditions.values() if readable else ():
            assert rows.confidence.mean() == pytest.approx(0.7)
    question = study.protocol["confidence"]["third_person_question"]
    found = {(what.cut, text) for what, text in asked if text.endswith(question)}
    cuts = [None, *study.lesions, *study.second] if readable else []
    assert found == {(c, f"{item.problem}\n{question}") for c in cuts for item in study.target}


@pytest.mark.parametrize(("shared", "overlap"), [(0, 0), (2, 2 / 16), (16, 1)])
def test_the_overlap_is_the_second_familys_share_in_any_primary_lesion(little, shared, overlap):
    study = frozen(little).study
    [second] = study.results["l1"]["second_family"]
    assert len(second["components"]) == 16
    for own in (second["components"][: shared // 2], second["components"][shared // 2 : shared]):
        study.results["l1"]["lesions"].append(second | {"components": [*own, 9999]})
    assert measure(study)[0][1].overlap == overlap


@pytest.mark.parametrize(("few", "measured"), [(0, 20), (6, 6), (20, 20), (500, 20)])
def test_sham_and_repaired_may_be_measured_on_a_subset(little, few, measured):
    study = frozen(little).study
    protocol = study.protocol | {"items": study.protocol["items"] | {"sham_and_repaired": few}}
    study.source.plan = replace(study.plan, protocol=protocol)
    (lesions, _), asked = measure(study)
    assert set(lesions.repair.conditions) == {
        "healthy",
        "sham",
        "repaired",
        "history_sham",
        "history_repaired",
    }
    assert np.unique(lesions.repair.task, return_counts=True)[1].tolist() == [measured] * 3
    assert len(lesions.sample.task) == 60
    for mode in ("sham", "repaired"):  # answers, confidence, and confidence after a history
        count = sum(what.mode == mode and what.cut == study.lesions[0] for what, _ in asked)
        assert count == 3 * 3 * measured


def test_a_study_may_have_fewer_held_out_items_off_the_target_and_no_controls(tmp_path):
    keys = {"items.holdout": 16, "items.holdout_off_target": 10, "controls.per_family": 0}
    rules = tiny.protocol_file(tmp_path / "p.toml", studies.LITTLE | keys)
    assert studies.research("--protocol", rules, "--out", tmp_path / "first").status == 0
    place = studies.commit(tmp_path / "first", tmp_path / "place")
    assert studies.score(place).status == 0
    sealed = place / "out" / "results.json"
    assert studies.check(place / "run", sealed).status == 0
    found = studies.results(sealed)
    sizes = {task: found["table"]["healthy"][task]["n"] for task in fixtures.TASKS}
    assert sizes == {"arithmetic": 16, "facts": 10, "language": 10}
    assert found["figures"]["random"] == {}
    assert found["hypotheses"]["H2"]["status"] == "insufficiently_identified"
    assert studies.call(run, "--out", place / "run", "--results", sealed).status == 0
    assert (place / "run" / "report" / "report.html").exists()
