import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from qwen_lesion import qwen3
from qwen_lesion.tools import parity, reference
from qwen_lesion.tools.bench import shapes
from tests import tiny


def random_ids(batch, length, vocabulary=300):
    return torch.randint(vocabulary, (batch, length), generator=torch.Generator().manual_seed(0))


def expected(folder, ids, device="cpu", dtype=torch.float32, lesion=None):
    model = reference.load(folder, device, dtype)
    with reference.lesioned(model, lesion):
        return model(ids.to(device)).logits.float()


def rms(x):
    return float(x.square().mean().sqrt())


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


@pytest.fixture
def copy(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "model")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tie_word_embeddings": True},
        {"shard": "20KB"},
        {"num_key_value_heads": 6},
        {"num_key_value_heads": 1, "num_hidden_layers": 1},
        {"llama": True, "tie_word_embeddings": True, "rms_norm_eps": 1e-2},
    ],
    ids=str,
)
def test_logits_match_transformers(tmp_path, device, options):
    folder, ids = tiny.checkpoint(tmp_path, **options), random_ids(3, 37)
    assert len(qwen3.weight_files(folder)) > 3 or "shard" not in options
    found = qwen3.load(folder, device).logits(ids)
    torch.testing.assert_close(found, expected(folder, ids, device), atol=1e-4, rtol=0)


def test_lesioned_logits_match_pre_hooks(model_folder, device, cut):
    model, ids = qwen3.load(model_folder, device), random_ids(2, 20)
    found = model.logits(ids, lesion=cut)
    torch.testing.assert_close(
        found, expected(model_folder, ids, device, lesion=cut), atol=1e-4, rtol=0
    )
    assert rms(found - model.logits(ids)) > 0.1


def test_bfloat16_is_as_close_as_transformers_at_late_positions_too(model_folder, device):
    ids = random_ids(2, 1200)
    exact = expected(model_folder, ids, device)
    ours = qwen3.load(model_folder, device, torch.bfloat16).logits(ids) - exact
    theirs = expected(model_folder, ids, device, torch.bfloat16) - exact
    for positions in (slice(0, 100), slice(1100, None)):
        assert rms(ours[:, positions]) < 1.2 * rms(theirs[:, positions])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sham_and_repaired_logits_are_healthy_bit_for_bit(model_folder, device, cut, dtype):
    model, ids = qwen3.load(model_folder, device, dtype), random_ids(2, 20)
    healthy, fingerprint = model.logits(ids), model.fingerprint()
    assert torch.equal(model.logits(ids, replace(cut, sham=True)), healthy)
    assert not torch.equal(model.logits(ids, cut), healthy)
    assert torch.equal(model.logits(ids), healthy)
    assert model.fingerprint() == fingerprint
    model.layers[1].down_proj[3, 3] += 1
    assert model.fingerprint() != fingerprint


def test_the_model_is_healthy_after_an_error_in_a_lesioned_pass(model_folder, cut, monkeypatch):
    model, ids = qwen3.load(model_folder), random_ids(1, 9)
    healthy = model.logits(ids)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(qwen3, "swiglu", lambda *_: 1 / 0)
        model.logits(ids, cut)
    assert torch.equal(model.logits(ids), healthy)


@pytest.mark.parametrize("site", [(3, 0), (0, 6), (-1, 0)])
def test_a_lesion_outside_the_model_is_refused(model_folder, site):
    with pytest.raises(ValueError, match="outside the model"):
        qwen3.load(model_folder).logits(random_ids(1, 3), qwen3.Lesion({site: torch.zeros(16)}))


def test_unwritten_cache_slots_never_reach_the_output(model_folder, device):
    model, ids = qwen3.load(model_folder, device), random_ids(1, 11)
    cache = qwen3.Cache(model, lanes=3, width=40, shared=4)
    for stored in cache.keys + cache.values:
        stored.fill_(torch.nan)
    [row] = ids.tolist()
    parts = [qwen3.Span(0, 0, row[:4]), qwen3.Span(2, 4, row[4:10]), qwen3.Span(2, 10, row[10:])]
    states = torch.cat([model.forward([span], cache, {}) for span in parts])
    torch.testing.assert_close(model.unembed(states), model.logits(ids)[0], atol=1e-4, rtol=0)


def test_no_bfloat16_value_tells_the_cpus_vector_silu_from_its_scalar_one():
    x = torch.arange(-32768, 32768, dtype=torch.int16).view(torch.bfloat16)
    x = x[x.isfinite()]
    assert torch.equal(
        qwen3.swiglu(x, x), torch.cat([qwen3.swiglu(few, few) for few in x.split(3)])
    )


