import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from qwen_lesion import lesion, qwen3, run
from qwen_lesion.prereg import lesions, protocol
from qwen_lesion.prereg.rows import Prompt
from qwen_lesion.prereg.source import key
from qwen_lesion.prereg.stored import digest
from qwen_lesion.run import PHASES
from qwen_lesion.runner import bundle, journal, location, machine, ranking
from qwen_lesion.runner.folder import RunFolder
from tests import studies, tiny
from tests.studies import (
    check,
    copy_of,
    events,
    outcome,
    refused,
    research,
    results,
    snapshot,
    verifier,
)


def test_a_finished_run_has_the_fixed_files_and_keys(finished):
    assert {p.name for p in finished.iterdir()} == {
        *PHASES,
        "state.json",
        "events.jsonl",
        "bundle.tar",
    }
    found = results(finished)
    assert (found["format"], found["kind"], found["exploratory"]) == (3, "rehearsal", False)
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
    assert record["protocol_sha256"] == digest(protocol.load(str(planted_protocol)))
    assert record["code"] == bundle.own_code()
    assert record["model"]["files"].keys() >= {"model.safetensors", "config.json", "tokenizer.json"}
    assert (record["packages"]["torch"], record["container"]) == (torch.__version__, "sha256:abc")


def test_phase_by_phase_at_other_batch_sizes_equals_one_run(little, little_protocol, tmp_path):
    assert research("--protocol", little_protocol, "--out", tmp_path, "--phase", "r1").status == 0
    before = snapshot(tmp_path)
    lines = research("--out", tmp_path, "--status").out.splitlines()
    assert [line.split()[1] for line in lines[1:5]] == ["done:", "passed:", "passed:", "not"]
    assert snapshot(tmp_path) == before
    for phase, size in (("rank", 7), ("l2", 16), ("report", 64)):
        ended = research("--out", tmp_path, "--phase", phase, "--batch-size", size)
        assert ended.status == 0
    assert "verify.py --init" in ended.out.splitlines()[-1]
    assert outcome(tmp_path) == outcome(little)
    assert all(event["invariant"] for event in events(tmp_path, "loaded"))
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
    assert check(stopped, stopped / "report/results.json").status == 0
    assert refused(verifier(stopped / "bundle.tar", "--rehearse"), "never scored")


@pytest.mark.parametrize(
    ("gate", "change"),
    [
        ("R1", {"r1.min_mass": 1.0}),
        ("R2", {"items.max_new_tokens": 1}),  # every answer is wrong
        ("L1", {"l1.min_target_drop": 1.0}),
    ],
)
def test_each_gate_can_stop_the_study(tmp_path, gate, change):
    keys = studies.LITTLE | change
    ended = research("--protocol", tiny.protocol_file(tmp_path / "p.toml", keys), "--out", tmp_path)
    assert ended.status == 3 and f"{gate:<9} failed: " in ended.out
    found = results(tmp_path)
    assert (found["stopped_at"], len(found["development"]["examples"])) == (gate, 8)
    assert check(tmp_path, tmp_path / "report/results.json").status == 0
    assert not (tmp_path / "l2").exists() and not (tmp_path / "freeze" / "rehearsal.jsonl").exists()


def test_a_stop_after_another_failed_gate_names_the_gate_that_stopped_it(tmp_path, monkeypatch):
    monkeypatch.setattr(lesions, "candidates", lambda *_: [])
    rules = tiny.protocol_file(tmp_path / "p.toml", studies.LITTLE | {"r1.min_mass": 1.0})
    assert research("--protocol", rules, "--out", tmp_path, "--keep-going").status == 3
    assert results(tmp_path)["stopped_at"] == "L1" and "L1" in results(tmp_path)["answer"]["reason"]


