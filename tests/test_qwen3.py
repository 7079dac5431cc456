import shutil
from dataclasses import replace

import pytest
import torch

from qwen_lesion import qwen3
from qwen_lesion.tools import parity, reference
from qwen_lesion.tools.bench import shapes
from tests import tiny
from tests.tiny import random_ids


def expected(folder, ids, device="cpu", dtype=torch.float32, lesion=None):
    return reference.logits(folder, ids, lesion, device=device, dtype=dtype)


def rms(x):
    return float(x.square().mean().sqrt())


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sham_and_repaired_logits_are_healthy_bit_for_bit(model_folder, device, cut, dtype):
    model, ids = qwen3.load(model_folder, device, dtype), random_ids(2, 20)
    healthy, fingerprint = model.logits(ids), model.fingerprint()
    assert torch.equal(model.logits(ids, replace(cut, sham=True)), healthy)
    assert not torch.equal(model.logits(ids, cut), healthy)
    assert torch.equal(model.logits(ids), healthy)
    assert model.fingerprint() == fingerprint
    model.weights["model.layers.1.mlp.down_proj.weight"][3, 3] += 1
    assert model.fingerprint() != fingerprint


def test_the_model_is_healthy_after_an_error_in_a_lesioned_pass(model_folder, cut, monkeypatch):
    model, ids = qwen3.load(model_folder), random_ids(1, 9)
    healthy = model.logits(ids)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(qwen3, "swiglu", lambda *_: 1 / 0)
        model.logits(ids, cut)
    assert torch.equal(model.logits(ids), healthy)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_strength_runs_from_the_healthy_bits_to_the_means_themselves(model_folder, cut, dtype):
    model, ids = qwen3.load(model_folder, dtype=dtype), random_ids(1, 20)

    def first_head(lesion):
        sites = []
        span = qwen3.Span(0, 0, ids[0].tolist())
        model.forward([span], qwen3.Cache(model, 1, 20), model.place(lesion), sites=sites)
        return sites[0][:20, 16:32]

    own, mean = first_head(None), cut.heads[0, 1].to(dtype)
    assert torch.equal(first_head(cut), mean.expand(20, 16))
    quarter = (0.75 * own.double() + 0.25 * mean).to(dtype)
    torch.testing.assert_close(first_head(replace(cut, strength=0.25)), quarter)
    assert torch.equal(model.logits(ids, replace(cut, strength=0)), model.logits(ids))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"heads": {site: torch.zeros(16)}}, "outside the model")
            for site in [(3, 0), (0, 6), (-1, 0), (0, 1.5), 7, "L0H1"]
        ),
        ({"heads": {(0, 0): 0.0}}, "16 finite values"),
        ({"heads": {(0, 0): torch.zeros(15), (0, 1): torch.zeros(17)}}, "16 finite values"),
        ({"neurons": {(0, 0): torch.nan}}, "1 finite values"),
        *(({"strength": strength}, "from 0 to 1") for strength in (-0.1, 50, torch.nan)),
        ({"sham": 0.5}, "strength="),
    ],
    ids=str,
)
def test_a_wrong_lesion_is_refused(model_folder, options, message):
    with pytest.raises(ValueError, match=message):
        qwen3.load(model_folder).logits(random_ids(1, 3), qwen3.Lesion(**options))


@pytest.mark.parametrize("ids", [[[1, -1]], [[300]], [1, 2], [[1.5]], [[True]], [[]]], ids=str)
def test_wrong_ids_are_refused(model_folder, ids):
    with pytest.raises(ValueError, match=r"token id|ids must be"):
        qwen3.load(model_folder).logits(torch.tensor(ids))


@pytest.mark.parametrize("dtype", [torch.int8, "bfloat16"])
def test_a_wrong_dtype_is_refused(model_folder, dtype):
    with pytest.raises(ValueError, match="dtype must be"):
        qwen3.load(model_folder, dtype=dtype)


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


@pytest.mark.parametrize("tied", [False, True])
def test_parity_checks_in_float32_a_model_that_does_not_fit_in_float32(tmp_path, monkeypatch, tied):
    shape = {"num_hidden_layers": 8, "tie_word_embeddings": tied}
    folder = tiny.byte_tokenizer(tiny.checkpoint(tmp_path, dtype=torch.bfloat16, **shape))
    stored = (folder / "model.safetensors").stat().st_size  # half of the size in float32
    weights = reference.load(folder, room=stored).parameters()
    assert 0 < sum(weight.nbytes for weight in weights if not weight.is_meta) <= stored
    monkeypatch.setattr(parity.machine, "memory", lambda on: 3 * stored)
    assert parity.main([str(folder), "--device", "cpu"]) == 0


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
