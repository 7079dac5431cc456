"""What is folded away: the figures are the result's, and each carries its doubts."""

import re

import numpy as np
import pytest

from qwen_lesion.report import __main__ as command
from qwen_lesion.report import evidence, files
from qwen_lesion.report.result import Result
from qwen_lesion.report.sections import checks
from qwen_lesion.report.words import TOO_FEW
from tests import handmade, tiny
from tests.report.pages import aware, broken, digits, fold, line, lone, rows, screen, text

LADDER = "The figures behind the ladder"


def test_the_figures_behind_the_ladder_are_shown(evaluated):
    given = aware(remains=(0.8, 0.25))
    confidence = given.sample.conditions["targeted"].confidence + np.array([[0], [0.1]]) * (
        given.sample.task == "arithmetic"
    )
    data = evaluated(handmade.edit(given, "targeted", confidence=confidence), lone(overlap=0.75))
    shown, ladder = fold(text(data), LADDER), data["figures"]["ladder"]
    first, second = map(digits, ladder["per_lesion"])
    assert first != second
    assert line(shown, "| 1 | 1 head |").endswith(f"| {first} |")
    assert line(shown, "| 2 | 1 head |").endswith(f"| {second} |")
    for name, label in {"reversed": "Reversed scale", "third_person": "Third person"}.items():
        own = ladder[name]
        assert (
            f"| {label} | The lesions | {digits(own['drop'])} | {digits(own['share'])} |" in shown
        )
        assert data["phases"]["observer"]["readout_controls"][name]["reason"] in shown
    indices = [
        digits(own["specificity"]["index"]) for own in (ladder, data["second_family"]["ladder"])
    ]
    assert f"| Index | {' | '.join(indices)} |" in shown
    assert "overlap with the lesions is 75.0%" in shown


def test_a_share_of_no_drop_is_not_shown(evaluated):
    shown = fold(text(evaluated(rows(remains=(1.0, None)))), LADDER)
    assert "no clear drop to share" in line(shown, "| Reversed scale | The lesions")
    assert "| Third person | The lesions" not in shown


def test_the_contrast_at_equal_damage_is_shown(evaluated):
    data = evaluated()
    figure = {"estimate": 0.125, "low": 0.1, "high": 0.15, "dropped": 0}
    data["figures"]["random"]["random_heads"]["equal_damage"] |= {
        "contrast": figure,
        "extrapolated": True,
    }
    shown = fold(text(data), "Random controls").split("at equal damage")[1]
    assert line(shown, "| random heads |").endswith("| 0.125 [0.100, 0.150] | yes |")


def test_a_margin_on_few_answers_is_withheld_and_its_verdicts_are_qualified(evaluated, labels):
    data = evaluated(aware(lost=(87, 0, 0)))
    report, margin = text(data), data["figures"]["observer"]["arithmetic"]["margin"]
    assert data["metrics"]["observer_margin"] is None
    assert line(report, "| Observer margin |").startswith(f"| Observer margin | {TOO_FEW} |")
    assert f"| observer | arithmetic | 3, 3 of 100 |  |  | {TOO_FEW} |" in report
    quoting = [found for found in report.splitlines() if digits(margin) in found]
    assert quoting
    assert all(re.match(r"\| (H5|Positive result) \| .* on too few answers", q) for q in quoting)
    assert digits(margin) not in labels(data)["forest"]


def test_a_figure_that_the_result_withholds_is_not_brought_back(evaluated):
    data = evaluated(aware())
    data["metrics"]["specificity_index"] = None
    assert line(text(data), "| Specificity index").startswith("| Specificity index | withheld |")


def test_an_invalid_observer_gives_no_margin(evaluated):
    report = text(evaluated(aware(observer_valid=False)))
    assert line(report, "| Observer margin |").startswith("| Observer margin | invalid |")
    assert "| Observer margin within strata | invalid |" in report


@pytest.mark.parametrize(
    ("condition", "task", "marked"),
    [
        ("targeted", "arithmetic", {"H1", "H3", "Positive result"}),
        ("targeted", "facts", {"H1", "H2", "Positive result"}),
        ("healthy", "language", {"H1", "H2", "H4", "Positive result"}),
        ("answer_only", "arithmetic", {"H3"}),
        ("random_heads", "facts", {"H2"}),
        ("repaired", "language", {"H4"}),
        ("observer", "arithmetic", {"H5", "Positive result"}),
        ("history_matched", "facts", set()),
    ],
)
def test_low_mass_marks_just_the_verdicts_that_rest_on_it(evaluated, condition, task, marked):
    report = text(evaluated(broken(aware(), condition, task)))
    names = ["H1", "H2", "H3", "H4", "H5", "Positive result"]
    assert {name for name in names if "unreliable †" in line(report, f"| {name} |")} == marked


