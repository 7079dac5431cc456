import json
import shutil

import pytest
import torch

from qwen_lesion import lesion, qwen3, run
from qwen_lesion.prereg.decide import selection
from qwen_lesion.prereg.design import protocol
from qwen_lesion.prereg.measure import ranking
from qwen_lesion.prereg.measure.source import Measurement
from qwen_lesion.prereg.seal import bundle
from qwen_lesion.runner import journal, machine
from qwen_lesion.runner.folder import PHASES, RunFolder
from tests import studies, tiny
from tests.studies import copy_of, outcome, refused, research, results, snapshot, verifier


def events(folder, name):
    return [e for e in journal.lines(folder / "events.jsonl") if e["event"] == name]


def test_a_finished_run_has_the_fixed_files_and_keys(finished):
    assert list(run.STEPS) == list(PHASES)
    assert {p.name for p in finished.iterdir()} == {
        *PHASES,
        "state.json",
        "events.jsonl",
        "bundle.tar",
    }
    found = results(finished)
    assert (found["format"], found["kind"], found["exploratory"]) == (1, "rehearsal", False)
    assert {gate["status"] for gate in found["gates"].values()} == {"passed"}
    assert list(found["hypotheses"]) == ["H1", "H2", "H3", "H4", "H5"]
    assert found["metrics"]["probe_auroc"].keys() >= {"estimate", "low", "high"}
    ids = [example["id"] for example in found["examples"]]
    assert len(ids) == 8 and ids == sorted(ids)


def test_the_record_comes_before_any_row(planted_protocol, tmp_path):
    options = ("--out", tmp_path, "--phase", "register", "--container", "sha256:abc")
    assert research("--protocol", planted_protocol, *options).status == 0
    record = journal.load(tmp_path / "register" / "result.json")
    assert not list(tmp_path.rglob("rows.jsonl"))
    assert record["protocol_sha256"] == protocol.digest(protocol.load(str(planted_protocol)))
    assert record["code"] == bundle.hashes(bundle.audited())
    assert record["model"]["files"].keys() >= {"model.safetensors", "config.json", "tokenizer.json"}
    assert (record["packages"]["torch"], record["container"]) == (torch.__version__, "sha256:abc")


def test_phase_by_phase_at_other_batch_sizes_equals_one_run(finished, planted_protocol, tmp_path):
    assert research("--protocol", planted_protocol, "--out", tmp_path, "--phase", "r1").status == 0
    before = snapshot(tmp_path)
    lines = research("--out", tmp_path, "--status").out.splitlines()
    assert [line.split()[1] for line in lines[1:5]] == ["done:", "passed:", "passed:", "not"]
    assert snapshot(tmp_path) == before
    for phase, size in (("rank", 7), ("l2", 16), ("report", 64)):
        ended = research("--out", tmp_path, "--phase", phase, "--batch-size", size)
        assert ended.status == 0
    assert "verify.py --init" in ended.out.splitlines()[-1]
    assert outcome(tmp_path) == outcome(finished)
    assert [event["phase"] for event in events(tmp_path, "started")] == list(PHASES)


def test_a_failed_gate_stops_the_study_with_a_report_and_a_bundle(stopped):
    found = results(stopped)
    assert (found["kind"], found["stopped_at"], found["exploratory"]) == (
        "development",
        "pilot",
        False,
    )
    assert {found["gates"][gate]["status"] for gate in ("R1", "R2", "L1", "L2")} == {"not_run"}
    assert {h["status"] for h in found["hypotheses"].values()} == {"untested"}
    assert set(found["metrics"].values()) == {None}
    assert (
        verifier(
            stopped / "bundle.tar", "--check", "--results", stopped / "report/results.json"
        ).status
        == 0
    )
    assert refused(verifier(stopped / "bundle.tar", "--rehearse"), "never scored")


@pytest.mark.parametrize(
    ("gate", "change"),
    [
        ("R1", {"r1.min_mass": 1.0}),
        ("R2", {"items.max_new_tokens": 1, "pilot.min_accuracy": 0.0}),  # every answer is wrong
        ("L1", {"l1.min_target_drop": 1.0}),
    ],
)
def test_each_gate_can_stop_the_study(tmp_path, gate, change):
    keys = studies.PLANTED | change | {"grid.heads": [1], "grid.neurons": [16]}
    ended = research("--protocol", tiny.protocol_file(tmp_path / "p.toml", keys), "--out", tmp_path)
    assert ended.status == 3 and f"{gate:<9} failed: " in ended.out
    found = results(tmp_path)
    assert (found["stopped_at"], len(found["development"]["examples"])) == (gate, 8)
    assert not (tmp_path / "l2").exists() and not (tmp_path / "freeze" / "rehearsal.jsonl").exists()


def test_keep_going_is_exploratory_and_can_only_be_rehearsed(
    stopped, model_folder, tmp_path, monkeypatch
):
    folder, home = copy_of(stopped, tmp_path), tmp_path / "home"
    commitment = verifier("--init", "--home", home).out.strip()
    assert research("--out", folder, "--keep-going", "--commitment", commitment).status == 0
    assert (results(folder)["kind"], results(folder)["exploratory"]) == ("rehearsal", True)
    assert str(model_folder.parent).encode() not in (folder / "bundle.tar").read_bytes()
    options = (folder / "bundle.tar", "--home", home, "--out", tmp_path / "out")
    assert refused(verifier(*options, "--rehearse"), "--model")
    assert verifier(*options, "--rehearse", "--model", model_folder).status == 0
    assert results(tmp_path / "out" / "results.json") == results(folder)
    monkeypatch.setattr("qwen_lesion.prereg.seal.shot.require_protected_code", lambda home: None)
    assert refused(verifier(*options, "--model", model_folder), "a gate failed")


