"""Whole runs on a tiny random Qwen3.5.

It writes noise, so its replies are mapped to a few fixed programs, which solve some tasks.
"""

import json
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from qwen_lesion.companions.banking import arms, candidates, lora, prompts, sampling, training
from qwen_lesion.companions.banking.evidence import Evidence, score_of
from qwen_lesion.companions.banking.folder import EVAL, POOL, SETTINGS, TRAIN, Folder
from qwen_lesion.companions.banking.network import Network
from qwen_lesion.prereg.stored import digest
from qwen_lesion.runner import console
from tests.banking.conftest import banking, hybrid, needs_sandbox
from tests.studies import refused, snapshot

pytestmark = needs_sandbox

SMALL = (
    "--train-tasks 2 --eval-tasks 1 --harvest-samples 8 --eval-samples 2 --fixed-samples 3 "
    "--self-samples 2 --think-budget 3 --judge-budget 2 --answer-limit 3 --batch-size 5 "
    "--device cpu --dtype float32"
)
PROGRAMS = ["[x * x for x in xs]", "xs[:1]", "xs"]


def stand_in(reply):
    return f"def transform(xs):\n    return {PROGRAMS[zlib.crc32(reply.encode()) % 3]}\n"


@pytest.fixture(scope="module", autouse=True)
def short_prompts():
    with pytest.MonkeyPatch.context() as patch:  # a byte is a token here
        patch.setattr(prompts, "question", lambda task: str(task["visible"][0]))
        patch.setattr(prompts.Prompts, "review", lambda _, task, code: code)
        patch.setattr(arms, "LEAST_MASS", 0)  # noise gives any two of 261 tokens little
        yield


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    model = hybrid(
        tmp_path_factory.mktemp("hybrid"), num_hidden_layers=2, full_attention_interval=2
    )
    return ["--model", model, *SMALL.split()]


@pytest.fixture(scope="module")
def done(options, tmp_path_factory):
    out = tmp_path_factory.mktemp("banked")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(candidates, "extract", stand_in)
        stopped = banking(*options, "--out", out)
        assert stopped.status == 3 and not (out / "adapters").exists(), stopped
        assert "FAILED: n is " in stopped.out and stopped.out.count("(needs ≥") == 3
        assert banking(*options, "--out", out, "--force").status == 0
    return Folder(out)


def test_every_stage_runs_and_writes_the_published_layout(done, published):
    assert Evidence(done).missing == []
    for path in done.path.glob("[dr]*/*"):
        if "runs/train_" not in (name := path.relative_to(done.path).as_posix()):
            ours, theirs = (
                f.read(name) if name.endswith("json") else f.read(name)[0]
                for f in (done, published)
            )
            assert theirs.keys() - ours.keys() <= {"prompt", "verdict", "note_posthoc"}, name


def test_every_score_is_stored_with_its_mass(done):
    assert all(0 < row["mass"] < 1 and 0 < row["mass_think"] < 1 for row in done.read(POOL))
    for (kind, _), rows in Evidence(done).judged.items():
        assert all(row[arms.MASS[score_of(kind)]] > 0 for row in rows) and rows


def test_training_on_an_arm_raises_the_likelihood_of_its_solutions(done, options):
    base = Network.load(options[1], "cpu", torch.float32)
    shown = prompts.Prompts.load(options[1])
    tuned = replace(base, adapter=lora.Adapter.load(done.path / "adapters/exec", base.device))
    [row, *_] = done.read("data/train_exec.jsonl")
    example = shown.example(done.read(TRAIN)[row["ti"]], row["code"])
    assert training.loss(tuned, example) < training.loss(base, example) - 1
    before, after = (done.read(f"runs/calib_{m}.json")["candidates"] for m in ("base", "exec"))
    assert [r["code"] for r in before] == [r["code"] for r in after] and before != after
    assert (done.path / "summary.png").exists() and "faulty" not in (
        done.path / "report.md"
    ).read_text()


def test_a_resumed_run_equals_an_unbroken_one(done, options, tmp_path, monkeypatch):
    decode, calls = sampling.decode, []

    def interrupted(*args, **more):
        if len(calls.append(args) or calls) % 12 == 0:
            raise console.Stop(2)
        decode(*args, **more)

    monkeypatch.setattr(candidates, "extract", stand_in)
    monkeypatch.setattr(sampling, "decode", interrupted)
    while (ended := banking(*options, "--out", tmp_path, "--force")).status == 130:
        pass
    assert ended.status == 0 and len(calls) > 36
    ours, theirs = (
        {p.relative_to(f): data for p, data in snapshot(f).items()} for f in (tmp_path, done.path)
    )
    assert ours == theirs
    monkeypatch.setattr(Network, "load", lambda *_: pytest.fail("a finished run loaded its model"))
    assert banking(*options, "--out", tmp_path).status == 0


def test_a_folder_refuses_other_settings_and_changed_tasks(done, options, tmp_path):
    copy = Folder(shutil.copytree(done.path, tmp_path / "run"))
    assert refused(banking(*options, "--out", copy.path, "--seed", 2), "seed was 1, now 2")
    assert refused(banking(*options, "--out", copy.path, "--smoke"), "smoke was False")
    copy.write(EVAL, [task | {"hidden": task["visible"]} for task in copy.read(EVAL)])
    assert refused(banking(*options, "--out", copy.path), "contradict the schedule")
    copy.write(EVAL, copy.read(TRAIN)[:1])
    assert refused(banking(*options, "--out", copy.path), "functions of the train set")
    assert refused(banking("analyze", copy.path), "functions of the train set")
    copy.write(EVAL, done.read(EVAL))
    (copy.path / POOL).write_bytes(b"\x1f\x8b")
    assert refused(banking("analyze", copy.path), "pool.jsonl.gz is damaged")
    copy.write(POOL, done.read(POOL))
    copy.write("data/pool.jsonl", done.read(POOL)[1:])
    assert refused(banking("analyze", copy.path), "pool.jsonl differ")


