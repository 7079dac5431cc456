"""The published layout, the identities, and the arrays against transformers."""

import random
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from tokenizers import Tokenizer

from qwen_lesion.companions.patching import reference, summary
from qwen_lesion.companions.patching.summary import Samples
from qwen_lesion.tools import reference as usual
from tests.patching.conftest import TEXTS

S, D = 4, 48
CLOSE = {"rtol": 2e-3, "atol": 2e-3}
BEFORE = np.tri(S, k=-1, dtype=bool)  # m < p


def arrays(folder, name):
    return dict(np.load(folder / name.format("0.1M")))


def tensors(folder, name):
    return torch.load(folder / name.format("0.1M"), weights_only=True)


def diagonal(table):
    return table.diagonal(axis1=-2, axis2=-1)


@pytest.fixture(scope="module")
def backwards(model_folder):
    """The kept documents, from the end of the corpus."""
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    return [ids for text in TEXTS[::-1] if len(ids := tokenizer.encode(text).ids[:100]) >= 66]


@pytest.mark.parametrize(("name", "n", "c"), [("", 10, 3), ("_robust", 6, 3), ("_noise", 10, 10)])
def test_a_metrics_file_has_the_published_arrays_and_obeys_the_identities(done, name, n, c):
    a = arrays(done, f"metrics{name}_{{}}.npz")
    shapes = {
        "spread spread_no_massive donor_gap": ("float32", n, S),
        "sq sq_no_massive proj pull": ("float32", n, c, S, S),
        "attn_repair mlp_repair": ("float32", n, c, S, S - 1),
        "kl dloss": ("float32", n, c, S),
        "doc T token donor_doc donor_T": ("int64", n),
        "massive_dims": ("int64", 5),
        "ablations": ("str", c),
        "model dtype": ("str",),
    }
    found = {k: ("str" if v.dtype.kind == "U" else v.dtype.name, *v.shape) for k, v in a.items()}
    assert found == {key: shape for keys, shape in shapes.items() for key in keys.split()}
    sq, proj, pull, names = a["sq"], a["proj"], a["pull"], a["ablations"].tolist()

    assert not sq[..., BEFORE].any() and not proj[..., BEFORE].any()
    assert_allclose((pull - a["donor_gap"][:, None, None])[..., BEFORE], 0, atol=1e-3)
    assert not a["attn_repair"][..., BEFORE[:, :-1]].any()
    assert not a["mlp_repair"][..., BEFORE[:, :-1]].any()
    assert_allclose(diagonal(proj), diagonal(sq), **CLOSE)
    repaired = np.pad((a["attn_repair"] + a["mlp_repair"]).cumsum(3), [(0, 0)] * 3 + [(1, 0)])
    left = diagonal(sq)[..., None] - repaired
    assert_allclose(proj[..., ~BEFORE], left[..., ~BEFORE], rtol=2e-3, atol=0.05)
    assert names[:2] == ["mean", "resample"]
    assert_allclose(diagonal(sq[:, 0]), a["spread"], **CLOSE)
    assert_allclose(diagonal(sq[:, 1]), a["donor_gap"], **CLOSE)
    assert_allclose(diagonal(pull[:, 1]), 0, atol=1e-3)
    assert [bool(sq[:, k, 0].max() > 1e-6) for k in range(c)] == [x == "global" for x in names]
    assert (proj**2 <= sq * diagonal(sq)[..., None] * 1.001 + 1e-9).all()
    assert a["kl"].min() > -1e-9 and a["kl"][:, :, 1:].min() > 0
    assert (a["sq_no_massive"] <= sq).all() and (a["sq_no_massive"] < sq).any()

    s = Samples("0.1M", a)
    for condition in names:
        assert_allclose(diagonal(summary.retained(s, condition).pooled)[1:], 1, **CLOSE)
        assert_allclose(
            diagonal(summary.parallel(s, condition)), s.injected(condition)[..., 0], **CLOSE
        )
        assert summary.along(s, condition).final.pooled[-1] == pytest.approx(1)
    assert_allclose(diagonal(summary.disruption(s, "mean").pooled)[1:], 1, **CLOSE)


