"""The metrics, on numbers small enough to check by eye."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from qwen_lesion.companions.patching import analysis, carriers, plots, summary, texts
from qwen_lesion.companions.patching.carriers import Few
from qwen_lesion.companions.patching.summary import Metric, Samples
from qwen_lesion.report import style

NAN = np.nan


@pytest.fixture
def s():
    """Two samples and three sites. Only a patch at site 1 has any effect of note."""
    sq, proj, repair = np.zeros((2, 3, 3)), np.zeros((2, 3, 3)), np.zeros((2, 3, 2))
    sq[:, 1, 1:], proj[:, 1, 1:], repair[:, 1, 1] = [[1, 2], [4, 1]], [[1, 1], [4, -2]], [0, 6]
    sq[:, 2, 2] = proj[:, 2, 2] = [4, 8]
    both = {"sq": sq, "proj": proj, "pull": sq + 1, "mlp_repair": repair}
    return Samples(
        "1B",
        {name: np.stack([table] * 3, axis=1) for name, table in both.items()}
        | {
            "ablations": np.array(["global", "resample", "mean"]),
            "spread": np.array([[0, 1, 4], [0, 4, 8]]),
            "donor_gap": np.array([[0, 1, 3], [0, 1, 7]]),
            "doc": np.array([5, 9]),
            "T": np.array([64, 70]),
        },
    )


def test_each_metric_is_a_ratio_of_means_and_undefined_cells_are_nan(s):
    def table(*middle, last=1):
        return [[NAN] * 3, [NAN, *middle], [NAN, NAN, last]]

    assert_allclose(summary.disruption(s, "mean").pooled, table(1, 3 / 12))
    assert_allclose(summary.disruption(s, "global").pooled[0], [NAN, 0, 0])
    assert_allclose(summary.retained(s, "mean").pooled, table(1, -1 / 5))
    assert_allclose(summary.along(s, "mean").final.pooled, [NAN, 2 / 3, 1])
    assert_allclose(summary.induced(s, "mean").pooled, table(NAN, 1 / 12, last=NAN))
    assert_allclose(summary.repair(s, "mean", "mlp").pooled, table(NAN, -6 / 5, last=NAN))
    assert_allclose(summary.pullback(s).final.pooled, [2 / 10, 5 / 10, 14 / 10])
    assert texts.half_depth(s) == "1.00 (1.00)"
    assert texts.half_depth(s.without([("1B", 9, 70)])) == "0.50 (0.50)"


def test_a_median_is_of_the_samples_own_ratios(s):
    assert_allclose(summary.disruption(s, "mean").final.median, [NAN, (2 / 4 + 1 / 8) / 2, 1])
    assert_allclose(summary.retained(s, "mean").final.median, [NAN, (1 / 1 - 2 / 4) / 2, 1])
    assert Metric.of(np.array([[1.0], [2], [90], [0]]), np.array([[1], [1], [9], [0]])).median == 2


def test_a_token_is_named_for_its_weight_and_not_for_being_common():
    tokens = np.array([7] * 12 + [8] * 2 + list(range(20, 26)))
    assert carriers.few(tokens, np.ones(20)) is None
    assert carriers.few(tokens, np.where(tokens == 8, 27, 1)) == Few([8], 54 / 72)
    assert carriers.few(tokens, np.where(tokens > 23, -12, 1)) == Few([24, 25], 24 / 42)
    assert carriers.few(tokens, np.zeros(20)) is None


def test_a_token_that_carries_the_rest_is_named_with_the_first():
    """As in SmolLM2-135M, where the figure without " " was still that of " the"."""
    tokens, amounts = np.arange(20), np.array([60, 22, *[1] * 18])
    found = carriers.few(tokens, amounts)
    assert found.ids == [0, 1] and found.share == pytest.approx(0.82)
    assert carriers.few(tokens, 3.0**tokens).ids == [19, 18, 17]

    sq = np.tile(amounts[:, None, None, None], (1, 1, 2, 2))
    proj = np.where(tokens < 2, 0, 0.25)[:, None, None, None] * sq
    s = Samples("", {"token": tokens, "ablations": np.array(["mean"]), "sq": sq, "proj": proj})
    named, (pooled, _, without) = carriers.followed(s, 1)
    assert (named.ids, pooled[1], without[1]) == ([0, 1], pytest.approx(0.045), 0.25)


def test_a_band_redraws_whole_documents():
    chance = np.random.default_rng(1)
    doc = chance.integers(30, size=200) * 3
    values, below = chance.normal(size=(200, 2)) + doc[:, None], chance.uniform(1, 2, 200)
    chance, curves = np.random.RandomState(0), []
    for _ in range(200):
        drawn = chance.choice(np.unique(doc), len(set(doc)))
        rows = np.concatenate([np.flatnonzero(doc == each) for each in drawn])
        curves.append(values[rows].mean(0) / below[rows].mean())
    expected = [values.mean(0) / below.mean(), *np.percentile(curves, [5, 95], axis=0)]
    assert_allclose(
        summary.band(Samples("", {"doc": doc}), Metric.of(values, below[:, None])), expected
    )


def test_a_band_is_undefined_where_its_curve_or_a_draw_is():
    curve = Metric.of(np.array([[NAN, 1, 2], [NAN, 1, 2]]), np.array([[1, 0, 1], [1, 1, 1]]))
    found = summary.band(Samples("", {"doc": np.arange(2)}), curve)
    assert_allclose(found.T, [[NAN] * 3, [2, NAN, NAN], [2, 2, 2]])


def test_every_curve_names_its_vertical_axis(done):
    runs = analysis.load(done, [])
    with style.context():
        figures = [plots.cross_size(runs[""]), plots.followed(*runs[""])]
        figures += (plots.noise(*runs["_noise"]) | plots.steering(*runs["_steer"])).values()
    curves = [axes for figure in figures for axes in figure.axes if axes.lines]
    assert curves
    for axes in curves:
        assert any(each.get_ylabel() for each in axes.get_shared_y_axes().get_siblings(axes))


def test_a_logarithmic_axis_is_labelled_with_plain_numbers():
    with style.context():
        figure, [axes] = style.panels(1, 1, 3)
        axes.plot([0.001, 10])
        plots.logarithmic(axes)
        style.png(figure)
    assert {"0.01", "1"} <= {label.get_text() for label in axes.get_yticklabels()}