def test_a_tied_head_may_be_stored_or_missing(tmp_path):
    folder, ids = tiny.checkpoint(tmp_path, tie_word_embeddings=True), random_ids(1, 5)
    missing = qwen3.load(folder).logits(ids)
    edit_tensors(
        folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    )
    assert torch.equal(qwen3.load(folder).logits(ids), missing)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda t: t.pop("model.layers.1.self_attn.k_norm.weight"), "layers.1.self_attn.k_norm"),
        (lambda t: t.update({"model.extra": torch.ones(1)}), "unexpected tensor model.extra"),
        (lambda t: t.update({"model.norm.weight": torch.ones(1)}), "model.norm.weight does not"),
    ],
)
def test_any_other_odd_tensor_is_refused_by_name(copy, change, message):
    edit_tensors(copy, change)
    with pytest.raises(qwen3.ModelError, match=message):
        qwen3.load(copy)


def test_a_truncated_weight_file_is_refused(copy):
    path = copy / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(qwen3.ModelError, match=r"model\.safetensors is missing or damaged"):
        qwen3.load(copy)


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "qwen3_moe"},
        {"num_experts": 8},
        {"quantization_config": {"bits": 4}},
        {"rope_scaling": {"rope_type": "yarn"}},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6}},
        {"use_sliding_window": True},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"attention_bias": True},
        {"hidden_act": "gelu"},
    ],
    ids=str,
)
def test_an_unsupported_architecture_is_refused(copy, change):
    edit_config(copy, **change)
    with pytest.raises(qwen3.ModelError, match="unsupported architecture"):
        qwen3.load(copy)


@pytest.mark.parametrize("name", [name for name in shapes.SHAPES if name != "tiny"])
def test_the_published_configs_are_read(name):
    config = qwen3.Config.read(tiny.reference_file(f"qwen3/configs/{name}"))
    assert config == shapes.SHAPES[name]


def test_the_8b_shape_has_the_published_parameter_count():
    weights = qwen3.Model(shapes.SHAPES["Qwen3-8B"], "meta", torch.bfloat16).weights
    assert round(sum(weight.numel() for weight in weights.values()) / 1e9, 2) == 8.19


def test_parity_passes_on_a_right_model_and_fails_on_a_wrong_one(model_folder, monkeypatch, capsys):
    assert parity.main([str(model_folder), "--device", "cpu"]) == 0
    monkeypatch.setattr(qwen3, "rotate", lambda x, step: x)
    assert parity.main([str(model_folder), "--device", "cpu"]) == 1
    assert "do NOT agree" in capsys.readouterr().out


@pytest.mark.slow
def test_two_layers_of_the_8b_shape_match_transformers(tmp_path, device):
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 151936, "head_dim": 128}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 2}
    folder = tiny.checkpoint(tmp_path, dtype=torch.bfloat16, initializer_range=0.02, **shape)
    ids = random_ids(2, 24, 151936)
    cut = qwen3.Lesion({(0, 31): torch.ones(128)}, {(1, 12287): 3.0})
    found = qwen3.load(folder, device).logits(ids, cut)
    torch.testing.assert_close(found, expected(folder, ids, device, lesion=cut), atol=1e-4, rtol=0)
    shutil.rmtree(folder)


@pytest.mark.slow
def test_smollm2_matches_transformers_in_prompts_and_logits():
    assert parity.main([tiny.SMOLLM2, "--device", "cpu"]) == 0
    folder, ids = qwen3.locate(tiny.SMOLLM2), random_ids(2, 64, 49152)
    exact = expected(folder, ids)
    torch.testing.assert_close(qwen3.load(folder).logits(ids), exact, atol=2e-4, rtol=0)
    ours = qwen3.load(folder, dtype=torch.bfloat16).logits(ids) - exact
    assert rms(ours) < 1.2 * rms(expected(folder, ids, dtype=torch.bfloat16) - exact)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's record of peak memory")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_loading_peaks_under_1_2_times_the_weights(dtype):
    script = f"""
import sys, torch, qwen3
def peak():
    return next(int(l.split()[1]) for l in open("/proc/self/status") if "VmHWM" in l) * 1024
before = peak()
model = qwen3.load(sys.argv[1], dtype=torch.{dtype})
print((peak() - before) / sum(w.nbytes for w in model.weights.values()))
"""
    command = [sys.executable, "-c", script, qwen3.locate(tiny.SMOLLM2)]
    assert 0.8 < float(subprocess.check_output(command, cwd=tiny.ROOT)) < 1.2
