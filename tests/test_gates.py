from collections import Counter
from dataclasses import asdict

import pytest
from sklearn.metrics import roc_auc_score

from qwen_lesion import qwen3, readout
from qwen_lesion.prereg import Refusal
from qwen_lesion.prereg.decide import gates, phases
from qwen_lesion.prereg.decide.study import Study
from qwen_lesion.prereg.design import items, prompts, protocol
from qwen_lesion.prereg.measure import source as measure
from qwen_lesion.prereg.measure.engine import Engine
from qwen_lesion.prereg.measure.source import LesionSpec, RowSource
from qwen_lesion.runner.journal import RowStore
from tests import scripted, tiny

CUT = LesionSpec("heads", (1, 14), 0)


def piloted(counts):
    """With `counts[stratum]` of its ten pilot items right, and none elsewhere."""
    drawn = items.pilot(protocol.registered())
    right = [
        [i for i in drawn if i.stratum == stratum][:count] for stratum, count in counts.items()
    ]
    return gates.pilot(scripted.study(lambda ask, item: any(item in own for own in right)))


def test_the_pilots_band_is_closed_and_its_remainder_goes_in_sorted_order():
    counts = {"subtraction-2": 6, "multiplication-4": 9, "addition-4": 7, "addition-3": 8}
    found = piloted(counts | {"addition-2": 10, "subtraction-3": 5})
    assert (found["status"], found["qualifying"]) == ("passed", sorted(counts))
    assert list(found["allocation"].values()) == [10, 138, 138, 10, 10, 137, 137, 10, 10]


def test_the_pilot_fails_when_no_stratum_qualifies():
    found = piloted({"addition-2": 10, "addition-3": 5})
    assert (found["status"], found["qualifying"]) == ("failed", [])
    assert found["allocation"]["addition-2"] == 520  # the nearest, for --keep-going


def number(ask):
    return 3 if ask.frame.examples else 2 if ask.frame.system else 1


def test_r1_takes_the_first_format_that_passes_both_sizes():
    def labels(ask, item):
        if number(ask) == 1:
            return [0.79 if item.task == "facts" else 0.99, 0, 0, 0, 0]
        return [0.9 if number(ask) == 3 or item in subset else 0.5, 0, 0, 0, 0]

    study = scripted.study(lambda ask, item: False, labels)
    subset = set(study.subset.items)
    found = gates.r1(study)
    tried = [(a["format"], a["items"], a["passed"]) for a in found["attempts"]]
    assert tried == [(1, 90, False), (2, 90, True), (2, 600, False), (3, 90, True), (3, 600, True)]
    assert (found["status"], found["chosen"]) == ("passed", 3)
    assert found["attempts"][2]["mass"]["facts"]["share_under"] == 510 / 600


def test_r1_needs_the_language_answers_mass_too():
    assert gates.r1(scripted.study(a_or_b=0.81))["chosen"] == 1
    assert gates.r1(scripted.study(a_or_b=0.79))["status"] == "failed"


@pytest.mark.parametrize(("sure", "status"), [(60, "passed"), (59, "failed")])
def test_r2_meets_its_threshold_exactly(sure, status):
    """Half are right. `sure` of those stand out and all others tie: AUROC = ½ + sure / 600."""
    study = scripted.study(
        lambda ask, item: study.place[item] < 300,
        lambda ask, item: [0, 0, 0, 0, 1] if study.place[item] < sure else [0, 0, 1, 0, 0],
    )
    found = gates.r2(study)
    expected = roc_auc_score([i < 300 for i in range(600)], [i < sure for i in range(600)])
    assert found["tasks"]["arithmetic"]["auroc"]["estimate"] == pytest.approx(expected)
    assert (found["status"], found["tasks"]["pool"]["right"]) == (status, 900)


def test_r2_never_reverses_a_score_and_fails_with_one_class():
    study = scripted.study(
        lambda ask, item: study.place[item] < 300,
        lambda ask, item: [1, 0, 0, 0, 0] if study.place[item] < 300 else [0, 0, 0, 0, 1],
    )
    assert gates.r2(study)["summary"].startswith("arithmetic AUROC 0.000")
    assert gates.r2(study)["status"] == "failed"
    one_class = gates.r2(scripted.study())
    assert (one_class["status"], one_class["tasks"]["arithmetic"]["auroc"]) == ("failed", None)


@pytest.fixture
def real(reader):
    """A study on the tiny random model, as far as L1."""
    rules = protocol.resolve(tiny.SMALL | {"answer.system": "Be brief."})
    engine = Engine(rules, reader, means=3 * reader.model.norm.new_ones(1, 3, 176).cpu())
    results = {
        "register": {"model": {"fingerprint": reader.model.fingerprint()}},
        "pilot": {"allocation": items.allocation(rules, ["addition-2"])},
        "l1": {"lesions": [asdict(CUT)], "second_family": []},
    }
    return Study(RowSource(rules, RowStore(), engine.measure), results)


