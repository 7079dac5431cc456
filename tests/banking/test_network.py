"""The forward pass, decoding, LoRA and training, against transformers and peft."""

import json
import random
from collections import Counter
from dataclasses import replace

import peft
import pytest
import safetensors.torch
import torch
import transformers

from qwen_lesion import qwen3
from qwen_lesion.companions.banking import lora, sampling, training
from qwen_lesion.companions.banking.checkpoint import Config
from qwen_lesion.companions.banking.network import Cache, Network
from qwen_lesion.companions.banking.sampling import Row
from qwen_lesion.qwen3 import ModelError
from qwen_lesion.tools import reference
from tests import tiny
from tests.banking.conftest import hybrid

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
IDS = torch.randint(261, (3, 150), generator=torch.Generator().manual_seed(0))  # over two chunks


def test_logits_and_gradients_match_transformers(checkpoint, device):
    network, ids = Network.load(checkpoint, device, torch.float32), IDS.to(device)
    other = reference.load(checkpoint, device).requires_grad_()
    for weight in network.weights.values():
        weight.requires_grad_()
    found, expected = network.logits(network(ids)), other(ids).logits
    torch.testing.assert_close(found, expected, **CLOSE)
    for logits in (found, expected):
        torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:]).backward()
    for name, weight in other.named_parameters():
        scale = weight.grad.abs().max()
        torch.testing.assert_close(network.weights[name].grad / scale, weight.grad / scale, **CLOSE)


def test_cached_decoding_behind_a_shared_prompt_matches_transformers(checkpoint, device):
    network, cache = Network.load(checkpoint, device, torch.float32), Cache()
    ids = torch.cat([IDS[:1, :70].expand(3, -1), IDS[:, 70:]], dim=1).to(device)
    network(ids[:1, :70], cache)
    cache.fork(3)
    states = [network(part, cache) for part in ids[:, 70:].split([1, 1, 2, 70, 1, 1, 4], dim=1)]
    expected = reference.load(checkpoint, device)(ids).logits[:, 70:]
    torch.testing.assert_close(network.logits(torch.cat(states, dim=1)), expected, **CLOSE)


def test_bfloat16_is_about_as_close_to_float32_as_transformers(checkpoint, device):
    network, ids = Network.load(checkpoint, device, torch.bfloat16), IDS.to(device)
    exact, rough = (
        reference.load(checkpoint, device, t)(ids).logits for t in (torch.float32, torch.bfloat16)
    )
    assert (network.logits(network(ids)) - exact).abs().mean() < 1.5 * (rough - exact).abs().mean()


def test_rows_of_unequal_length_decode_as_each_does_alone(checkpoint, device):
    network, other = (
        Network.load(checkpoint, device, torch.float32),
        reference.load(checkpoint, device),
    )
    prompts = [IDS[0, :20].tolist() + IDS[i % 3, 30 : 30 + 4 * i].tolist() for i in range(5)]
    rows, stop = [Row(prompt, None) for prompt in prompts], list(range(0, 261, 9))
    sampling.decode(network, rows, sampling.THINK, 12, stop, watch=[5, 7])
    for row in rows:
        assert [[t for t in row.tokens if t not in stop]] == reference.generate(
            other, [row.prompt], stop, 12
        )
        expected = reference.last_logits(other, [row.prompt])[0, 0].log_softmax(0)[[5, 7]].tolist()
        assert row.watched == pytest.approx(expected, abs=1e-4)
    assert len({len(row.tokens) for row in rows}) > 1

    def sample(seeds):
        rows = [Row(prompts[0], random.Random(seed)) for seed in seeds]
        sampling.decode(network, rows, sampling.THINK, 12, stop)
        return [row.tokens for row in rows]

    first, second, third = sample([1, 2, 3])
    assert sample([3, 1]) == [third, first] and first != second


@pytest.mark.parametrize("sampler", [sampling.THINK, sampling.NO_THINK])
def test_the_sampler_draws_from_the_distribution_of_transformers(sampler):
    logits = torch.randn(1, 300, generator=torch.Generator().manual_seed(0))
    warp = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(sampler.temperature),
            transformers.TopKLogitsWarper(20),
            transformers.TopPLogitsWarper(sampler.top_p),
        ]
    )
    expected = warp(None, logits).softmax(1)[0].topk(20).values
    best, chance = logits[0].topk(20).values.tolist(), random.Random(0)
    counts = Counter(sampler.pick(best, chance) for _ in range(20_000))
    assert len(counts) == (expected > 0).sum() < 20
    assert [counts[i] / 20_000 for i in range(20)] == pytest.approx(expected.tolist(), abs=0.01)


def test_the_multimodal_layout_loads_and_a_wrong_tensor_is_named(tmp_path):
    text = hybrid(tmp_path / "text", tie_word_embeddings=True)
    config, path = json.loads((text / "config.json").read_text()), tmp_path / "model.safetensors"
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "qwen3_5", "text_config": config})
    )
    plain = Network.load(text, "cpu", torch.float32).weights
    tensors = {k.replace("model.", "model.language_model."): v for k, v in plain.items()}
    tensors |= {"model.visual.a": torch.ones(1), "mtp.b": torch.ones(1)}
    safetensors.torch.save_file(tensors, path)
    torch.testing.assert_close(Network.load(tmp_path, "cpu", torch.float32).weights, plain)
    safetensors.torch.save_file(tensors | {"model.extra.bias": torch.ones(1)}, path)
    with pytest.raises(ModelError, match=r"model\.extra\.bias"):
        Network.load(tmp_path, "cpu", torch.float32)
    del tensors["model.language_model.norm.weight"]
    safetensors.torch.save_file(tensors, path)
    with pytest.raises(ModelError, match=r"lacks the tensor model\.norm"):
        Network.load(tmp_path, "cpu", torch.float32)


