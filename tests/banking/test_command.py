"""Whole runs on a tiny random Qwen3.5.

It writes noise, so its replies are mapped to a few fixed programs, which solve some tasks.
"""

import shutil
import zlib
from dataclasses import replace

import pytest
import torch

from qwen_lesion import readout
from qwen_lesion.companions.banking import candidates, lora, prompts, sampling, training
from qwen_lesion.companions.banking.folder import EVAL, POOL, TRAIN, Folder
from qwen_lesion.companions.banking.network import Network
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
    def names(folder):
        return {p.relative_to(folder.path).as_posix() for p in folder.path.glob("[dr]*/*")}

    assert {name for name in names(done) if "runs/train_" not in name} == names(published)
    for name in names(published):
        ours, theirs = (
            f.read(name) if name.endswith("json") else f.read(name)[0] for f in (done, published)
        )
        assert ours.keys() >= theirs.keys(), name


def test_training_on_an_arm_raises_the_likelihood_of_its_solutions(done, options):
    base = Network.load(options[1], "cpu", torch.float32)
    shown = prompts.Prompts(readout.Chat.load(options[1]), True)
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


def test_smoke_skips_the_gate_and_trains_one_arm(options, tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "extract", stand_in)
    assert banking(*options, "--smoke", "--out", tmp_path).status == 0
    made = {
        path.stem for pattern in ("runs/[ec]*", "adapters/*") for path in tmp_path.glob(pattern)
    }
    kinds = ("eval_{}_nothink", "calib_{}", "calib_self_{}")
    assert made == {
        "conf_strat",
        *(kind.format(m) for kind in kinds for m in ("base", "conf_strat")),
    }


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