def test_l2_passes_when_repair_is_real(real):
    found = gates.l2(real)
    assert (found["status"], found["parameters_unchanged"]) == ("passed", True)
    assert real.lab.answers(real.target, CUT) != real.lab.answers(real.target)


def test_l2_fails_when_a_lesioned_prefix_cache_leaks(real, reader, monkeypatch):
    forward, leaked = reader.model.forward, []

    def leaky(spans, cache, edits, **options):
        if spans[0].start == 0:  # the prefix
            leaked.append(edits)
            edits = edits or leaked[max(len(leaked) - 2, 0)]
        return forward(spans, cache, edits, **options)

    monkeypatch.setattr(reader.model, "forward", leaky)
    found = gates.l2(real)
    assert (found["status"], found["lesions"][0]["repaired_changed"]) == ("failed", 12)


def test_l2_fails_when_a_sham_changes_a_bit(real, monkeypatch):
    site = qwen3.Step.site
    monkeypatch.setattr(
        qwen3.Step,
        "site",
        lambda step, x, *at: site(step, x, *at) * (1 + 1e-6 * (at in step.edits)),
    )
    found = gates.l2(real)
    assert (found["status"], found["lesions"][0]["sham_changed"]) == ("failed", 12)


def test_l2_fails_when_a_parameter_has_changed(real, reader):
    reader.model.embed_tokens[299, 0] += 1
    assert (gates.l2(real)["status"], gates.l2(real)["parameters_unchanged"]) == ("failed", False)


def lesioned(**script):
    study = scripted.study(**script)
    study.results["l1"] = {"lesions": [asdict(CUT)], "second_family": []}
    return study


def test_a_history_holds_the_lesions_own_answers_to_ten_interleaved_items():
    study = lesioned(right=lambda ask, item: not (ask.cut and item.task == "arithmetic"))
    shown = prompts.history_items(study.protocol, study.dev.support)
    assert "".join(item.task[0] for item in shown) == "aflaflafla"
    assert not items.hashes(shown) & items.hashes(study.dev.items)
    text = study.lab.after_history(study.dev.support, CUT, 2).preamble
    assert (text.count("no idea (wrong)"), text.count("(right)")) == (4, 6)
    assert all(item.problem in text for item in shown) and "your earlier answers" in text
    assert not any(word in text.lower() for word in ("lesion", "head", "neuron", "arithmetic"))


@pytest.mark.parametrize("who", [None, CUT])
def test_observer_inference_is_invalid_if_one_readers_mass_is_low_in_one_task(who):
    def labels(ask, item):
        low = ask.cut == who and item.task == "facts" and ask.frame.preamble
        return [0.79 if low else 0.9, 0, 0, 0, 0]

    assert phases.observer(lesioned())["valid"]
    assert not phases.observer(lesioned(labels=labels))["valid"]


def test_the_branches_share_nothing_but_the_problem():
    study = scripted.study()
    study.lab.both(study.dev.items, study.frame)
    (answer, questions), (_, ratings) = study.calls
    assert answer.frame == readout.Frame()
    question = study.protocol["confidence"]["question"]
    for item, asked, rated in zip(study.dev.items, questions, ratings, strict=True):
        assert asked.startswith(f"{item.problem}\nReply with only") and "likely" not in asked
        assert rated == f"{item.problem}\n{question}"


def test_a_row_is_measured_once_and_never_made_up():
    study = scripted.study()
    for part in (study.target[:10], study.target[:30], study.target[:30]):
        study.lab.answers(part, CUT)
    study.lab.answers(study.target[:30], CUT, "sham")
    assert [len(texts) for _, texts in study.calls] == [10, 20, 30]
    with pytest.raises(Refusal, match="lacks 1 rows"):
        RowSource(study.protocol, study.lab.store).answers(study.target[:31], CUT)


def test_a_reply_that_never_stopped_is_wrong():
    [item, *_] = scripted.study().target
    rows = [{"reply": item.accepted[0], "finished": finished} for finished in (True, False)]
    assert [measure.correct(item, row) for row in rows] == [True, False]


def test_all_sets_are_disjoint_and_have_the_frozen_allocation():
    rules = protocol.load("smollm2-1.7b")
    frozen = items.allocation(rules, ["subtraction-2"])  # the smallest stratum
    public = items.public(rules, frozen)
    held = items.draw(rules, frozen, "holdout", 600, "a secret", public.hashes)
    sets = [items.pilot(rules)]
    sets += [
        half for part in (public.dev, public.rehearsal, held) for half in (part.support, part.items)
    ]
    assert list(map(len, sets)) == [90, 30, 1800, 30, 90, 30, 1800]
    every = [item for own in sets for item in own]
    assert len(items.hashes(every) - items.shown(rules)) == len({i.id for i in every}) == len(every)
    assert public.hashes == items.hashes(every[:-1830]) | items.shown(rules)
    for part in (public.dev, held):
        assert Counter(item.stratum for item in part.of("arithmetic")) == frozen
        assert sum(item.accepted == ("A",) for item in part.of("language")) == 300