def test_both_kinds_of_noise_inject_as_much_and_grow_as_the_square(done):
    a, main = arrays(done, "metrics_noise_{}.npz"), arrays(done, "metrics_{}.npz")
    scales = ["0.25", "1", "4", "16"]
    added = [f"add_{kind}_x{s}" for kind in ("context", "random") for s in scales]
    assert a["ablations"].tolist() == ["mean", "resample", *added]
    assert all((a[key] == main[key]).all() for key in ("doc", "T", "donor_doc", "donor_T"))
    unit = diagonal(a["sq"])[:, 2:] / np.tile(np.array(scales, float) ** 2, 2)[:, None]
    assert_allclose(unit, unit[:, 1:2].repeat(8, 1), **CLOSE)


def test_the_samples_are_those_of_the_rule(done, backwards):
    kept, by_token = tensors(done, "means_{}.pt")["token_ids"].tolist(), {}
    for doc, ids in enumerate(backwards[:8]):
        for position in range(64, len(ids) - 1):
            if ids[position] in kept:
                by_token.setdefault(ids[position], []).append((doc, position, ids[position]))
    chance, expected = random.Random(0), []
    for sample in chance.sample([c for group in by_token.values() for c in group], 20):
        if len(expected) < 10 and (donor := chance.choice(by_token[sample[2]]))[0] != sample[0]:
            expected.append([*sample, *donor[:2]])
    a = arrays(done, "metrics_{}.npz")
    assert (
        np.array([a[k] for k in ("doc", "T", "token", "donor_doc", "donor_T")]).T.tolist()
        == expected
    )


def test_the_means_hold_whole_documents_up_to_the_target(done, backwards):
    found, tokens = tensors(done, "means_{}.pt"), []
    for ids in backwards[::-1]:
        tokens += ids[64:] * (len(tokens) < 400)
    counts = {t: tokens.count(t) for t in sorted(set(tokens)) if tokens.count(t) >= 8}
    assert dict(zip(found["token_ids"].tolist(), found["counts"].tolist(), strict=True)) == counts
    assert (found["means"].shape, found["global_mean"].shape) == ((S, len(counts), D), (S, D))
    assert (found["model"], found["dtype"]) == ("Tiny-0.1M", "float32")
    largest = found["means"].abs().flatten(0, 1).max(0).values.argsort(descending=True)
    assert arrays(done, "metrics_{}.npz")["massive_dims"].tolist() == largest[:5].tolist()
    low, high = (tensors(done, f"check_means_{{}}_{t}.pt") for t in ("bfloat16", "float32"))
    assert low.keys() == found.keys() and 0 < (low["means"] - high["means"]).abs().mean() < 0.2


def test_a_samples_numbers_match_transformers(done, backwards, model_folder):
    a, means = arrays(done, "metrics_noise_{}.npz"), tensors(done, "means_{}.pt")
    other, (doc, end, token) = usual.load(model_folder), (a[k][1] for k in ("doc", "T", "token"))
    ids, donor_ids = backwards[doc][: end + 1], backwards[a["donor_doc"][1]][: a["donor_T"][1] + 1]
    clean, donor = (reference.trace(other, each, -1, None) for each in (ids, donor_ids))
    mean = means["means"][:, means["token_ids"].tolist().index(token)]
    offset, seed = donor.residual - mean, int(1000 * doc + end)
    noise = torch.randn(S, D, generator=torch.Generator().manual_seed(seed))
    for p in range(1, S):
        injected = {
            0: mean[p] - clean.residual[p],
            1: mean[p] - clean.residual[p] + offset[p],  # resampling is the mean plus the context
            3: offset[p],
            8: 4 * noise[p] * offset[p].norm() / noise[p].norm(),
        }
        for c, u in injected.items():
            patched = reference.trace(other, ids, p, u.add)
            before, after = clean.logits.log_softmax(0), patched.logits.log_softmax(0)
            expected = {
                "sq": (patched.residual - clean.residual).norm(dim=1) ** 2,
                "pull": (
                    (patched.residual - donor.residual) * (clean.residual - donor.residual)
                ).sum(1),
                "attn_repair": -(patched.attention - clean.attention) @ u,
                "mlp_repair": -(patched.mlp - clean.mlp) @ u,
                "kl": torch.kl_div(after, before, log_target=True).sum(),
                "dloss": (before - after)[backwards[doc][end + 1]],
            }
            for key, value in expected.items():
                assert_allclose(a[key][1, c, p], value, rtol=2e-3, atol=0.01, err_msg=key)
    to_donor = torch.kl_div(donor.logits.log_softmax(0), before, log_target=True).sum()
    assert a["kl"][1, 1, -1] == pytest.approx(to_donor.item(), rel=1e-3)


