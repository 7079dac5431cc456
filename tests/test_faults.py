"""Whatever happens to a run, resuming it gives what an unbroken one gives."""

import errno
import os
import random
import shutil
import signal
import socket
import subprocess
import time

import numpy as np
import pytest
import torch

from qwen_lesion import lesion, qwen3, readout
from qwen_lesion.runner import journal, ranking, saving
from tests import studies, tiny
from tests.studies import copy_of, outcome, refused, research, snapshot


@pytest.fixture
def start(little_protocol, tmp_path):
    return "--protocol", little_protocol, "--out", tmp_path / "run"


def measured(folder):
    """Every row that was ever written, a repeated one twice."""
    lines = (line for log in folder.glob("*/r*.jsonl") for line in journal.lines(log))
    return sorted(
        (name, key) for line in lines for name, rows in line["rows"].items() for key in rows
    )


@pytest.mark.parametrize("kills", [1, pytest.param(12, marks=pytest.mark.slow)])
def test_a_killed_and_resumed_run_equals_an_unbroken_one(start, little, kills):
    """Each kill comes at a random time after the process has begun to work."""
    folder, chance = start[-1], random.Random(kills)
    seconds = sum(p["seconds"] for p in journal.load(little / "state.json")["phases"].values())
    hit = 0
    while hit < kills:
        events = folder / "events.jsonl"
        size = events.stat().st_size if events.exists() else 0
        with studies.spawn("run.py", *start, start_new_session=True) as process:
            while (
                process.poll() is None and (events.stat().st_size if events.exists() else 0) == size
            ):
                time.sleep(0.01)
            try:
                assert process.wait(chance.uniform(0, seconds / 2)) == 0, process.stderr.read()
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                hit += 1
                continue
        assert outcome(folder) == outcome(little)  # it got through: begin again
        shutil.rmtree(folder)
    assert research(*start).status == 0
    assert outcome(folder) == outcome(little)
    assert measured(folder) == measured(little)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_the_pass_in_hand_finish_and_be_stored(start, monkeypatch, number):
    generate, finishing = readout.generate, []

    def signalled(reader, questions, *args):
        for done in generate(reader, questions, *args):
            if done and len(questions) == 18:  # the pilot
                finishing.append(len(done))
                signal.raise_signal(number)
            yield done

    monkeypatch.setattr(readout, "generate", signalled)
    ended = research(*start)
    assert (ended.status, ended.err) == (
        128 + number,
        "Stopped. The same command goes on from here.\n",
    )
    assert [len(measured(start[-1]))] == finishing and finishing[0] < 18


def test_the_ranking_resumes_from_its_checkpoint(finished, tmp_path, monkeypatch):
    survey, chunks, folder = lesion.survey, [], copy_of(finished, tmp_path)

    def interrupted(*args):
        for step in survey(*args):
            chunks.append(step[0])
            if len(chunks) == 3:
                signal.raise_signal(signal.SIGTERM)
            yield step

    monkeypatch.setattr(lesion, "survey", interrupted)
    monkeypatch.setattr(ranking, "SUM_SECONDS", 0)
    (folder / "rank" / "result.json").unlink()
    bits = journal.load(folder / "state.json")["execution"]["bits"]
    (folder / "rank" / f"sums-{bits[:12]}-language.safetensors").write_bytes(b"damaged")
    assert [research("--out", folder, "--phase", "rank").status for _ in range(2)] == [143, 0]
    assert chunks == [32, 60] * 3
    assert sorted(snapshot(folder / "rank").values()) == sorted(
        snapshot(finished / "rank").values()
    )


def test_a_full_disk_at_any_write_damages_nothing(start, little, monkeypatch):
    """Each attempt gets a few writes further, and its last write is cut off half way."""
    left = 0

    def filling(descriptor):
        nonlocal left
        if (left := left - 1) < 0:
            os.ftruncate(descriptor, max(os.fstat(descriptor).st_size - 9, 0))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", filling)
    for attempt in range(40):
        left = 3 * attempt
        if (ended := research(*start)).status == 0:
            break
        assert refused(ended, "No space left", "goes on from here")
    assert attempt > 5 and outcome(start[-1]) == outcome(little)


def test_a_second_run_in_the_same_folder_is_refused(little, tmp_path):
    with journal.lock(folder := copy_of(little, tmp_path)):
        before = snapshot(folder)
        assert refused(research("--out", folder), "another process")
        assert research("--out", folder, "--status").status == 0
    assert snapshot(folder) == before


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:99]),
    "a digit": lambda path: path.write_bytes(path.read_bytes().replace(b"7", b"8", 1)),
}


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("l1/rows.jsonl", "cut short"),
        ("pilot/rows.jsonl", "a digit"),
        ("probe/rows.jsonl", "deleted"),
        ("rank/means.safetensors", "cut short"),
        ("register/result.json", "deleted"),
        ("l1/result.json", "a digit"),
    ],
)
def test_a_lost_file_is_named_and_made_again_before_a_new_bundle(little, tmp_path, name, damage):
    folder = copy_of(little, tmp_path)
    DAMAGE[damage](folder / name)
    ended = research("--out", folder, "--commitment", "a" * 64)
    assert ended.status == 0 and f"{folder / name} is missing, damaged or cut short" in ended.out
    old, new = studies.frozen(little).files, studies.frozen(folder).files
    assert [member for member in old if old[member] != new[member]] == ["study/seal.json"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("bundle.tar", "deleted"),
        ("bundle.tar", "cut short"),
        ("freeze/revealed.tar", "a digit"),
        ("freeze/result.json", "cut short"),
    ],
)
def test_a_lost_bundle_is_made_again_with_no_model(little, tmp_path, monkeypatch, name, damage):
    folder = copy_of(little, tmp_path)
    DAMAGE[damage](folder / name)
    monkeypatch.setattr(qwen3, "load", lambda *_: pytest.fail("the model was loaded"))
    assert f"lost all or part of {folder / name}" in research("--out", folder, "--status").out
    assert str(folder / name) in research("--out", folder).out
    assert outcome(folder) == outcome(little)
    assert (
        studies.check(
            folder, *(folder / "report" / n for n in ("results.json", "revealed.tar"))
        ).status
        == 0
    )


