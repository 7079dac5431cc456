import json

import pytest
import torch

from qwen_lesion import qwen3
from qwen_lesion.prereg.design import protocol
from qwen_lesion.tools.bench import __main__ as bench
from qwen_lesion.tools.bench import plan, shapes, workloads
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
    ratios = [row["baseline_seconds"] / row["seconds"] for row in rows.values()]
    assert min(ratios) <= found["speedup"] <= max(ratios)
    assert found["ceiling_share"] > 0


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


def test_the_plan_counts_the_held_out_conditions():
    *_, answers, confidence, history = plan.plan(protocol.registered())
    assert (answers.count, confidence.count, history.count, history.items) == (59, 59, 24, 1800)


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
