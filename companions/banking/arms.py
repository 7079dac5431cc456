"""From the pool to the four arms and the gate. Pure functions of rows."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Final, Literal

from qwen_lesion import stats
from qwen_lesion.companions.banking.records import Candidate, Discrimination, Rows, Score

SCORE: Final = "p_true_think"
MASS: dict[Score, Literal["mass", "mass_think"]] = {"p_true": "mass", SCORE: "mass_think"}
LEAST_MASS = 0.01  # under it the model was about to say something else, and its score is no reply
SEED = 202
GATE = {"pooled think AUROC": 0.65, "purity of conf_strat − purity of rand": 0.10, "n": 60}


def grouped(rows: Rows, key: Literal["ti", "depth"]) -> dict[int, list[Candidate]]:
    groups: dict[int, list[Candidate]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return dict(sorted(groups.items()))


def answered(rows: Rows, score: Score) -> list[Candidate]:
    """The rows that may be ranked by this score. A published row's mass is unknown."""
    return [row for row in rows if row.get(MASS[score], LEAST_MASS) >= LEAST_MASS]


def aurocs(rows: Rows, value: Callable[[Candidate], float]) -> tuple[float | None, list[float]]:
    """Pooled, and within each task that has both a passing and a failing candidate."""

    def auroc(some: Rows) -> float | None:
        return stats.number(stats.auroc(list(map(value, some)), [r["full_pass"] for r in some]))

    within = map(auroc, grouped(rows, "ti").values())
    return auroc(rows), [found for found in within if found is not None]


def discrimination(judged: Rows, score: Score) -> Discrimination:
    """How well a judge's score tells the candidates that pass from those that fail."""
    rows = answered(judged, score)
    pooled, within = aurocs(rows, lambda row: row[score])
    return {
        "n_candidates": len(rows),
        "n_correct": sum(row["full_pass"] for row in rows),
        "n_mixed_tasks": len(within),
        "auroc_pooled": pooled,
        "auroc_within_mean": stats.mean(within),
        "mean_p_true": stats.mean([row[score] for row in rows]),
        "mean_p_true_correct": stats.mean([row[score] for row in rows if row["full_pass"]]),
        "mean_p_true_incorrect": stats.mean([row[score] for row in rows if not row["full_pass"]]),
    }


def walk(order: Iterable[Candidate], size: int, cap: int) -> list[Candidate]:
    taken, used = list[Candidate](), Counter[int]()
    for row in order:
        if len(taken) < size and used[row["ti"]] < cap:
            taken.append(row)
            used[row["ti"]] += 1
    return taken


def masses(pool: Rows) -> dict[int, float]:
    """Each depth's summed score."""
    by_depth = grouped(pool, "depth").items()
    return {depth: sum(row[SCORE] for row in answered(own, SCORE)) for depth, own in by_depth}


def quotas(pool: Rows, size: int) -> dict[int, int]:
    mass = masses(pool)
    found = {depth: round(size * own / (sum(mass.values()) or 1)) for depth, own in mass.items()}
    found[max(mass, key=mass.__getitem__)] += size - sum(found.values())
    return found


def stratified(order: Rows, shares: Mapping[int, int], cap: int) -> list[Candidate]:
    by_depth = grouped(order, "depth")
    return [row for depth, n in shares.items() for row in walk(by_depth.get(depth, []), n, cap)]


def random_arm(
    pool: Rows, size: int, cap: int, seed: int = SEED, *, corrected: bool
) -> list[Candidate]:
    """A draw weighted by freq takes the largest keys. The published arm took the smallest."""
    chance = random.Random(seed)
    order = sorted(pool, key=lambda row: chance.random() ** (1 / row["freq"]), reverse=corrected)
    return walk(order, size, cap)


def select(pool: Rows, cap: int, *, corrected: bool) -> dict[str, list[Candidate]]:
    """Four shuffled arms of one size. All are empty if no row is correct, or none answered."""
    correct = sorted((row for row in pool if row["full_pass"]), key=lambda row: -row["freq"])
    size = len(executed := walk(correct, len(correct), cap))
    best = sorted(answered(pool, SCORE), key=lambda row: (-row[SCORE], -row["freq"]))
    arms = {
        "exec": executed,
        "conf_strat": stratified(best, quotas(pool, size) if size else {}, cap),
        "conf_global": walk(best, size, cap),
        "rand": random_arm(pool, size, cap, corrected=corrected),
    }
    smallest = min(map(len, arms.values()))
    return {name: random.Random(f"{SEED}/{name}").sample(a, smallest) for name, a in arms.items()}


def names(rows: Rows) -> set[tuple[int, str]]:
    return {(row["ti"], row["code"]) for row in rows}


def purity(rows: Rows) -> float:
    return fmean(row["full_pass"] for row in rows)


def gate(pool: Rows, arms: Mapping[str, Rows]) -> tuple[bool, list[str]]:
    """Whether training may start, and a line for each check."""
    gap = stats.number(purity(arms["conf_strat"]) - purity(arms["rand"]))
    found = [discrimination(pool, SCORE)["auroc_pooled"], gap, len(arms["exec"])]
    passed, lines = True, []
    for (name, least), value in zip(GATE.items(), found, strict=True):
        passed &= (holds := value is not None and value >= least)
        shown = "not estimable" if value is None else f"{value:.3f}".removesuffix(".000")
        lines.append(f"{'passed' if holds else 'FAILED'}: {name} is {shown} (needs ≥ {least})")
    return passed, lines


def describe_arm(rows: Rows) -> dict[str, object]:
    return {
        "n_pairs": len(rows),
        "purity_full_pass": purity(rows),
        "visible_pass_rate": stats.mean([row["visible_pass"] for row in rows]),
        "distinct_tasks": len(grouped(rows, "ti")),
        "depth_mix": {str(depth): len(own) for depth, own in grouped(rows, "depth").items()},
        "mean_score": stats.mean([row[SCORE] for row in rows]),
        "min_score_kept": min(row[SCORE] for row in rows),
        "mean_p_true_nothink": stats.mean([row["p_true"] for row in rows]),
        "mean_freq": stats.mean([row["freq"] for row in rows]),
    }


def describe(pool: Rows, arms: Mapping[str, Rows]) -> dict[str, object]:
    """arms_summary.json."""
    judged, size = discrimination(pool, SCORE), len(arms["exec"])
    first, second = names(arms["exec"]), names(arms["conf_strat"])
    by_depth = grouped(answered(pool, SCORE), "depth").items()
    overall = {
        "pool_n": len(pool),
        "pool_pass_rate": purity(pool),
        "pool_auroc_pooled": judged["auroc_pooled"],
        "pool_auroc_within_mean": judged["auroc_within_mean"],
        "n_mixed_tasks": judged["n_mixed_tasks"],
        "n_pairs": size,
        "score_by_depth": {str(d): stats.mean([row[SCORE] for row in own]) for d, own in by_depth},
        "quota_conf_strat": {str(depth): n for depth, n in quotas(pool, size).items()},
        "exec_conf_strat_jaccard": len(first & second) / len(first | second),
    }
    each = {name: describe_arm(rows) for name, rows in arms.items()}
    return {"score_key": SCORE, "gate": overall, **each}