@pytest.mark.parametrize("family", sorted(tiny.FAMILIES.keys() - {"qwen3"}))
def test_a_family_that_this_pass_cannot_run_is_refused_by_its_fields(family, tmp_path):
    fields = qwen3.Config.read(tiny.checkpoint(tmp_path, family=family)).departures()
    with pytest.raises(ModelError, match=f"has no {', '.join(fields)}, which"):
        Network.load(tmp_path, "cpu", torch.float32)
    assert fields


def test_a_family_that_sets_none_of_its_fields_matches_transformers(tmp_path):
    tiny.checkpoint(tmp_path, family="mistral", sliding_window=None)
    network = Network.load(tmp_path, "cpu", torch.float32)
    expected = reference.load(tmp_path)(IDS).logits
    torch.testing.assert_close(network.logits(network(IDS)), expected, **CLOSE)


def test_qwen3_5_is_refused_for_what_a_qwen3_would_be(tmp_path):
    rope = json.loads((hybrid(tmp_path) / "config.json").read_text())["rope_parameters"]
    scaled = {"rope_type": "linear", "factor": 2.0}
    for name, changes in {
        "rope_scaling": {"rope_parameters": rope | scaled},
        "attention_bias": {"rope_parameters": rope, "attention_bias": True},
    }.items():
        tiny.edit_json(tmp_path / "config.json", **changes)
        with pytest.raises(ModelError, match=name):
            Config.read(tmp_path)


def test_the_real_config_gives_the_shapes_of_transformers():
    folder = tiny.reference_file("qwen3/configs/Qwen3.5-0.8B")
    with torch.device("meta"):
        other = transformers.Qwen3_5ForCausalLM(
            transformers.AutoConfig.from_pretrained(folder).text_config
        )
    config = Config.read(folder)
    assert config.shapes() == {name: tuple(w.shape) for name, w in other.named_parameters()}
    assert (config.rotary, config.dense.rope_theta) == (64, 1e7)


def test_training_matches_peft_and_raises_the_likelihood(checkpoint, device, tmp_path, monkeypatch):
    """Both sides start from one adapter, without dropout, and see the same batches."""
    monkeypatch.setattr(lora, "DROPOUT", 0.0)
    base = Network.load(checkpoint, device, torch.float32)
    examples = [
        training.Example(IDS[0, :9].tolist(), IDS[1, i : 2 * i + 3].tolist()) for i in range(9)
    ]
    torch.manual_seed(1)
    lora.Adapter.start(base.weights).save(tmp_path, "tiny")
    other = peft.PeftModel.from_pretrained(
        reference.load(checkpoint, device), tmp_path, is_trainable=True
    )
    trainable = [weight for weight in other.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trainable, 2e-4, weight_decay=0)
    schedule, expected = transformers.get_cosine_schedule_with_warmup(optimiser, 1, 4), []
    for batch in training.batches(examples, 2, 1):
        rows = [(torch.tensor(p + t), torch.tensor([-100] * len(p) + t)) for p, t in batch]
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence(part, True, filler).to(device)
            for part, filler in zip(zip(*rows, strict=True), (0, -100), strict=True)
        )
        (loss := other(ids, labels=labels).loss).backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimiser.step(), schedule.step(), optimiser.zero_grad(), expected.append(loss.item())

    adapter, losses = training.train(base, examples, 2, 1)
    assert losses == pytest.approx(expected, abs=1e-4)
    adapter.save(tmp_path, "tiny")
    tuned, ids = (
        replace(base, adapter=lora.Adapter.load(tmp_path, base.device)),
        IDS[:1, :20].to(device),
    )
    loaded = peft.PeftModel.from_pretrained(reference.load(checkpoint, device), tmp_path)
    torch.testing.assert_close(tuned.logits(tuned(ids)), loaded(ids).logits, **CLOSE)
    torch.testing.assert_close(tuned.logits(tuned(ids)), other(ids).logits, atol=2e-3, rtol=0)
    assert sum(training.loss(base, e) - training.loss(tuned, e) for e in examples) > 1


def test_the_published_schedule_has_27_steps_and_long_sequences_are_cut():
    steps = training.batches([training.Example([1] * 2000, [2] * 99)] * 70, 3, 0)
    assert len(steps) == 27 and {len(e.target) for batch in steps for e in batch} == {48}
    assert [training.rate(step, 27) for step in (0, 1, 14)] == pytest.approx([0, 2e-4, 1e-4])


def test_a_run_of_any_length_reaches_the_full_rate():
    assert {max(training.rate(step, n) for step in range(n)) for n in range(1, 99)} == {2e-4}


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_the_4b_shape_trains_and_samples_in_24_gb(tmp_path):
    sizes = {"num_hidden_layers": 32, "hidden_size": 2560, "intermediate_size": 9216}
    transformers.Qwen3_5TextConfig(**sizes, tie_word_embeddings=True).save_pretrained(tmp_path)
    config = Config.read(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    weights = {
        n: 0.02 * torch.randn(s, device="cuda").bfloat16() for n, s in config.shapes().items()
    }
    network = Network(config, weights)
    assert 4e9 < sum(weight.numel() for weight in weights.values()) < 4.4e9
    adapter, _ = training.train(network, [training.Example([1] * 1600, [2] * 448)], 2, 0)
    rows = [Row([1] * 400 + [i] * 512, random.Random(i)) for i in range(40)]
    sampling.decode(replace(network, adapter=adapter), rows, sampling.THINK, 8, ())
    print(f"peak: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
    assert torch.cuda.max_memory_allocated() < 21e9
