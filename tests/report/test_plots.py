"""What the plots draw is what the result stores, with its interval."""

import math
from itertools import pairwise

import pytest

from qwen_lesion.report import plots
from tests.report import pages
from tests.report.pages import interval


def segments(axes):
    return [found.get_xydata().tolist() for found in axes.lines]


def test_the_answer_plot_has_each_familys_fall_beside_each_rival(passed, figures):
    passed["protocol"]["verdict"]["own_rival"] = 0.4
    panels = figures(passed)["answer"].axes
    for name, axes in zip(("primary", "second"), panels, strict=True):
        family = passed["answer"]["families"][name]
        rivals = [family["rivals"][key]["fall"] for key in ("facts", "language", "expert fall")]
        named = zip(
            axes.get_yticklabels(), ("arithmetic", "facts", "language", "expert"), strict=True
        )
        assert all(word in label.get_text() for label, word in named)
        assert family["finding"] in axes.get_title("left")
        for row, own in enumerate([family["fall"], *rivals]):
            assert axes.patches[row].get_width() == own["estimate"]
            assert [[own["low"], row], [own["high"], row]] in segments(axes)
        dashed = [line.get_xdata()[0] for line in axes.lines if line.get_linestyle() == "--"]
        assert dashed == [sign * 0.4 * family["fall"]["estimate"] for sign in (1, -1)]


def test_any_answer_can_be_drawn_without_its_result(passed):
    plot = plots.answer.draw(passed["answer"], "sums", "A title")
    assert plot.png.startswith(b"\x89PNG")
    assert "sums" in plot.caption


def test_drops_and_probe_draw_both_intervals_of_each_mean(passed, figures):
    cell = passed["table"]["targeted"]["facts"]
    cell |= {"accuracy_drop": interval(0.2, 0.1, 0.3), "confidence_drop": interval(0.6, 0.5, 0.7)}
    passed["table"]["targeted"]["arithmetic"]["auroc"] = interval(0.7, 0.6, 0.8)
    passed["figures"]["probe"]["auroc"] = interval(0.9, 0.85, 0.95)
    drawn = figures(passed)
    facts, probe = segments(drawn["drops"].axes[1]), segments(drawn["probe"].axes[0])
    assert [[0.1, 0.6], [0.3, 0.6]] in facts
    assert [[0.2, 0.5], [0.2, 0.7]] in facts
    assert [[0.6, 0.9], [0.8, 0.9]] in probe
    assert [[0.7, 0.85], [0.7, 0.95]] in probe


def drawn_candidates(passed, figures, screened, confirmations, second=()):
    """In each panel, the (size, estimate, low, high) of every marker."""
    [split, *_] = passed["gates"]["L1"]["splits"]
    passed["gates"]["L1"] |= {"splits": [split], "second_family_attempts": list(second)}
    split |= {"screened": screened, "confirmations": confirmations}
    passed["protocol"]["splits"]["screen"], passed["protocol"]["items"]["dev"] = 10, 100
    return [
        [
            (2 ** round(math.log2(own[0][0])), own[0][1], bar[0][1], bar[1][1])
            for bar, own in pairwise(segments(axes))
            if len(own) == 1
        ]
        for axes in figures(passed)["sizes"].axes
    ]


def near(*markers):
    return [pytest.approx(own, abs=1e-4) for own in markers]


SHORT = {"family": "heads", "passed": False, "target_drop": 0.5}
WHOLE = SHORT | {"perplexity_ratio": interval(1.2, 1.1, 1.3), "off_target_drops": {"facts": -0.1}}
# Wilson's 95% intervals for 5 and 1 of 10, and for 50 of 100, worked out from the formula.
HALF, GAIN, HALF_OF_100 = (0.5, 0.2366, 0.7634), (-0.1, -0.4042, -0.0179), (0.5, 0.4038, 0.5962)


def test_a_candidate_is_drawn_with_just_the_figures_that_were_measured(passed, figures):
    screened = [SHORT | {"size": 1}, WHOLE | {"size": 4}]
    drops, fluency = drawn_candidates(passed, figures, screened, [])
    assert drops == near((1, *HALF), (4, *HALF), (4, *GAIN))
    assert fluency == near((4, 1.2, 1.1, 1.3))


@pytest.mark.parametrize("second_family", [False, True])
def test_a_figure_on_all_dev_items_replaces_the_screens(passed, figures, second_family):
    screened = [SHORT | {"size": 1}, WHOLE | {"size": 4, "target_drop": 0.9}]
    whole = [SHORT | {"size": 4}, WHOLE | {"size": 1, "family": "neurons"}]
    tried = ([], whole) if second_family else (whole, [])
    drops, fluency = drawn_candidates(passed, figures, screened, *tried)
    assert drops == near((1, *HALF), (4, *HALF_OF_100), (4, *GAIN))
    assert fluency == near((4, 1.2, 1.1, 1.3))


def test_every_plot_labels_its_axes_and_names_its_source(passed, figures):
    for name, figure in figures(passed).items():
        assert any(axes.get_xlabel() for axes in figure.axes), name
        first = figure.axes[0]
        rows = [label.get_text() for label in first.get_yticklabels()]
        assert first.get_ylabel() or all(map(str.isalpha, (row[0] for row in rows))), name
        assert "planted/aware (a planted control)" in pages.labels(figure), name
