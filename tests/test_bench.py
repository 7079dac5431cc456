import json

import pytest
import torch

from qwen_lesion import qwen3
from qwen_lesion.prereg.design import protocol
from qwen_lesion.prereg.design.plan import Plan
from qwen_lesion.tools.bench import __main__ as bench
from qwen_lesion.tools.bench import plan, shapes, workloads
from tests import tiny
from tests.conftest import needs_gpu


def run(capsys, *argv):
    status = bench.main([*argv, "--json"])
    return status, json.loads(capsys.readouterr().out.splitlines()[-1])


def test_the_benchmark_reports_its_three_figures(capsys):
    status, found = run(
        capsys, "--model", "tiny", "--device", "cpu", "--dtype", "float32", "--items", "16"
    )
    assert (status, found["changed_items"]) == (0, 0)
    rows = found["prompts"]["registered"]["workloads"]
    assert all(row["agreement"] > 0.999 for row in rows.values())
    assert found["speedup"] == found["prompts"]["registered"]["speedup"]


def test_the_figures_weigh_each_workload_by_its_items():
    keys = ("seconds", "baseline_seconds", "best_seconds", "flops")
    times = {"answers": (1, 10, 4, 30), "history": (2, 5, 3, 10)}
    table = {kind: dict(zip(keys, row, strict=True)) for kind, row in times.items()}
    found = bench.summary(table, {"answers": 3, "history": 1}, rate=40)
    assert found["speedup"] == (3 * 10 + 5) / (3 * 1 + 2)
    assert found["speedup_over_best_batch"] == (3 * 4 + 3) / 5
    assert found["ceiling_share"] == (3 * 30 + 10) / 5 / 40


@pytest.mark.slow
def test_another_family_is_timed_beside_its_own_implementation(capsys, tmp_path):
    folder = tiny.byte_tokenizer(tiny.checkpoint(tmp_path, family="olmo2", num_hidden_layers=1))
    status, found = run(capsys, "--model", str(folder), "--dtype", "float32", "--items", "16")
    assert status == 0
    assert all(row["agreement"] > 0.9 for row in found["prompts"]["quick"]["workloads"].values())


def test_a_batch_dependence_is_counted_and_fails_the_preflight(capsys, monkeypatch, reader):
    linear = qwen3.linear
    monkeypatch.setattr(qwen3, "linear", lambda x, w: linear(x, w) * (1 + 1e-9 * len(x)))
    work = workloads.workload("confidence", protocol.registered(), workloads.draw(2), 1)
    assert workloads.changed_items(reader, [work], qwen3.Lesion(), 6) == 6
    assert run(capsys, "--model", "tiny", "--dtype", "float32", "--preflight")[0] == 1


def test_a_read_token_needs_two_flops_for_each_weight_of_a_linear_layer():
    config = shapes.SHAPES["Qwen3-8B"]
    weights = qwen3.Model(config, "meta", torch.bfloat16).weights
    linear = sum(w.numel() for name, w in weights.items() if "proj" in name or "lm_head" in name)
    assert workloads.needed_flops(config, 1, 1) == 2 * linear


def test_the_estimate_covers_every_phase_that_measures(capsys):
    status, found = run(capsys, "--estimate", "quick", "--model", "tiny", "--device", "cpu")
    assert status == 0
    assert " ".join(found["phases"]) == "pilot r1 r2 rank l1 l2 controls probe observer freeze"
    assert found["totals"]["run.py"]["tokens"] == sum(p["tokens"] for p in found["phases"].values())


@pytest.mark.slow
def test_the_estimate_reads_a_task_from_its_file(capsys, tmp_path):
    def tokens(padding):
        rows = [f"{padding}What follows {n}?,{n + 1}" for n in range(200)]
        (tmp_path / "next.csv").write_text("\n".join(["question,answer", *rows]))
        task = {"file": "next.csv", "scorer": "number", "instruction": "Only the number."}
        keys = {f"tasks.next.{key}": value for key, value in task.items()}
        path = tiny.protocol_file(tmp_path / "own.toml", tiny.SMALL | keys | {"target": "next"})
        return run(capsys, "--estimate", str(path), "--model", "tiny")[1]["phases"]["pilot"][
            "tokens"
        ]

    assert tokens("1234567890") == pytest.approx(tokens("") + 10 * 2, abs=1)  # two pilot items


def test_the_plan_counts_the_held_out_conditions():
    *_, answers, confidence, controls, history = plan.plan(Plan(protocol.registered()))
    assert (answers.count, confidence.count, history.count, history.items) == (59, 59, 24, 1800)
    assert (controls.count, controls.items) == (14, 600)


@pytest.mark.slow
@pytest.mark.gpu
@needs_gpu
def test_the_8b_shape_runs_in_the_memory_of_a_24_gb_card(capsys):
    torch.cuda.empty_cache()
    if (spare := torch.cuda.mem_get_info()[0] - 23_000_000_000) < 0:
        pytest.skip("this GPU has less than 23 GB free")
    ballast = torch.empty(spare, dtype=torch.uint8, device="cuda")
    assert run(capsys, "--model", "Qwen3-8B", "--preflight")[0] == 0
    del ballast
