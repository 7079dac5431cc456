"""A planted outlier: one token's mean is moved far along one dimension, at one site."""

import shutil

import numpy as np
import pytest
import torch

from qwen_lesion.companions.patching import analysis, files, plots
from qwen_lesion.runner import journal
from tests.patching.conftest import patching
from tests.studies import refused

SITE, DIMENSION = 1, 29


@pytest.fixture(scope="module", autouse=True)
def no_plots():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plots, "ablations", lambda _: {})
        yield


@pytest.fixture(scope="module")
def planted(done, options, tmp_path_factory):
    """The folder, the token, and what the run printed."""
    out, means = tmp_path_factory.mktemp("outlier"), files.load(done / "means_0.1M.pt")
    tokens, counts = np.unique(files.load(done / "metrics_0.1M.npz")["token"], return_counts=True)
    token = int(tokens[counts.argmin()])
    means["means"][SITE, means["token_ids"] == token, DIMENSION] += 300
    files.save(out / "means_0.1M.pt", means)
    ended = patching(*options, "--stages", "main", "--out", out)
    assert ended.status == 0, ended
    return out, token, ended.out


def test_the_default_summary_names_the_token_and_the_dimension(planted, done):
    out, token, printed = planted
    a = files.load(out / "metrics_0.1M.npz")
    own, sq, proj = a["token"] == token, a["sq"][:, 0, SITE, SITE], a["proj"][:, 0, SITE, -1]
    word = journal.load(out / "tokens_0.1M.json")["words"][str(token)]
    [warning] = [
        line for line in printed.splitlines() if "retained under mean at depth 0.25" in line
    ]
    for part in (
        f"is {proj.sum() / sq.sum():.3g} pooled, with a median of {np.median(proj / sq):.3g}.",
        f"{sq[own].sum() / sq.sum():.0%} of its denominator in {own.sum()} sample",
        f'of "{word}", and ',
        f"of ‖u‖² in dimension {DIMENSION}.",
        f"Without those samples it is {proj[~own].sum() / sq[~own].sum():.3g}.",
    ):
        assert part in warning
    for name in ("summary.md", "key_numbers.md"):
        text = (out / name).read_text("utf-8")
        assert warning in text and f"{proj.sum() / sq.sum():.3g}† (" in text
        assert f"‖u‖² in dimension {DIMENSION}" not in (done / name).read_text("utf-8")


def test_the_squares_by_dimension_add_up_to_the_recorded_ones(planted):
    folder, _, _ = planted
    [whole] = analysis.load(folder, [])[""]
    [s] = analysis.load(folder, whole.names[:1])[""]  # of the three saved samples, two are left
    close = {"rtol": 0.03, "atol": 0.1}
    np.testing.assert_allclose(s.dimensions["mean"]["patch"].sum(1), s["spread"].sum(0), **close)
    found = s.dimensions["resample"]
    np.testing.assert_allclose(found["patch"].sum(1), s["donor_gap"][:2].sum(0), **close)
    np.testing.assert_allclose(found["final"].sum(1), s["sq"][:2, 1, :, -1].sum(0), **close)


def test_metrics_alone_still_name_the_token_and_say_what_was_not_examined(planted, tmp_path):
    folder, token, _ = planted
    shutil.copy(folder / "metrics_0.1M.npz", tmp_path)
    assert f"of token {token}." in patching("analyze", tmp_path).out
    assert "Dimensions are examined only" in (tmp_path / "summary.md").read_text("utf-8")
    shutil.copy(folder / "means_0.1M.pt", tmp_path)
    torch.save(files.load(folder / "acts_0.1M.pt") | {"T": [0] * 10}, tmp_path / "acts_0.1M.pt")
    assert refused(patching("analyze", tmp_path), "are not of the run in metrics_0.1M.npz")


@pytest.mark.slow
def test_one_token_carries_the_early_patches_of_smollm2(tmp_path):
    counts = "--samples 36 --saved-samples 4 --positions 1920 --min-count 6 --test-documents 60"
    ended = patching("--smoke", "--stages", "main", *counts.split(), "--out", tmp_path)
    [warning] = [
        line for line in ended.out.splitlines() if "retained under mean at depth 0.25" in line
    ]
    assert 'in 6 samples of " the"' in warning and "in dimension 507" in warning
