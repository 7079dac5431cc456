"""Whatever happens to a run, resuming it gives what an unbroken one gives."""

import errno
import os
import random
import shutil
import signal
import socket
import subprocess
import time

import pytest
import torch

from qwen_lesion import lesion, qwen3, readout
from qwen_lesion.prereg.measure import ranking
from qwen_lesion.runner import journal
from tests import studies, tiny
from tests.studies import copy_of, outcome, refused, research, snapshot


@pytest.fixture
def start(planted_protocol, tmp_path):
    return "--protocol", planted_protocol, "--out", tmp_path / "run"


def measured(folder):
    """Every row that was ever written, a repeated one twice."""
    lines = (line for log in folder.glob("*/r*.jsonl") for line in journal.lines(log))
    return sorted(
        (name, key) for line in lines for name, rows in line["rows"].items() for key in rows
    )


@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_a_killed_and_resumed_run_equals_an_unbroken_one(start, finished, kills):
    """Each kill comes at a random time after the process has begun to work."""
    folder, chance = start[-1], random.Random(kills)
    seconds = sum(p["seconds"] for p in journal.load(finished / "state.json")["phases"].values())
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
        assert outcome(folder) == outcome(finished)  # it got through: begin again
        shutil.rmtree(folder)
    assert research(*start).status == 0
    assert outcome(folder) == outcome(finished)
    assert measured(folder) == measured(finished)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_the_pass_in_hand_finish_and_be_stored(start, monkeypatch, number):
    generate, finishing = readout.generate, []

    def signalled(reader, questions, *args):
        for done in generate(reader, questions, *args):
            if done and len(questions) == 90:  # the pilot
                finishing.append(len(done))
                signal.raise_signal(number)
            yield done

    monkeypatch.setattr(readout, "generate", signalled)
    ended = research(*start)
    assert (ended.status, ended.err) == (
        128 + number,
        "Stopped. The same command goes on from here.\n",
    )
    assert [len(measured(start[-1]))] == finishing and finishing[0] < 90


def test_the_ranking_resumes_from_its_checkpoint(start, finished, monkeypatch):
    survey, chunks = lesion.survey, []

    def interrupted(*args):
        for step in survey(*args):
            chunks.append(step[0])
            if len(chunks) == 3:
                signal.raise_signal(signal.SIGTERM)
            yield step

    monkeypatch.setattr(lesion, "survey", interrupted)
    monkeypatch.setattr(ranking, "SAVE_SECONDS", 0)
    assert [research(*start, "--phase", "rank").status for _ in range(2)] == [143, 0]
    assert chunks == [32, 60] * 3
    for name in ("result.json", "means.safetensors"):
        assert (start[-1] / "rank" / name).read_bytes() == (finished / "rank" / name).read_bytes()


def test_a_full_disk_at_any_write_damages_nothing(start, finished, monkeypatch):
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
    assert attempt > 5 and outcome(start[-1]) == outcome(finished)


def test_a_second_run_in_the_same_folder_is_refused(finished, tmp_path):
    with journal.lock(folder := copy_of(finished, tmp_path)):
        before = snapshot(folder)
        assert refused(research("--out", folder), "another process")
        assert research("--out", folder, "--status").status == 0
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    "name", ["state.json", "l1/result.json", "l1/rows.jsonl", "rank/means.safetensors"]
)
@pytest.mark.parametrize("damage", ["a digit", "cut short"])
def test_a_damaged_file_is_named_and_nothing_is_lost(finished, tmp_path, name, damage):
    path = (folder := copy_of(finished, tmp_path)) / name
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b"7", b"8", 1) if damage == "a digit" else whole[:99] + b"\n")
    assert refused(research("--out", folder, "--commitment", "a" * 64), str(path), "damaged")
    path.write_bytes(whole)
    assert research("--out", folder).status == 0
    assert studies.results(folder)["figures"] == studies.results(finished)["figures"]


def test_results_without_their_state_are_not_overwritten(finished, planted_protocol, tmp_path):
    ((folder := copy_of(finished, tmp_path)) / "state.json").unlink()
    assert refused(research("--protocol", planted_protocol, "--out", folder), "no state.json")


def test_a_truncated_weight_file_is_named(start, tmp_path):
    model = shutil.copytree(tiny.ROOT / "planted" / "aware", tmp_path / "model")
    whole = (path := model / "model.safetensors").read_bytes()
    for phase in ("register", "pilot"):  # before its hash is recorded, and after
        path.write_bytes(whole[:-1])
        assert refused(research(*start, "--model", model), "model.safetensors", "damaged")
        path.write_bytes(whole)
        assert research(*start, "--model", model, "--phase", phase).status == 0


def without_network(*options, **environment):
    with socket.socket() as closed:  # bound but not listening, so connections are refused
        closed.bind(("127.0.0.1", 0))
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with studies.spawn("run.py", *options, env=os.environ | environment) as process:
            out, err = process.communicate()
    return studies.Ended(process.returncode, out, err)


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
    assert ended.status == 0 and all(line.startswith("batch check:") for line in said)
    assert journal.load(tmp_path / "state.json")["protocol"]["model"]["revision"] == revision


def test_out_of_memory_halves_the_batch_and_changes_no_number(start, finished, monkeypatch):
    forward, passes, most = qwen3.Model.forward, [], 4

    def cramped(model, spans, *args, **options):
        passes.append(len(spans))
        if len(spans) > (most if len(passes) > 30 else 20) and options.get("last_only"):
            raise torch.OutOfMemoryError
        return forward(model, spans, *args, **options)

    monkeypatch.setattr(qwen3.Model, "forward", cramped)
    assert research(*start, "--phase", "r2").status == 0
    assert max(passes[:30]) > 20 and max(passes[30:]) > 4 >= max(passes[-20:])
    rows = [
        journal.RowStore(*(f / p / "rows.jsonl" for p in ("pilot", "r1", "r2"))).rows
        for f in (start[-1], finished)
    ]
    assert rows[0] == rows[1]
    most = 0
    assert refused(research(*start), "out of memory")