def test_a_run_takes_another_folders_pool_and_harvests_nothing(
    done, options, tmp_path, monkeypatch
):
    monkeypatch.setattr(sampling, "decode", lambda *_, **__: pytest.fail("it harvested or judged"))
    command = [*options, "--out", tmp_path / "run"]
    assert banking(*command, "--pool", done.path).status == 3  # the gate, as before
    for name in (POOL, "data/train_rand.jsonl"):
        assert Folder(tmp_path / "run").read(name) == done.read(name)
    assert refused(banking(*command), "pool was ")
    assert refused(
        banking(*command, "--pool", done.path, "--train-tasks", 3), "fixes --train-tasks"
    )
    other = Folder(shutil.copytree(done.path, tmp_path / "other"))
    other.write(POOL, done.read(POOL)[1:])
    assert refused(banking(*command, "--pool", other.path), "pool was ")
    for fault in ({"ti": 2}, {"ti": -1}, {"freq": 0}, {"full_pass": "no"}, {"p_true_think": 7}):
        other.write(POOL, [done.read(POOL)[0] | fault])
        assert refused(banking(*command, "--pool", other.path), "row 1 of")
    (other.path / POOL).unlink()
    assert refused(banking(*command, "--pool", other.path), "has no data/pool.jsonl")


def test_a_judge_whose_letters_have_no_mass_ranks_nothing(done, options, tmp_path, monkeypatch):
    monkeypatch.setattr(arms, "LEAST_MASS", 0.9)
    ended = banking(*options, "--pool", done.path, "--force", "--out", tmp_path)
    assert ended.status == 3 and "The judge did not answer" in ended.out
    assert not list(tmp_path.glob("data/train_conf*")) and not (tmp_path / "adapters").exists()
    assert "Those scores rank nothing" in (tmp_path / "report.md").read_text("utf-8")


def test_smoke_skips_the_gate_and_trains_one_arm(options, tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "extract", stand_in)
    ended = banking(*options, "--smoke", "--out", tmp_path)
    trained = Folder(tmp_path).read("runs/train_conf_strat.json")
    assert len(trained["losses"]) == 1 and trained["loss_after"] < trained["loss_before"]
    assert ended.status == 0 and "is zero" not in ended.out
    made = {
        path.stem for pattern in ("runs/[ec]*", "adapters/*") for path in tmp_path.glob(pattern)
    }
    kinds = ("eval_{}_nothink", "calib_{}", "calib_self_{}")
    assert made == {
        "conf_strat",
        *(kind.format(m) for kind in kinds for m in ("base", "conf_strat")),
    }


def test_a_folder_of_version_0_1_opens_and_goes_on_with_its_own_readout(
    options, tmp_path, monkeypatch
):
    """It is a smoke run, so its adapter is zero."""
    monkeypatch.setattr(candidates, "extract", stand_in)
    old = Folder(tmp_path / "old")
    shutil.unpack_archive(Path(__file__).with_name("released.tar.gz"), old.path, filter="data")
    ended = banking("analyze", old.path)
    assert ended.status == 0 and "partial" not in ended.out
    assert "adapter of conf_strat is zero" in ended.out and "bare letters" in ended.out

    # The record names its model by path and hash, and this test's copy is made anew.
    fresh = Folder(tmp_path / "fresh")
    assert banking(*options, "--smoke", "--pool", old.path, "--out", fresh.path).status == 0
    record = json.loads((old.path / SETTINGS).read_bytes())
    del record["format"], record["checksum"]
    record |= {key: fresh.read(SETTINGS)[key] for key in ("model", "files")}
    old.write(SETTINGS, record | {"format": 1, "checksum": digest(record)})
    for name in ("runs/calib_base.json", "work/judge_fixed_nothink_base.jsonl"):
        (old.path / name).unlink()
    kept = {path: data for path, data in snapshot(old.path).items() if path.parent.name == "data"}
    for _ in range(2):
        ended = banking(*options, "--smoke", "--out", old.path)
        assert ended.status == 0 and "adapter of conf_strat is zero" in ended.out
    assert snapshot(old.path).items() >= kept.items() and Evidence(old).missing == []
    assert arms.names(fresh.read(POOL)) == arms.names(old.read(POOL))
    assert all("mass_think" in row for row in fresh.read(POOL))  # they were judged again


def test_a_model_that_solves_nothing_stops_cleanly(options, tmp_path):
    ended = banking(*options, "--smoke", "--out", tmp_path)
    assert ended.status == 3 and "solved nothing: none of its 16 samples" in ended.out
    assert "no evidence" in (tmp_path / "report.md").read_text()


def test_refusals_come_before_any_work(options, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert refused(banking("--out", tmp_path), "needs a GPU")
    assert refused(banking("analyze", tmp_path), "has no data/train_tasks.jsonl")
    monkeypatch.setenv("PATH", "")
    assert refused(banking(*options, "--out", tmp_path), "bubblewrap", "--no-sandbox")
    assert not list(tmp_path.iterdir())