def test_keep_going_is_exploratory_and_can_only_be_rehearsed(tmp_path):
    folder, home = tmp_path / "run", tmp_path / "home"
    model_folder = copy_of(tiny.ROOT / "planted" / "aware", tmp_path, "model")
    rules = tiny.protocol_file(tmp_path / "p.toml", studies.LITTLE | {"l1.min_target_drop": 1.0})
    assert research("--protocol", rules, "--model", model_folder, "--out", folder).status == 3
    ended, stop = studies.call(run, "--out", folder), outcome(folder)  # now with its report drawn
    assert ended.status == 3 and "--keep-going" in ended.out.splitlines()[-1]
    drawn = {path.name: data for path, data in snapshot(folder / "report").items()}
    commitment = verifier("--init", "--home", home).out.strip()
    ended = studies.call(run, "--out", folder, "--keep-going", "--commitment", commitment)
    assert ended.status == 0 and f"stays in {folder / 'stopped'}" in ended.out
    assert outcome(folder / "stopped") == stop
    assert {path.name: data for path, data in snapshot(folder / "stopped/report").items()} == drawn
    assert (folder / "report" / "report.md").read_bytes() != drawn["report.md"]
    assert (results(folder)["kind"], results(folder)["exploratory"]) == ("rehearsal", True)
    assert str(model_folder.parent).encode() not in (folder / "bundle.tar").read_bytes()
    options = (folder / "bundle.tar", "--out", tmp_path / "out")
    assert refused(verifier(*options, "--rehearse"), "--model")
    assert verifier(*options, "--rehearse", "--model", model_folder).status == 0
    assert results(tmp_path / "out" / "results.json") == results(folder)
    assert check(folder, tmp_path / "out/results.json", tmp_path / "out/revealed.tar").status == 0
    assert refused(studies.score(tmp_path, "--model", model_folder), "a gate failed")


@pytest.mark.parametrize("gone", ["bundle.tar", "freeze", "report", "never frozen"])
def test_a_stop_is_made_whole_before_anything_goes_past_it(stopped, tmp_path, gone):
    folder = copy_of(stopped, tmp_path)
    if gone == "never frozen":  # as after a kill
        state = journal.load(folder / "state.json")
        state["phases"] = {phase: state["phases"][phase] for phase in ("register", "pilot")}
        journal.save(folder / "state.json", state)
    else:
        (folder / gone).rename(tmp_path / "gone")
    assert research("--out", folder, "--keep-going", "--phase", "pilot").status == 0
    assert outcome(folder / "stopped") == outcome(stopped)


@pytest.mark.slow
def test_the_whole_study_runs_with_the_real_qwen3_tokenizer(tmp_path, device):
    """The registered prompts, chat format and dtype, through every phase and the real report."""
    folder = tiny.qwen3_tokenizer(tiny.checkpoint(tmp_path / "model", vocab_size=151936))
    rules = tiny.protocol_file(tmp_path / "p.toml", tiny.SMALL | {"grid.heads": [1]})
    options = ("--model", folder, "--out", tmp_path / "run", "--keep-going", "--device", device)
    dtype = machine.best_dtype(torch.device(device))
    ended = studies.call(run, "--protocol", rules, "--dtype", dtype, *options)
    assert ended.status == 0, ended
    assert results(tmp_path / "run")["gates"]["L2"]["status"] == "passed"
    assert "H5" in (tmp_path / "run" / "report" / "report.md").read_text("utf-8")


def test_another_target_runs_the_same_study(tmp_path):
    rules = tiny.protocol_file(tmp_path / "p.toml", studies.LITTLE | {"target": "facts"})
    assert research("--protocol", rules, "--out", tmp_path, "--keep-going").status == 0
    found = results(tmp_path)
    assert found["gates"]["R2"]["summary"].startswith("facts AUROC")
    spared = found["gates"]["L1"]["splits"][0]["chosen"]["off_target_drops"]
    assert spared.keys() == {"arithmetic", "language"}
    drop = found["table"]["targeted"]["facts"]["accuracy_drop"]
    assert found["figures"]["specificity"]["target_accuracy_drop"] == drop


