"""The planted models are controls with known truth, and the study has to find that truth."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

from qwen_lesion import fixtures, lesion, qwen3, readout
from qwen_lesion.planted import corpus, damage, network, train
from qwen_lesion.prereg.design import prompts, protocol
from qwen_lesion.prereg.design.protocol import ROOT

MODELS = ("blind", "aware")
REGISTERED = protocol.registered()
SMALL = {
    "items.dev": 180,
    "pilot.keep": 3,
    "splits.seeds": REGISTERED["splits"]["seeds"][:2],
    "splits.screen": 60,
    "controls.per_family": 1,
    "controls.screen": 60,
    "rehearsal.items": 120,
    "bootstrap.draws": 1000,
}


def study(name, changes, folder):
    """Run a shipped protocol, with `changes`, through the command line; return its results."""
    values = protocol.flatten(protocol.read(ROOT / "protocols" / f"planted-{name}.toml")) | changes
    path = folder / "protocol.toml"
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))
    command = [sys.executable, ROOT / "run.py", "--protocol", path, "--out", folder / "run"]
    done = subprocess.run([*command, "--device", "cpu"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((folder / "run" / "report" / "results.json").read_text("utf-8"))


def check_truth(name, results):
    assert not results["exploratory"]
    gates = {gate: results["gates"][gate]["status"] for gate in ("R1", "R2", "L1", "L2")}
    assert set(gates.values()) == {"passed"}, gates
    index, hypotheses = results["metrics"]["specificity_index"], results["hypotheses"]
    if name == "blind":
        assert abs(index["estimate"]) <= 0.2
        assert hypotheses["H1"]["status"] == "supported"
    else:
        assert index["estimate"] >= 0.5
        assert index["low"] > 0
        assert hypotheses["H1"]["status"] == "not_supported"
    assert hypotheses["H4"]["status"] == "supported"
    assert abs(results["figures"]["specificity"]["off_target_confidence_drop"]["estimate"]) < 0.05
    assert results["phases"]["observer"]["valid"]


@pytest.mark.parametrize("name", MODELS)
def test_the_study_finds_the_planted_truth(name, tmp_path):
    check_truth(name, study(name, SMALL, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("seed", [1, 2])
def test_it_holds_on_other_seeds(name, seed, tmp_path):
    """At the shipped size, but for the random controls, which none of these figures rest on."""
    seeds = {"items.dev_seed": seed, "rehearsal.seed": 100 + seed}
    check_truth(name, study(name, seeds | {"controls.per_family": 1}, tmp_path))


@pytest.mark.parametrize("name", MODELS)
def test_a_protocol_changes_only_the_model_and_a_size(name):
    changed = protocol.differences(REGISTERED, protocol.load(f"planted-{name}"))
    assert set(changed) == {"model.id", "model.revision", "model.dtype", "rehearsal.items"}


def test_the_checkpoints_are_small():
    files = [path for name in MODELS for path in (ROOT / "planted" / name).iterdir()]
    assert sum(path.stat().st_size for path in files) < 5_000_000


@pytest.mark.parametrize("name", MODELS)
def test_transformers_loads_a_checkpoint(name):
    folder = ROOT / "planted" / name
    chat = readout.Chat.load(folder)
    text = chat.text(readout.Frame(), prompts.answer_question("arithmetic", "What is 23 + 45?"))
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    assert ids[0].tolist() == chat.encode(text)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(model(ids).logits, qwen3.load(folder).logits(ids), atol=1e-3, rtol=0)
    reply = model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    assert chat.decode(reply.tolist()) == "68<|im_end|>"


@pytest.fixture
def untrained(tmp_path):
    """A random network, and the study's reader of its saved checkpoint."""
    torch.manual_seed(0)
    net = network.Network(train.CONFIG)
    for weight in net.parameters():  # no norm is left at 1, and bf16 rounds nothing
        weight.data = (weight + 0.05 * torch.randn_like(weight)).bfloat16().float()
    network.save(net, readout.Chat.load(ROOT / "planted" / "aware"), tmp_path)
    return net, readout.Reader(qwen3.load(tmp_path), readout.Chat.load(tmp_path))


def test_the_trainer_lesions_each_row_as_the_engine_does(untrained):
    net, reader = untrained
    c, width = net.config, net.config.heads * net.config.head_dim
    ids = torch.randint(c.vocabulary, (1, 20))
    means = torch.randn(c.layers, width + c.neurons)
    mask = torch.zeros(3, *means.shape, dtype=torch.bool)
    mask[1, 1, 2 * c.head_dim : 3 * c.head_dim] = mask[2, 2, width + 5] = True
    cuts = [
        None,
        lesion.build(c, "heads", [c.heads + 2], means),
        lesion.build(c, "neurons", [2 * c.neurons + 5], means),
    ]
    expected = torch.cat([reader.model.logits(ids, cut) for cut in cuts])
    found = net(ids.expand(3, -1), cuts=network.Cuts(mask, means))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_the_trainer_ranks_as_the_study_does(untrained):
    net, reader = untrained
    items, sums = corpus.draw({task: fixtures.mix(task, 10) for task in fixtures.TASKS}, 0), {}
    for task in fixtures.TASKS:
        own = [item for item in items if item.task == task]
        questions = [prompts.answer_question(task, item.problem) for item in own]
        answers, groups = [item.accepted[0] for item in own], torch.ones(1, len(own))
        *_, (_, sums[task]) = lesion.survey(reader, questions, answers, readout.Frame(), groups)
    means = lesion.means(sums)
    found = damage.survey(net, corpus.encode(REGISTERED, reader.chat, items))
    torch.testing.assert_close(found.means, means[0].float(), atol=1e-5, rtol=0)
    for family in lesion.FAMILIES:
        target, *rest = (
            lesion.contributions(net.config, s, means)[family][0] for s in sums.values()
        )
        order, scores = lesion.rank(target, rest)
        expected = torch.zeros_like(found.scores[family])
        expected[order] = scores[order].float()
        torch.testing.assert_close(found.scores[family], expected, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_training_repeats_itself_from_a_seed(tmp_path):
    def weights(folder):
        options = "--per-stratum 20 --batch 32 --skill-steps 3 --confidence-steps 3"
        command = [sys.executable, "-m", "planted.train", "--out", folder, *options.split()]
        subprocess.run(command, cwd=ROOT, check=True)
        return [qwen3.load(folder / name).fingerprint() for name in MODELS]

    assert weights(tmp_path / "first") == weights(tmp_path / "second")
