"""The paired evaluation: means, bootstrap, trichotomy and recovery."""

import math
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from qwen_lesion import stats
from qwen_lesion.companions.banking.records import Comparisons, Difference, Outcome, Recovery, Signs
from qwen_lesion.companions.banking.settings import ARMS
from qwen_lesion.stats import Array

Evals = Mapping[str, Sequence[Outcome]]  # by model_mode: a record for each eval task
DRAWS, EFFECT = 10_000, 0.10
METRICS = (  # the last was added after the published results were seen
    ("nothink", "greedy_full", ""),
    ("nothink", "cov_frac", ""),
    ("think", "cov_any", ""),
    ("think", "cov_frac", ""),
    ("think", "greedy_full", ".POSTHOC"),
)
PAIRS = (
    *((arm, "base") for arm in ARMS),
    ("conf_strat", "rand"),
    ("conf_strat", "exec"),
    ("conf_global", "conf_strat"),
)


def values(records: Sequence[Outcome], metric: str, depth: int | None = None) -> Array:
    def one(r: Outcome) -> float:
        metrics = {
            "greedy_full": r["greedy_full"],
            "cov_any": r["cov_full"] > 0,
            "cov_frac": r["cov_full"] / r["K"],
            "n_unique": r["n_unique"],
        }
        return float(metrics[metric])

    return np.array([one(record) for record in records if depth in (None, record["depth"])])


def depths(evals: Evals) -> list[int]:
    return sorted({record["depth"] for records in evals.values() for record in records})


def means(evals: Evals) -> dict[str, dict[str, dict[str, float]]]:
    keys = {
        "greedy@1": "greedy_full",
        "cov_any@K": "cov_any",
        "cov_frac": "cov_frac",
        "uniq": "n_unique",
    }
    return {
        tag: {
            f"d{depth}": {"n": len(values(records, "cov_any", depth))}
            | {key: float(values(records, metric, depth).mean()) for key, metric in keys.items()}
            for depth in depths(evals)
        }
        for tag, records in evals.items()
    }


def bounds(draws: Array) -> list[float]:
    return list(stats.exact(np.percentile(draws, [2.5, 97.5])).tolist())


def paired(difference: Array, chance: np.random.Generator) -> Difference:
    draws = stats.exact(
        difference[chance.integers(0, len(difference), (DRAWS, len(difference)))].mean(1)
    )
    mean = float(stats.exact(difference.mean()))
    return {"diff": mean, "ci": bounds(draws), "p_one_sided": float(np.mean(draws <= 0))}


def recovery(gained: Array, possible: Array, chance: np.random.Generator) -> Recovery:
    picks = chance.integers(0, len(gained), (DRAWS, len(gained)))
    above, below = gained[picks].mean(1), possible[picks].mean(1)
    valid = below > 1e-9
    if valid.mean() < 0.5:
        return {"point": None, "ci": None, "frac_valid": float(valid.mean())}
    point, ratios = stats.number(gained.mean() / possible.mean()), above[valid] / below[valid]
    return {"point": point, "ci": bounds(ratios), "frac_valid": float(valid.mean())}


def trichotomy(cell: Mapping[str, Difference]) -> str:
    if cell["conf_strat_vs_rand"]["ci"][0] <= 0:
        return "conf~rand"
    return "intermediate" if cell["conf_strat_vs_exec"]["ci"][1] < 0 else "conf~exec"


def sign_test(difference: Array) -> Signs:
    """Exact and one-sided. With a handful of changed tasks, the bootstrap's p is too small."""
    gained, lost = int(sum(difference > 0)), int(sum(difference < 0))
    tail = sum(math.comb(gained + lost, k) for k in range(gained, gained + lost + 1))
    return {"gained": gained, "lost": lost, "p": tail / 2 ** (gained + lost)}


def compare(evals: Evals) -> Comparisons:
    """One generator serves all cells in this order, which reproduces the published intervals."""
    chance = np.random.default_rng(0)
    found: Comparisons = {
        "eval": means(evals),
        "paired": {},
        "recovery": {},
        "trichotomy": {},
        "signs": {},
    }
    for (mode, metric, suffix), depth in product(METRICS, [*depths(evals), None]):
        name = f"{mode}.{metric}.{f'd{depth}' if depth else 'pooled'}{suffix}"
        tags = {model: f"{model}_{mode}" for model in ("base", *ARMS)}
        v = {m: values(evals[tag], metric, depth) for m, tag in tags.items() if tag in evals}
        cell = {f"{a}_vs_{b}": paired(v[a] - v[b], chance) for a, b in PAIRS if a in v and b in v}
        found["paired"] |= {name: cell} if cell else {}
        if len(cell) == len(PAIRS) and cell["exec_vs_base"]["diff"] >= EFFECT:
            possible = v["exec"] - v["base"]
            found["recovery"][name] = recovery(v["conf_strat"] - v["base"], possible, chance)
            found["trichotomy"][name], found["signs"][name] = trichotomy(cell), sign_test(possible)
    return found