def test_the_registered_study_without_a_gpu_is_refused_before_any_download(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(
        "qwen_lesion.models.checkpoint.snapshot_download",
        lambda *_, **__: pytest.fail("a download"),
    )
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
        (("--model", other), "qwen3_moe"),
        (("--model", tmp_path / "absent"), "no model folder"),
        (("--model", ""), "is empty"),
        (("--out", ""), "is empty"),
        (("--protocol", "./quick.toml"), "no protocol ./quick.toml"),
        (("--model", model_folder, "--device", "mps"), "no device mps"),
        (("--phase", "r3"), "r2"),
        (("--batch-size", "0"), "whole number"),
        (("--commitment", "abc"), "64 hex"),
        (("--status",), "holds no run"),
        (("--results", typo), "holds no run"),
        (("--correction", "r1", "why"), "holds no run"),
    ]:
        assert refused(research("--out", out, *options), word)
        assert not out.exists()


@pytest.mark.parametrize(
    "change",
    [
        {"grid.heads": [5000], "grid.neurons": [90000]},
        {"l1.perplexity_ratio_below": 0.10},
        {"bootstrap.level": 0.05},
        {"confidence.midpoints": [0.1, 0.5, 0.3, 0.7, 0.9]},
        {"pilot.per_stratum": 5000, "target": "facts"},
        {"r2.min_auroc": 10**400},
    ],
    ids=lambda change: min(change),
)
def test_an_impossible_value_is_refused_by_name_before_any_work(change, tmp_path):
    rules = tiny.protocol_file(tmp_path / "p.toml", studies.PLANTED | change)
    ended = research("--protocol", rules, "--out", tmp_path / "run")
    assert refused(ended, min(change)) and len(ended.err) < 200
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["report", "events.jsonl", "bundle.tar", "state.json"])
def test_a_folder_of_other_files_is_left_alone(little_protocol, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert refused(research("--protocol", little_protocol, "--out", tmp_path), name)
    assert snapshot(tmp_path) == {tmp_path / name: b"mine"}


def test_a_folder_refuses_another_model_protocol_or_dtype(stopped, model_folder, tmp_path):
    folder = copy_of(stopped, tmp_path)
    before, other = snapshot(folder), tiny.checkpoint(copy_of(model_folder, tmp_path, "b"), seed=1)
    rules = tiny.protocol_file(tmp_path / "p.toml", tiny.SMALL | {"items.dev": 14})
    assert refused(research("--out", folder, "--protocol", rules), "items.dev was 12, now 14")
    assert refused(research("--out", folder, "--dtype", "bfloat16"), "model.dtype")
    assert refused(research("--out", folder, "--device", "mps"), "no device mps")
    for model in ("planted/blind", str(other), "example/model"):
        assert refused(research("--out", folder, "--model", model), str(model_folder), model)
    assert snapshot(folder) == before


def test_a_run_never_goes_on_with_a_model_that_was_not_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ended = research("--model", "planted/aware", "--dtype", "float32", "--phase", "register")
    assert ended.status == 0 and ended.out.startswith("runs/registered: planted/aware in float32")
    assert refused(research(), "planted/aware", "Qwen/Qwen3-8B")
    tiny.protocol_file(tmp_path / "p.toml", {"model.id": "planted/blind"})
    ended = research("--protocol", "p.toml", "--out", "runs/registered")
    assert refused(ended, "planted/aware", "planted/blind")
    ended = research("--out", "runs/registered", "--phase", "register")
    assert ended.status == 0 and "planted/aware" in ended.out.splitlines()[0]


def test_a_branch_is_pinned_once(model_folder, little_protocol, tmp_path, monkeypatch):
    asked, first = [], copy_of(model_folder, tmp_path, "a" * 40)
    hub = "qwen_lesion.models.checkpoint.snapshot_download"
    monkeypatch.setattr(hub, lambda _, revision, **__: asked.append(revision) or first)
    options = ("--protocol", little_protocol, "--model", "example/model", "--phase", "register")
    for _ in range(2):
        assert research(*options, "--out", tmp_path / "run").status == 0
    assert asked[0] is None and set(asked[1:]) == {first.name}
    assert journal.load(tmp_path / "run/state.json")["protocol"]["model"]["revision"] == first.name


def test_a_run_goes_on_with_a_copy_of_its_model(little, tmp_path):
    folder, copy = copy_of(little, tmp_path), copy_of(tiny.ROOT / "planted/aware", tmp_path, "copy")
    (folder / "observer" / "rows.jsonl").unlink()
    (folder / "bundle.tar").unlink()
    ended = research("--out", folder, "--model", copy)
    assert ended.status == 0 and str(copy) in ended.out.splitlines()[0]
    assert outcome(folder) == outcome(little)


def test_a_typed_model_is_relative_to_where_one_stands(tmp_path, monkeypatch):
    shipped, model = tiny.ROOT / "planted" / "aware", protocol.registered()["model"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert refused(research("--model", "./planted/aware"), "no model folder")
    assert refused(research("--model", "."), str(tmp_path))
    assert location.find("planted/aware", model).source == shipped
    own = copy_of(shipped, tmp_path, "planted/aware").resolve()
    for name in ("planted/aware", "./planted/aware", "~/planted/aware"):
        assert location.find(name, model).source == own
    assert location.find("planted/aware", model, beside=tiny.ROOT / "protocols").source == shipped
    assert location.find("aware", model, beside=own.parent).source == own
    monkeypatch.chdir(own)
    assert location.find(".", model).source == own


def test_a_tilde_works_in_every_path(little, little_protocol, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(tiny.ROOT / "planted/aware", tmp_path, "model"))
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(little_protocol, tmp_path / "p.toml")
    before = snapshot(tmp_path / "model")
    paths = ("--protocol=~/p.toml", "--model=~/model", "--out=~/new")
    assert research(*paths, "--phase", "register").status == 0
    copy_of(little, tmp_path)
    assert refused(research("--out=~/run", "--results=~/run/report/results.json"), "not a sealed")
    assert verifier("--init", "--home=~/home").status == 0
    assert verifier("~/run/bundle.tar", "--rehearse", "--model=~/model", "--out=~/out").status == 0
    paths = ("--results=~/out/results.json", "--revealed=~/out/revealed.tar")
    assert verifier("~/run/bundle.tar", "--check", *paths).status == 0
    assert {p.name for p in tmp_path.iterdir()} == {"model", "p.toml", "new", "run", "home", "out"}
    assert snapshot(tmp_path / "model") == before


def test_without_invariance_a_run_says_so_and_uses_batch_size_1(
    little_protocol, tmp_path, monkeypatch
):
    linear, options = qwen3.linear, ("--out", tmp_path, "--device", "cpu", "--phase", "register")
    monkeypatch.setattr(qwen3, "linear", lambda x, *rest: linear(x, *rest) * (1 + 1e-6 * len(x)))
    ended = studies.call(run, "--protocol", little_protocol, *options)
    [loaded] = events(tmp_path, "loaded")
    assert "batch size is now 1" in ended.out
    assert (loaded["invariant"], loaded["mode"], loaded["batch_size"]) == (False, "single", 1)


def test_the_ranking_never_sees_its_splits_screen(finished, monkeypatch):
    study = RunFolder.open(finished).study
    monkeypatch.setattr(lesion, "survey", lambda *args: args[4])
    groups = ranking.survey(study, None, "arithmetic", None)
    assert groups.sum(1).tolist() == [40, 40, 60]
    for split, group in enumerate(groups[:2]):
        members = [item for item, member in zip(study.target, group, strict=True) if member]
        ranked = {key(Prompt(item.question, item.accepted)) for item in members}
        largest = lesions.candidates(study, split)[-1]  # screened, and never confirmed
        [screened] = [
            r
            for n, r in study.source.store.rows.items()
            if n.startswith(f"answer/cut-{largest.name}")
        ]
        own = {key(Prompt(item.question, item.accepted)) for item in study.target}
        assert own & screened.keys() == own - ranked


def test_a_sealed_result_in_the_report_folder_is_not_replaced(sealed, tmp_path):
    folder = copy_of(sealed / "run", tmp_path)
    shown = shutil.copy(sealed / "out" / "results.json", folder / "report")
    assert refused(research("--out", folder), "sealed", "--results")
    forged = json.loads(Path(shown).read_bytes())
    forged["table"]["healthy"]["facts"]["brier"]["estimate"] += 0.1  # which no verdict rests on
    (tmp_path / "forged.json").write_text(json.dumps(forged))
    before = snapshot(folder / "report")
    assert refused(research("--out", folder, "--results", tmp_path / "forged.json"), "sealed")
    assert snapshot(folder / "report") == before and not (folder / "sealed.json").exists()
    assert research("--out", folder, "--results", shown).status == 0
    assert results(folder) == results(sealed / "out" / "results.json")
    shutil.rmtree(folder / "report")
    assert refused(research("--out", folder, "--results", tmp_path / "forged.json"), "sealed.json")
    (folder / "sealed.json").unlink()
    shutil.copy(sealed / "out" / "revealed.tar", tmp_path)
    assert refused(research("--out", folder, "--results", tmp_path / "forged.json"), "revealed")


def started(program, prelude, *argv, **options):
    """A program as Python runs it, after some other code."""
    code = f"{prelude}\nimport runpy\nrunpy.run_path({program!r}, run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", code, *argv],
        cwd=tiny.ROOT,
        capture_output=True,
        text=True,
        **options,
    )
    return studies.Ended(done.returncode, done.stdout, done.stderr)


