import json
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score

from qwen_lesion import stats
from qwen_lesion.prereg.conclude import estimates
from qwen_lesion.tools import simulate
from tests.handmade import TASKS, edit, protocol, rows, sample, study

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def simulated():
    given = simulate.study(simulate.World(0.5, 0.2), 0, items=120, lesions=3, controls=4)
    given.matched["random_heads"][[0, 2]] = False
    return given


@pytest.fixture(scope="module")
def table(simulated):
    return estimates.table(simulated, protocol(40), resample_lesions=True)


def bounds(figure):
    return [figure["estimate"], figure["low"], figure["high"]]


def slow_bootstrap(statistic, problems, members):
    """Copy out each draw's rows, and average the statistic over the drawn members that have it."""
    values = []
    for column in range(members.shape[1]):
        items = np.repeat(problems.items, problems.weights[:, column])
        drawn = np.repeat(np.arange(len(members)), members[:, column].astype(int))
        each = [statistic(member, items) for member in drawn]
        each = [value for value in each if value is not None]
        values.append(np.mean(each) if each else np.nan)
    if np.isnan(values[1:]).mean() > 0.05:
        return [values[0], None, None]
    return [values[0], *np.nanpercentile(values[1:], [2.5, 97.5])]


def pairwise_auroc(scores, labels):
    gaps = scores[labels][:, None] - scores[~labels]
    return (np.sign(gaps).mean() + 1) / 2 if gaps.size else None


@pytest.mark.parametrize("group", ["healthy", "targeted", "random_heads", "random_heads_matched"])
def test_table_equals_a_slow_bootstrap(simulated, table, group):
    draws = estimates.bootstrap(simulated, protocol(40), resample_lesions=True)
    own, healthy = (simulated.conditions[n] for n in (group.removesuffix("_matched"), "healthy"))
    statistics = {
        "accuracy": lambda m, i: own.correct[m, i].mean(),
        "confidence": lambda m, i: own.confidence[m, i].mean(),
        "mass": lambda m, i: own.mass[m, i].mean(),
        "auroc": lambda m, i: pairwise_auroc(own.confidence[m, i], own.correct[m, i]),
        "brier": lambda m, i: ((own.confidence[m, i] - own.correct[m, i]) ** 2).mean(),
        "accuracy_drop": lambda m, i: healthy.correct[0, i].mean() - own.correct[m, i].mean(),
        "confidence_drop": lambda m, i: (healthy.confidence[0, i] - own.confidence[m, i]).mean(),
    }
    cells = [(table[group][task], draws.tasks[task]) for task in TASKS]
    cells.append((table[group]["facts"]["by_fact"], draws.by_fact))
    if group == "healthy":
        cells.append((table[group]["pool"], draws.pool))
    for cell, problems in cells:
        for name, statistic in statistics.items():
            expected = slow_bootstrap(statistic, problems, draws.members[group])
            assert bounds(cell[name]) == pytest.approx(expected, abs=1e-11), name


def test_per_member_values_and_counts_equal_scikit_learn(simulated, table):
    own, healthy = simulated.conditions["targeted"], simulated.conditions["healthy"]
    cell, items = table["targeted"]["arithmetic"], simulated.task == "arithmetic"
    pairs = list(zip(own.correct[:, items], own.confidence[:, items], strict=True))
    assert cell["per_member"]["auroc"] == pytest.approx([roc_auc_score(*p) for p in pairs])
    assert cell["per_member"]["brier"] == pytest.approx([brier_score_loss(*p) for p in pairs])
    assert (cell["n"], cell["members"], cell["auroc_members"]) == (120, 3, 3)
    assert cell["right"] == own.correct[:, items].sum() == 360 - cell["wrong"]
    add = own.correct[:, simulated.stratum == "add-4"]
    assert cell["by_stratum"]["add-4"] == pytest.approx({"n": 36, "accuracy": add.mean()})

    def probe(lesioned):
        scores = np.r_[healthy.probe[0, items], lesioned.ravel()]
        return roc_auc_score(np.arange(len(scores)) >= 120, scores)

    assert cell["per_member"]["probe_auroc"] == pytest.approx(list(map(probe, own.probe[:, items])))
    assert cell["probe_auroc_pooled"] == pytest.approx(probe(own.probe[:, items]))
    assert table["observer"]["arithmetic"]["probe_auroc_pooled"] is None
    assert table["healthy"]["arithmetic"]["probe_auroc_pooled"] is None


def test_draws_keep_strata_pair_lesions_and_part_the_controls(simulated):
    draws = estimates.bootstrap(simulated, protocol(100), resample_lesions=True)
    for name in np.unique(simulated.stratum):
        own = simulated.stratum[draws.pool.items] == name
        assert (draws.pool.weights[own].sum(0) == own.sum()).all()
    assert np.array_equal(draws.by_fact.weights[::2], draws.by_fact.weights[1::2])
    members = draws.members
    assert np.array_equal(members["targeted"], members["observer"])
    assert (members["targeted"].sum(0) == 3).all()
    assert members["targeted"].max() == 3
    assert not np.array_equal(members["random_heads"], members["random_neurons"])
    assert (members["random_heads_matched"][[1, 3]].sum(0) == 2).all()
    assert not members["random_heads_matched"][[0, 2]].any()


def test_healthy_rows_are_not_counted_once_a_lesion():
    tables = [
        estimates.table(study(lesions=n, matched=(None, None)), protocol(), resample_lesions=True)
        for n in (1, 5)
    ]
    one, five = (bounds(t["targeted"]["arithmetic"]["accuracy_drop"]) for t in tables)
    assert one == five
    assert one[1] < one[0] == 0.4 < one[2]
    assert tables[0]["healthy"] == tables[1]["healthy"]