def test_a_frozen_run_needs_its_rows_and_means_no_more(little, tmp_path, monkeypatch):
    folder = copy_of(little, tmp_path)
    for path in [*folder.glob("*/rows.jsonl"), folder / "rank" / "means.safetensors"]:
        path.unlink()
    monkeypatch.setattr(qwen3, "load", lambda *_: pytest.fail("the model was loaded"))
    assert research("--out", folder).status == 0


def test_a_bundle_is_replaced_only_by_a_checked_one(little, tmp_path):
    folder = copy_of(little, tmp_path)
    rows = saving.RowLog(log := folder / "pilot" / "rows.jsonl").rows
    wrong = {name: {k: row | {"reply": "7"} for k, row in rows[name].items()} for name in rows}
    journal.append(log, {"rows": wrong})
    assert refused(research("--out", folder, "--commitment", "a" * 64), "phase pilot")
    assert outcome(folder) == outcome(little)


@pytest.mark.parametrize("damage", ["a digit", "cut short"])
def test_a_damaged_state_is_named_and_nothing_is_changed(little, tmp_path, damage):
    DAMAGE[damage](path := (folder := copy_of(little, tmp_path)) / "state.json")
    before = snapshot(folder)
    assert refused(research("--out", folder), str(path), "damaged")
    assert snapshot(folder) == before


def test_results_without_their_state_are_not_overwritten(little, little_protocol, tmp_path):
    ((folder := copy_of(little, tmp_path)) / "state.json").unlink()
    assert refused(research("--protocol", little_protocol, "--out", folder), "no state.json")


def test_a_truncated_weight_file_is_named(start, tmp_path):
    model = shutil.copytree(tiny.ROOT / "planted" / "aware", tmp_path / "model")
    whole = (path := model / "model.safetensors").read_bytes()
    for phase in ("register", "pilot"):  # before its hash is recorded, and after
        path.write_bytes(whole[:-1])
        assert refused(research(*start, "--model", model), "model.safetensors")
        path.write_bytes(whole)
        assert research(*start, "--model", model, "--phase", phase).status == 0


def without_network(*options, **environment):
    with socket.socket() as closed:  # bound but not listening, so connections are refused
        closed.bind(("127.0.0.1", 0))
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with studies.spawn("run.py", *options, env=os.environ | environment) as process:
            out, err = process.communicate()
    return studies.Ended(process.returncode, out, err)


@pytest.mark.slow
def test_no_network_is_a_clear_line(start, tmp_path):
    ended = without_network(*start, "--model", "example/model", HF_HUB_CACHE=str(tmp_path))
    assert refused(ended, "example/model", "network")


@pytest.mark.slow
def test_a_cached_model_needs_no_network(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision = qwen3.locate(name).name
    options = ("--protocol", "quick", "--model", name, "--out", tmp_path, "--phase", "register")
    ended = without_network(*options)
    said = [line for line in ended.err.splitlines() if line.strip()]
    assert ended.status == 0 and not said
    assert journal.load(tmp_path / "state.json")["protocol"]["model"]["revision"] == revision


def test_out_of_memory_halves_the_batch_and_changes_no_number(start, little, monkeypatch):
    generate, sizes, most = readout.generate, [], 4

    def cramped(reader, *args):
        sizes.append(reader.batch_size)
        for count, done in enumerate(generate(reader, *args)):
            # The batch check has more room than the study, whose first pass goes through.
            room = most if (start[-1] / "register").exists() else 16
            if reader.batch_size > room and (count or not most):
                raise torch.OutOfMemoryError
            yield done

    monkeypatch.setattr(readout, "generate", cramped)
    monkeypatch.setattr(studies, "BATCH_CHECKS", {})
    assert research(*start, "--phase", "r2", "--batch-size", 64).status == 0
    assert list(dict.fromkeys(size for size in sizes if size not in (1, 7)))[-3:] == [16, 8, 4]
    logs = [[f / p / "rows.jsonl" for p in ("pilot", "r1", "r2")] for f in (start[-1], little)]
    assert saving.RowLog(*logs[0]).rows == saving.RowLog(*logs[1]).rows
    most = 0
    assert refused(research(*start), "out of memory")


@pytest.mark.parametrize("library", [torch, np])
def test_running_out_of_memory_on_a_cpu_is_one_line(start, monkeypatch, library):
    monkeypatch.setattr(qwen3, "load", lambda *_: library.empty(2**55))
    assert refused(research(*start), "out of memory")