@pytest.mark.parametrize("program", ["run.py", "verify.py"])
def test_windows_gets_one_line(program):
    assert refused(started(program, "import sys; sys.modules['fcntl'] = None"), "Windows", "WSL")


ONLY_NUMPY = """import sys
for name in ("torch", "safetensors", "tokenizers", "huggingface_hub", "jinja2", "tqdm"):
    sys.modules[name] = None
"""


def test_a_check_and_the_status_need_only_numpy_and_an_ascii_terminal(sealed):
    files = ("--results", sealed / "out/results.json", "--revealed", sealed / "out/revealed.tar")
    checking = (sealed / "run/bundle.tar", "--check", *files)
    plain = {"env": os.environ | {"PYTHONIOENCODING": "ascii"}}
    ended = started("verify.py", ONLY_NUMPY, *checking, **plain)
    assert ended.status == 0 and "follow from the revealed rows" in ended.out, ended
    assert started("run.py", ONLY_NUMPY, "--out", sealed / "run", "--status", **plain).status == 0
    assert refused(started("verify.py", ONLY_NUMPY, *checking, "--replay", "1"), "torch", "pip")


@pytest.mark.parametrize(
    ("program", "module"), [("run.py", "numpy"), ("run.py", "torch"), ("verify.py", "numpy")]
)
def test_ctrl_c_during_the_imports_gets_one_line(program, module):
    hook = (
        f"lambda kind, args: (kind, *args[:1]) == ('import', {module!r}) and signal.raise_signal(2)"
    )
    ended = started(program, f"import signal, sys; sys.addaudithook({hook})")
    assert ended == (130, "", "Stopped before anything was done.\n")


def test_ctrl_c_during_the_report_gets_one_line_and_ends_it(stopped, tmp_path, monkeypatch):
    drawing = []

    class Interrupted(subprocess.Popen):
        def wait(self, timeout=None):
            if not drawing:
                drawing.append(self)
                signal.raise_signal(signal.SIGINT)
            return super().wait(timeout)

    monkeypatch.setattr(subprocess, "Popen", Interrupted)
    ended = studies.call(run, "--out", copy_of(stopped, tmp_path))
    assert (ended.status, ended.err) == (130, "Stopped. The same command goes on from here.\n")
    assert drawing[0].returncode == -signal.SIGKILL
