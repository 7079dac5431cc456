"""Tasks, extraction, the screen, arms and verdicts, on cases made here."""

import ast
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen_lesion.companions.banking import arms, candidates, comparisons, tasks

GOOD = "def transform(xs):\n    return xs\n"


def test_the_corrected_eval_set_has_no_repeat_and_falls_short_at_depth_1():
    train, held = tasks.schedule((20, 35, 35), (25, 25, 25), ())
    assert Counter(task["depth"] for task in held) == {1: 23, 2: 25, 3: 25}
    assert len(set(tasks.signatures(held))) == 73 and tasks.leakage(train, held) == 0
    assert (
        tasks.leakage(train, [{"target_ops": [*train[0]["target_ops"], "negate", "negate"]}]) == 1
    )
    assert len(tasks.STEPS) == 32 and tasks.probes(True)[24] == [9, -7, -1, -6, 6]
    assert tasks.signature(("unique_stable",), False) == tasks.signature((), False)
    assert tasks.signature(("unique_stable",)) != tasks.signature(())


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"```python\nx\n```</think>Here:\n```python\n{GOOD}```\n```python\ny\n```", GOOD),
        (f"Sure.\r\n```\r\n{GOOD}".replace(":\n", ":\r\n"), GOOD),
        (f"```{GOOD}```", GOOD),
        (f"x = 1\nimport re\n{GOOD}\nThat is it!\n", f"import re\n{GOOD}"),
        (f"{GOOD}    y = [1,", GOOD),
        ('def transform(xs):\n    """Nothing."""\n', None),
        ("def other(xs):\n    return xs", None),
        (f"{GOOD}</think>", None),
        ("def transform(xs):\n    return " + "(" * 999, None),
        ("", None),
    ],
)
def test_extraction(reply, expected):
    assert candidates.extract(reply) == expected


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from([GOOD, "```", "python", "\n", "    ", "\0", "'''", "(", "x"])))
def test_a_candidate_always_parses_and_is_its_own_candidate(pieces):
    if code := candidates.extract("".join(pieces)):
        assert ast.parse(code).body and ("```" in code or candidates.extract(code) == code)


def test_the_screen():
    bad = ["import os", "import re, numpy", "from . import re", "open('a')", "f(sys.argv)", "("]
    good = ["from collections.abc import Sized", "re.compile('a')", "os = input"]
    assert [code for code in bad + good if candidates.passes_screen(code)] == good


def row(ti, depth, score, right, freq=1):
    found = {"ti": ti, "depth": depth, "code": str(score), "freq": freq}
    return found | {"p_true_think": score, "full_pass": right}


def test_arms_keep_the_cap_shrink_together_and_read_no_grade():
    pool = [row(0, 1, 0.9 - i / 100, False) for i in range(9)]
    pool += [row(1 + i, 2, 0.1 + i / 100, i < 4, 1 + i) for i in range(6)]
    assert arms.quotas(pool, 4) == {1: 4, 2: 0}
    capped = arms.select(pool, 2, corrected=True)
    assert [len(arm) for arm in capped.values()] == [2] * 4
    chosen = arms.select(pool, 12, corrected=True)
    regraded = arms.select(
        [r | {"full_pass": i < 4} for i, r in enumerate(pool)], 12, corrected=True
    )
    assert [arms.names(chosen[a]) == arms.names(regraded[a]) for a in chosen] == [False] + [
        True
    ] * 3
    assert not arms.gate(pool, chosen)[0]
    assert "FAILED: pooled think AUROC is not estimable" in arms.gate(pool[:9], chosen)[1][0]


def test_a_score_without_mass_is_never_ranked():
    pool = [row(0, 1, score, score > 0.5) | {"mass_think": 0.3} for score in (0.2, 0.3, 0.6, 0.7)]
    silent = [
        row(1, 2, 0.99, False) | {"mass_think": 0.0001},
        row(0, 1, 0.98, False) | {"mass_think": 0},
    ]
    chosen = arms.select(pool + silent, 12, corrected=True)
    assert (
        arms.names(chosen["conf_global"])
        == arms.names(chosen["conf_strat"])
        == arms.names(pool[2:])
    )
    found = arms.discrimination(pool + silent, arms.SCORE)
    assert (found["n_candidates"], found["auroc_pooled"], found["auroc_within_mean"]) == (4, 1, 1)


def test_the_random_arm_is_weighted_by_frequency():
    pool = [row(0, 1, 0.1, False, freq=9), row(1, 1, 0.2, False)]
    for corrected, share in ((True, 0.9), (False, 0.1)):
        firsts = [
            arms.random_arm(pool, 1, 1, s, corrected=corrected) == pool[:1] for s in range(2000)
        ]
        assert np.mean(firsts) == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(
    ("solved", "verdict"), [(1, "conf~rand"), (10, "intermediate"), (19, "conf~exec")]
)
def test_the_trichotomy(solved, verdict):
    counts = {"base": 0, "exec": 20, "conf_strat": solved, "conf_global": 0, "rand": 0}
    evals = {
        f"{model}_nothink": [
            {"depth": 1, "K": 4, "greedy_full": i < n, "cov_full": 0, "n_unique": 1}
            for i in range(25)
        ]
        for model, n in counts.items()
    }
    found, cells = (
        comparisons.compare(evals),
        ["nothink.greedy_full.d1", "nothink.greedy_full.pooled"],
    )
    assert found["trichotomy"] == dict.fromkeys(cells, verdict)
    assert found["recovery"][cells[0]]["point"] == solved / 20


def test_recovery_gives_no_ratio_from_few_valid_draws():
    found = comparisons.recovery(np.ones(3), np.array([1, -0.5, -0.5]), np.random.default_rng(0))
    assert (found["point"], found["frac_valid"]) == (None, pytest.approx(7 / 27, abs=0.02))
