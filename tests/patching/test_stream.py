"""The cached, batched run and the means, against transformers with hooks."""

import numpy as np
import pytest
import torch

from qwen_lesion import qwen3
from qwen_lesion.companions.patching import bench, files, means, reference, stream
from qwen_lesion.companions.patching.plan import Counted
from qwen_lesion.models import families
from qwen_lesion.tools import reference as usual
from tests import studies, tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_patched_row_matches_a_full_pass_with_hooks(tmp_path, device, family):
    folder = tiny.checkpoint(tmp_path, family=family)
    model, other = qwen3.load(folder, device), usual.load(folder, device)
    chance = torch.Generator().manual_seed(0)
    ids, add = (
        torch.randint(300, (70,), generator=chance).tolist(),
        torch.randn(2, 4, 48).to(device),
    )
    clean, patched = stream.patch(model, ids, torch.tensor([0.0, 1.0], device=device), add)
    close = {"atol": 2e-4, "rtol": 1e-4}
    expected = reference.trace(other, ids, -1, None)
    torch.testing.assert_close(vars(clean), vars(expected), **close)
    torch.testing.assert_close(stream.last_residual(model, ids), expected.residual, **close)
    for site in range(4):
        for c, change in enumerate([add[0, site].type_as, add[1, site].add]):
            found = {name: part[c, site] for name, part in vars(patched).items()}
            expected = reference.trace(other, ids, site, change)
            torch.testing.assert_close(found, vars(expected), **close)


def test_every_family_is_among_those_tested():
    assert tiny.FAMILIES.keys() == families.FAMILIES.keys()


def test_the_means_match_transformers_and_ignore_the_batch(model_folder, tmp_path, monkeypatch):
    chance, other = np.random.default_rng(0), usual.load(model_folder)
    documents = [chance.integers(9, size=size) for size in (66, 90, 75, 90, 81)]
    tokens = np.concatenate([ids[64:] for ids in documents])
    counted = Counted(documents, 5, np.array([2, 7]), np.array([sum(tokens == t) for t in (2, 7)]))
    found = []
    for size in (1, 3):
        monkeypatch.setitem(means.DOCUMENTS, "cpu", size)
        means.compute(qwen3.load(model_folder), counted, path := tmp_path / f"{size}.pt", {})
        found.append(files.load(path))
    torch.testing.assert_close(*found, atol=0, rtol=0)

    states = torch.stack(
        [
            reference.trace(other, ids[: end + 1].tolist(), -1, None).residual
            for ids in documents
            for end in range(64, len(ids))
        ]
    )
    expected = torch.stack([states[tokens == t].mean(0) for t in (2, 7)], dim=1)
    torch.testing.assert_close(found[0]["means"], expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(found[0]["global_mean"], states.mean(0), atol=1e-4, rtol=1e-4)


def test_the_benchmark_agrees_with_both_loops():
    ended = studies.call(bench, "--model", "tiny", "--context", "20", "--device", "cpu")
    assert ended.status == 0 and "speedup_over_cached_loop" in ended.out