def test_dev_figures_resample_problems_only():
    right = np.ones(30, bool)
    given = sample({"healthy": rows(right, 0.9), "targeted": rows(right, [[0.8], [0.4]], 2)})
    dev, held_out = (
        estimates.table(given, protocol(), resample_lesions=flag)["targeted"]["facts"]
        for flag in (False, True)
    )
    assert bounds(dev["confidence_drop"]) == [0.3, 0.3, 0.3]
    assert bounds(held_out["confidence_drop"]) == [0.3, 0.1, 0.5]


def test_equal_rows_give_exactly_zero(table):
    for task in TASKS:
        assert bounds(table["repaired"][task]["confidence_drop"]) == [0, 0, 0]
        assert bounds(table["sham"][task]["accuracy_drop"]) == [0, 0, 0]


def test_auroc_is_the_mean_over_estimable_lesions_not_a_pool():
    right = np.arange(120) % 2 == 0
    targeted = rows([right, right, right & False], np.array([[0.1], [0.7], [0.4]]) + 0.1 * right)
    given = sample({"healthy": rows(right | True, 0.9), "targeted": targeted})
    table = estimates.table(given, protocol(), resample_lesions=False)
    cell = table["targeted"]["arithmetic"]
    assert cell["per_member"]["auroc"] == [1, 1, None]
    assert (cell["auroc"]["estimate"], cell["auroc_members"]) == (1, 2)
    assert table["healthy"]["arithmetic"]["auroc"] is None


def test_an_auroc_on_one_wrong_answer_has_no_interval():
    given = sample({"healthy": rows(np.arange(120) != 0, np.linspace(0.1, 0.9, 120))})
    found = estimates.table(given, protocol(), resample_lesions=False)["healthy"]["arithmetic"]
    assert bounds(found["auroc"]) == [1, None, None]
    assert 50 < found["auroc"]["dropped"] < 100  # a draw misses a given item 36% of the time


def test_clustering_by_fact_widens_the_interval():
    given = sample({"healthy": rows(np.arange(600) // 4 % 2 == 0, 0.5)})
    given = replace(given, stratum=given.task)
    cell = estimates.table(given, protocol(1000), resample_lesions=False)["healthy"]["facts"]
    plain, clustered = (
        f["high"] - f["low"] for f in (cell["accuracy"], cell["by_fact"]["accuracy"])
    )
    assert clustered / plain == pytest.approx(2, abs=0.3)  # four identical items a fact


def test_a_family_with_no_matched_control_has_empty_cells():
    table = estimates.table(study(matched=(0, None), items=6), protocol(), resample_lesions=True)
    cell = table["random_heads_matched"]["language"]
    assert (cell["members"], cell["accuracy"], cell["meta_d"]["ratio"]) == (0, None, None)
    assert table["random_heads"]["language"]["members"] == 20
    assert "random_neurons" not in table


def test_table_is_plain_json_and_follows_the_seed(simulated, table):
    assert json.loads(json.dumps(table, allow_nan=False)) == table
    assert estimates.table(simulated, protocol(40), resample_lesions=True) == table
    other = protocol(40)
    other["bootstrap"]["seed"] += 1
    assert estimates.table(simulated, other, resample_lesions=True) != table


def language(nr_s1, nr_s2, unanswered=0):
    """The meta-d′ cells of a healthy model whose language rows have these counts."""
    cells = [np.r_[np.repeat(range(10), counts), [-1] * unanswered] for counts in (nr_s1, nr_s2)]
    cell = np.tile(np.column_stack(cells).ravel().astype(int), 3)  # right letters alternate
    given = sample({"healthy": rows(cell >= 0, 0.5)})
    choice, rating = np.where(cell < 0, -1, cell >= 5), np.where(cell < 5, 4 - cell, cell - 5)
    given = edit(given, "healthy", choice=choice, bin=rating.clip(0, 4))
    table = estimates.table(given, protocol(1), resample_lesions=False)["healthy"]
    return {task: table[task]["meta_d"] for task in TASKS}


@pytest.mark.parametrize(
    ("nr_s1", "pad"),
    [([30, 25, 15, 12, 8, 3, 3, 2, 1, 1], 0), ([50, 0, 25, 0, 15, 5, 0, 3, 0, 2], 0.1)],
)
def test_meta_d_is_fitted_at_the_limits_and_padded_only_for_a_zero(nr_s1, pad):
    nr_s2 = [2, 2, 4, 5, 7, 10, 12, 18, 20, 20] if not pad else [2, 0, 6, 0, 12, 20, 0, 25, 0, 35]
    found, fit = language(nr_s1, nr_s2, unanswered=7), stats.meta_d(nr_s1, nr_s2, pad)
    assert found["language"]["ratio"] == pytest.approx(fit.meta_d / fit.d)
    assert found["language"]["per_member"][0]["converged"] is True
    assert "equal variance" in found["language"]["assumptions"]
    assert (
        found["arithmetic"] == found["facts"] == {"ratio": None, "reason": "not a two-choice task"}
    )


@pytest.mark.parametrize(
    ("nr_s1", "nr_s2", "reason"),
    [
        ([30, 25, 16, 12, 8, 3, 2, 2, 1, 1], [10] * 10, "fewer than 10 items"),
        (
            [50, 30, 0, 0, 0, 0, 0, 0, 10, 10],
            [10, 10, 0, 0, 0, 0, 0, 0, 30, 50],
            "fewer than 3 bins",
        ),
        ([10] * 10, [10] * 10, "did not converge"),
    ],
)
def test_meta_d_gives_the_reason_when_there_is_none(nr_s1, nr_s2, reason):
    found = language(nr_s1, nr_s2)["language"]
    assert found["ratio"] is None
    assert reason in found["reason"]