def test_the_saved_activations_are_those_behind_the_metrics(done, backwards):
    acts, a = tensors(done, "acts_{}.pt"), arrays(done, "metrics_{}.npz")
    assert acts.keys() == {"ids", "clean", "patched", "doc", "T", "model", "ablations"}
    assert (acts["doc"], acts["T"]) == (a["doc"].tolist(), a["T"].tolist())
    assert acts["ablations"] == ["mean", "resample", "global"]
    for ids, doc, end in zip(acts["ids"], acts["doc"], acts["T"], strict=True):
        assert (ids.dtype, ids.tolist()) == (torch.int64, backwards[doc][: end + 2])
    assert (acts["clean"].shape, acts["patched"].shape) == ((10, S, D), (3, 3, 1 + S, S, D))
    assert {acts["clean"].dtype, acts["patched"].dtype} == {torch.bfloat16}
    delta = acts["patched"][:, :, 1:].float() - acts["clean"][:3, None, None]
    assert_allclose(delta.square().sum(-1), a["sq"][:3], rtol=0.05, atol=0.05)


def test_the_steering_vectors_and_rows_follow_their_rules(done, backwards, model_folder):
    v, a = tensors(done, "steer/vectors_{}.pt"), arrays(done, "steer/steer_{}.npz")
    means, other = tensors(done, "means_{}.pt"), usual.load(model_folder)
    kept = means["token_ids"].tolist()
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    on_tax = [ids for ids in backwards[::-1] if tokenizer.decode(ids).startswith("tax")]
    offsets = torch.stack(
        [
            reference.trace(other, ids[: end + 1], -1, None).residual
            - means["means"][:, kept.index(ids[end])]
            for ids in on_tax[:2]
            for end in range(64, len(ids))
            if ids[end] in kept
        ]
    )
    assert (v["topics"], v["docs"], v["min_mentions"]) == (["war", "tax"], [2, 2], 2)
    assert v["positions"][1] == len(offsets)
    assert_allclose(v["vectors"][1], offsets.mean(0), **CLOSE)
    assert_allclose(v["spread"][1], offsets.square().sum(2).mean(0), **CLOSE)

    assert (a["topic"].tolist(), a["on_topic"].tolist()) == (
        [0, 1, 0, 1, 0, 0, 1, 1],
        [False] * 4 + [True] * 4,
    )
    found = [re.match("war|tax|", tokenizer.decode(backwards[d]).lower())[0] for d in a["doc"]]
    assert found == [""] * 4 + ["war", "war", "tax", "tax"]
    assert [backwards[doc] for doc in a["doc"][6:]] == on_tax[:-3:-1]
    assert "ablations" not in a and a["conditions"][[0, -1]].tolist() == ["steer_x1", "random_x32"]
    assert (a["concept"].shape, a["vector_dot"].shape) == ((8, 12, S, S), (2, S, S))
    assert_allclose(diagonal(a["sq"][:, :6]), diagonal(a["sq"][:, 6:]), **CLOSE)
    for scale in a["scales"]:
        assert_allclose(diagonal(summary.uptake(Samples("", a), scale).pooled)[1:], 1, **CLOSE)

    ids, [space] = backwards[a["doc"][7]][: a["T"][7] + 1], tokenizer.encode(" ").ids
    steered = reference.trace(other, ids, 2, (8 * v["vectors"][1, 2]).add).logits.log_softmax(0)
    assert a["clean_topic_logp"][7] + a["dtopic"][7, 3, 2] == pytest.approx(
        steered[space].item(), abs=1e-3
    )
    assert (a["clean_topic_logp"][0], a["T"][0]) == (a["clean_topic_logp"][1], a["T"][1])  # once