def test_the_whole_study_runs_with_the_real_qwen3_tokenizer(tmp_path, device):
    """The registered prompts, chat format and dtype, through every phase and the real report."""
    folder = tiny.qwen3_tokenizer(tiny.checkpoint(tmp_path / "model", vocab_size=151936))
    rules = tiny.protocol_file(tmp_path / "p.toml", tiny.SMALL | {"grid.heads": [1]})
    options = ("--model", folder, "--out", tmp_path / "run", "--keep-going", "--device", device)
    ended = studies.call(
        run, "--protocol", rules, "--dtype", machine.best_dtype(torch.device(device)), *options
    )
    assert ended.status == 0, ended
    found = results(tmp_path / "run")
    assert (found["protocol"]["model"]["chat"], found["gates"]["L2"]["status"]) == (
        "qwen3",
        "passed",
    )
    assert "H5" in (tmp_path / "run" / "report" / "report.md").read_text("utf-8")


def test_another_target_runs_the_same_study(tmp_path):
    keys = studies.PLANTED | {"target": "facts", "grid.heads": [4], "grid.neurons": [64]}
    rules = tiny.protocol_file(tmp_path / "p.toml", keys)
    assert research("--protocol", rules, "--out", tmp_path, "--keep-going").status == 0
    found = results(tmp_path)
    assert found["gates"]["R2"]["summary"].startswith("facts AUROC")
    assert found["gates"]["L1"]["splits"][0]["chosen"]["off_target_drops"].keys() == {
        "arithmetic",
        "language",
    }
    assert (
        found["figures"]["specificity"]["target_accuracy_drop"]
        == found["table"]["targeted"]["facts"]["accuracy_drop"]
    )


def test_the_registered_study_without_a_gpu_is_refused_before_any_download(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(qwen3, "snapshot_download", lambda *_, **__: pytest.fail("a download"))
    assert refused(studies.call(run), "needs a GPU", "make demo", "--device cpu")
    assert not (tmp_path / "runs" / "registered").exists()
    with pytest.raises(pytest.fail.Exception, match="a download"):
        studies.call(run, "--device", "cpu")


def test_a_model_too_large_for_the_machine_is_refused(planted_protocol, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda on: 10**5)
    assert refused(
        studies.call(run, "--protocol", planted_protocol, "--out", tmp_path), "GB", "make demo"
    )


def test_bad_input_gets_one_line_and_leaves_nothing(model_folder, tmp_path):
    out, other = tmp_path / "out", shutil.copytree(model_folder, tmp_path / "moe")
    (other / "config.json").write_text(json.dumps({"model_type": "qwen3_moe"}))
    typo = tiny.protocol_file(tmp_path / "p.toml", {"r2.min_auc": 0.6})
    for options, word in [
        (("--protocol", typo), "r2.min_auroc"),
        (("--protocol", "quik"), "quick"),
        (("--model", other), "unsupported architecture"),
        (("--model", tmp_path / "absent"), "not a folder"),
        (("--model", model_folder, "--device", "mps"), "no device mps"),
        (("--phase", "r3"), "r2"),
        (("--batch-size", "0"), "whole number"),
        (("--commitment", "abc"), "64 hex"),
        (("--status",), "holds no run"),
    ]:
        assert refused(research("--out", out, *options), word)
        assert not out.exists()


def test_a_folder_refuses_another_model_protocol_or_dtype(stopped, model_folder, tmp_path):
    folder = copy_of(stopped, tmp_path)
    before, rules = (
        snapshot(folder),
        tiny.protocol_file(tmp_path / "p.toml", tiny.SMALL | {"items.dev": 14}),
    )
    assert refused(research("--out", folder, "--protocol", rules), "items.dev was 12, now 14")
    assert refused(research("--out", folder, "--dtype", "bfloat16"), "model.dtype")
    assert refused(research("--out", folder, "--model", "planted/blind"), "model.id")
    assert snapshot(folder) == before
    other = tiny.byte_tokenizer(tiny.checkpoint(tmp_path / "other", seed=1))
    assert refused(
        research("--out", folder, "--model", other, "--keep-going"), "model.safetensors differ"
    )
    assert research("--out", folder, "--model", model_folder, "--phase", "r1").status == 0


def test_without_invariance_a_run_says_so_and_uses_batch_size_1(
    planted_protocol, tmp_path, monkeypatch
):
    linear = qwen3.linear
    monkeypatch.setattr(qwen3, "linear", lambda x, w: linear(x, w) * (1 + 1e-9 * len(x)))
    ended = research("--protocol", planted_protocol, "--out", tmp_path, "--phase", "register")
    [loaded] = events(tmp_path, "loaded")
    assert "batch size is now 1" in ended.out
    assert (loaded["invariant"], loaded["batch_size"]) == (False, 1)
    monkeypatch.undo()  # as if on another device
    assert refused(research("--out", tmp_path), "gives other numbers")


def test_the_ranking_never_sees_its_splits_screen(finished, tmp_path, monkeypatch):
    study, seen = RunFolder.open(finished).study, []
    monkeypatch.setattr(lesion, "survey", lambda *args: seen.append(args[4]) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ranking.survey(study, None, "arithmetic", tmp_path / "sums")
    [groups] = seen
    assert groups.sum(1).tolist() == [40, 40, 60]
    for split, group in enumerate(groups[:2]):
        ranked = {item.id for item, member in zip(study.target, group, strict=True) if member}
        largest = selection.candidates(study, split)[0][-1]  # screened, and never confirmed
        screened = study.lab.store.rows[Measurement("answer", cut=largest).name]
        assert len(screened) == 60 and not ranked & screened.keys()
