"""The comparison on a small model: its solutions, its losses, its intervals and a whole run."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from qwen_lesion.companions.banking import (
    arms,
    lora,
    network,
    prompts,
    small,
    small_results,
    solutions,
    tasks,
    training,
)
from qwen_lesion.companions.banking.folder import EVAL, TRAIN, Folder
from qwen_lesion.companions.banking.network import Network
from qwen_lesion.companions.banking.settings import ARMS
from qwen_lesion.report import style
from qwen_lesion.tools import reference
from tests import studies
from tests.banking.conftest import needs_sandbox
from tests.studies import refused, snapshot

PROMPT, TARGETS = list(range(40, 60)), [[7, 8, 9], [5], [9, 9, 1, 2]]


def solves(code, task):
    exec(code, scope := {})
    cases = task["visible"] + task["hidden"]
    return all(scope["transform"](case["input"]) == case["output"] for case in cases)


def test_the_reference_of_every_pair_of_steps_is_correct():
    inputs = tasks.probes(True)[20:40]
    for steps in filter(None, tasks.pipelines(2)):
        cases = [{"input": xs, "output": tasks.apply(steps, xs)} for xs in inputs]
        task = {"target_ops": steps, "visible": cases[:8], "hidden": cases[8:]}
        assert solves(solutions.reference(task), task), steps


def test_each_solution_is_scored_once_as_right_and_once_as_wrong():
    scored = small.references(tasks.schedule([], [6, 4], ())[1])
    assert [[solves(code, task) for code in codes] for task, codes in scored] == [
        [True, False]
    ] * 10
    right, wrong = zip(*(codes for _, codes in scored), strict=True)
    assert sorted(right) == sorted(wrong)


def test_the_brief_question_shows_the_four_shortest_visible_examples():
    [task], _ = tasks.schedule([1], [], ())
    *shown, _ = prompts.brief_question(task).splitlines()
    outputs = {tuple(case["input"]): case["output"] for case in task["visible"]}
    asked = []
    assert all(eval(s, {"transform": lambda x: asked.append(x) or outputs[(*x,)]}) for s in shown)
    assert list(map(len, asked)) == sorted(map(len, outputs))[:4]


def test_losses_behind_one_prompt_match_transformers(checkpoint):
    other, ours = reference.load(checkpoint), Network.load(checkpoint, "cpu", torch.float32)
    expected = [
        len(t)
        * other(torch.tensor([PROMPT + t]), labels=torch.tensor([[-100] * 20 + t])).loss.item()
        for t in TARGETS
    ]
    found = training.losses_after(ours, [training.Example(PROMPT, t) for t in TARGETS])
    assert found == pytest.approx(expected, abs=1e-3)


def test_keeping_the_activations_trains_the_same_adapter(checkpoint, monkeypatch):
    base = Network.load(checkpoint, "cpu", torch.float32)
    examples = [training.Example(PROMPT, TARGETS[0])]
    kept, _ = training.train(base, examples, 3, 1)
    monkeypatch.setattr(network, "KEPT", 0)
    torch.testing.assert_close(training.train(base, examples, 3, 1)[0].tensors, kept.tensors)


def test_dropout_drops_its_share_independently_and_keeps_the_mean():
    torch.manual_seed(0)
    eye, x = torch.eye(7), torch.ones(20_001, 7)
    adapter = lora.Adapter({lora.key("m", "A"): eye, lora.key("m", "B"): eye}, dropout=0.25)
    out = adapter.add("m", x, torch.zeros_like(x))
    assert out.mean().item() == pytest.approx(lora.ALPHA / lora.RANK, abs=0.02)
    assert (out == 0).float().mean(0).tolist() == pytest.approx([0.25] * 7, abs=0.015)
    torch.testing.assert_close(out.T.corrcoef(), eye, atol=0.03, rtol=0)


def sampled_losses(path, steps, losses):
    folder = Folder(path)
    for model in ["base", *(f"{arm}_{seed}" for arm in ARMS for seed in small_results.SEEDS)]:
        own = zip(steps, losses(model), strict=True)
        records = [{"steps": s, "tokens": [3, 7], "losses": [4 * x, 6 * x]} for s, x in own]
        folder.write(f"runs/sampled_{model}.json", {"records": records})
    return small_results.estimates(folder, small_results.MEASURES["sampled_loss"])


def test_an_interval_is_paired_and_counts_a_repeated_function_once(tmp_path):
    steps = [[step] for step in tasks.STEPS]
    hard, noise = np.random.default_rng(0).normal(size=(2, len(steps))) * [[10], [1]]
    shift = {"conf_strat_1": noise + 1, "conf_strat_2": noise + 3}
    once = sampled_losses(tmp_path, steps, lambda m: hard + shift.get(m, 0))
    found, mean = once["conf_strat_vs_rand"], noise.mean() + 2
    reach = 1.96 * noise.std() / len(steps) ** 0.5
    assert [found["mean"], *found["seeds"]] == pytest.approx([mean, mean - 1, mean + 1])
    assert found["ci"] == pytest.approx([mean - reach, mean + reach], abs=0.1 * reach)
    thrice = sampled_losses(tmp_path, steps * 3, lambda m: np.tile(hard + shift.get(m, 0), 3))
    assert thrice["conf_strat_vs_rand"]["ci"] == pytest.approx(found["ci"])


def test_a_liking_for_some_solutions_cancels_in_the_gain_from_the_right_examples():
    scored = small.references(tasks.schedule([], [6, 4], ())[1])
    records = [
        {"steps": task["target_ops"], "losses": [len(right) - 2, len(wrong)]}
        for task, (right, wrong) in scored
    ]
    assert small_results.gains(records) == [2] * 10


@needs_sandbox
def test_a_whole_comparison_runs_resumes_and_guards_its_folder(
    published, model_folder, tmp_path, monkeypatch
):
    model, out = model_folder, tmp_path / "out"
    sizes = {"eval_tasks": (2,), "eval_samples": 1, "answer_limit": 2, "epochs": 1}
    monkeypatch.setattr(small, "SETTINGS", replace(small.SETTINGS, model=str(model), **sizes))
    monkeypatch.setattr(
        tasks, "schedule", lambda *_: (published.read(TRAIN), published.read(EVAL)[:2])
    )
    monkeypatch.setattr(prompts, "brief_question", lambda task: str(task["visible"][0]["output"]))
    select, sampled, drawn = arms.select, small.sampled, []
    monkeypatch.setattr(
        arms, "select", lambda *a, **k: {n: r[:2] for n, r in select(*a, **k).items()}
    )
    monkeypatch.setattr(small, "sampled", lambda source: sampled(source)[:1])
    monkeypatch.setattr(style, "png", lambda figure: drawn.append(figure) or b"")

    def run(pool=published.path, out=out):
        return studies.call(small, pool, "--out", out)

    assert run().status == 0
    found = Folder(out).read("results.json")["measures"]
    trained = [x for arm in ARMS for x in found["reference_loss"][arm]["seeds"]]
    assert len({*trained, found["reference_loss"]["base"]["mean"]}) == 9
    for axes, name in zip(drawn[0].axes, small_results.PANELS, strict=True):
        cells = [found[name][f"{row}_vs_rand"] for row in small_results.ROWS]
        shown = [x for line in axes.lines[:-1] for x in line.get_xdata()]
        assert shown == [x for c in cells for x in (*c["ci"], c["mean"], *c["seeds"])]

    before = snapshot(out)
    monkeypatch.setattr(Network, "load", lambda *_: pytest.fail("a finished run loaded its model"))
    assert run().status == 0 and snapshot(out) == before
    assert refused(run(out=model), "holds files but no comparison.json")
    monkeypatch.setattr(small, "SETTINGS", replace(small.SETTINGS, model=f"{model}/."))
    assert refused(run(), "holds another run (model was ")