def test_a_broken_readout_never_passes_for_awareness(evaluated, labels):
    data = evaluated(broken(aware(), "targeted", "arithmetic"))
    report, figures, cell = text(data), data["figures"], data["table"]["targeted"]["arithmetic"]
    for figure in (
        figures["specificity"]["index"],
        figures["ladder"]["specificity"]["index"],
        figures["awareness"]["arithmetic"]["margin"],
        cell["confidence"],
        cell["brier"],
    ):
        places = [found for found in report.splitlines() if digits(figure) in found]
        places = [found for found in places if not found.startswith("| 2 | 1 head")]  # it is sound
        assert places
        assert all("†" in found for found in places), places
    assert f"{digits(cell['accuracy'])} †" not in report
    assert fold(report, "Examples").count(" † |") == len(data["examples"])
    marked = {name for name, written in labels(data).items() if "† unreliable" in written}
    assert marked == {"drops", "probe", "random", "reliability", "forest"}


def test_an_unmatched_controls_low_mass_leaves_the_matched_ones_alone(evaluated):
    given = broken(rows(), "random_heads", "facts")
    given.sample.matched["random_heads"][0] = False
    found = Result(evaluated(given)).main
    assert found.figure("random", "random_heads", "all", "contrast").unreliable
    assert found.figure("random", "random_heads", "equal_damage", "contrast").unreliable
    assert not evidence.unreliable(found, "H2")


def test_a_confirmation_rests_on_the_second_familys_readout(evaluated):
    report = text(evaluated(aware(), broken(lone(), "targeted", "arithmetic")))
    assert "**confirmed** unreliable †" in line(report, "| Positive result")
    assert "unreliable" not in line(report, "| H1")


def test_the_measured_error_rates_are_quoted(evaluated):
    coverage = files.read(command.COVERAGE) | {"answer": {"worst_false": 0.042}}
    coverage["metrics"]["specificity_index"] = {"registered": [0.5, 0.612], "widened": [0.7, 0.8]}
    report = text(evaluated(), coverage=coverage)
    assert re.search("50.0% to 61.2% .* 70.0% to 80.0%", line(report, "| Specificity index"))
    assert "a false answer in 4.2% of studies" in fold(report, LADDER)


def test_examples_show_healthy_and_lesioned_confidence(evaluated):
    data = evaluated()
    data["examples"][0] |= {"healthy_confidence": 0.875, "confidence": 0.125}
    shown = fold(text(data), "Examples")
    assert "| Accepted | Healthy confidence | Lesioned confidence |" in shown
    assert f"| {data['examples'][0]['accepted'][0]} | 0.875 | 0.125 |" in shown


def test_deviations_of_values_and_of_data_files_are_listed(evaluated):
    data = evaluated()
    assert "data files are the registered ones" in text(data)
    data["deviations"] += [
        {"key": "r2.min_auroc", "registered": 0.6, "used": 0.1},
        {"key": "data/facts.toml", "registered": "ab", "used": "cd"},
    ]
    report = text(data)
    assert "data files (data/facts.toml)" in screen(report)
    assert "| `r2.min_auroc` | `0.6` | `0.1` |" in report
    assert '| `data/facts.toml` | `"ab"` | `"cd"` |' in report.split("| Data file |")[1]
    assert "data files are the registered ones" not in report


def test_overlaps_count_components_of_one_family(explored):
    explored["gates"]["L1"]["lesions"] = [
        {"family": "heads", "components": [1, 2, 15]},
        {"family": "heads", "components": [2, 15, 4]},
        {"family": "neurons", "components": [2, 161]},
    ]
    explored["gates"]["L1"]["second_family"] = [{"family": "neurons", "components": [1, 2, 4]}]
    del explored["figures"]["ladder"]  # it has an index for each of the lesions that were run
    report = text(explored)
    assert "| 1 | 3 (1.00) | 2 (0.50) | 0 (0.00) |" in report
    assert "| 1 | 3 heads | L0H1, L0H2, L2H3 |" in report
    assert "| 3 | 2 neurons | L0N2, L2N1 |" in report
    assert "shares 1 of its 3 components" in report


def test_a_prediction_sums_its_own_splits_top_components(explored):
    for k, split in enumerate(explored["gates"]["L1"]["splits"]):
        explored["phases"]["rank"]["splits"][k]["heads"]["target"] = [4 + k, 2, 1]
        split["screened"] = [
            {"family": family, "size": 2, "target_drop": k / 2} for family in ("heads", "neurons")
        ]
    assert Result(explored).predictions("heads") == [(6, 0), (7, 0.5)]


def test_the_rank_correlation_is_scipys():
    stats = pytest.importorskip("scipy.stats")
    x, y = np.random.RandomState(0).randint(6, size=(2, 30)).tolist()
    assert checks.spearman(list(zip(x, y, strict=True))) == pytest.approx(stats.spearmanr(x, y)[0])
    assert checks.spearman([(1, 0), (2, 0)]) is None


def test_the_docs_name_every_key_of_the_results(explored):
    docs = (tiny.ROOT / "docs" / "report.md").read_text("utf-8")
    assert [key for key in explored if f"`{key}`" not in docs] == []


def test_repair_on_a_subset_is_shown_with_its_count_and_may_lack_a_stratum(evaluated):
    data = evaluated(aware())
    strata = data["table"]["repaired"]["facts"]["by_stratum"]
    lacking, fewer = strata
    del strata[lacking]
    strata[fewer] = {"n": 4, "accuracy": 0.75}
    assert "| not evaluated |" in line(text(data), f"| facts | {lacking} |")
    assert "| 0.750 (on 4) |" in line(text(data), f"| facts | {fewer} |")
