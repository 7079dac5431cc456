"""From the pool to the four arms and the gate (B13-B16, B23). Pure functions of rows."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean

from qwen_lesion import stats
from qwen_lesion.prereg import Json

Rows = Sequence[Json]
SCORE = "p_true_think"
SEED = 202
GATE = {"pooled think AUROC": 0.65, "purity of conf_strat − purity of rand": 0.10, "n": 60}


def mean(values: Iterable[float]) -> float | None:
    return fmean(found) if (found := list(values)) else None


def grouped(rows: Rows, key: str) -> dict[int, list[Json]]:
    groups: dict[int, list[Json]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return dict(sorted(groups.items()))


def discrimination(rows: Rows, score: str) -> Json:
    """B13, B21: how well a judge's score tells the candidates that pass from those that fail."""

    def auroc(some: Rows) -> float | None:
        return stats.number(stats.auroc([r[score] for r in some], [r["full_pass"] for r in some]))

    within = [found for own in grouped(rows, "ti").values() if (found := auroc(own)) is not None]
    return {
        "n_candidates": len(rows),
        "n_correct": sum(row["full_pass"] for row in rows),
        "n_mixed_tasks": len(within),
        "auroc_pooled": auroc(rows),
        "auroc_within_mean": mean(within),
        "mean_p_true": mean(row[score] for row in rows),
        "mean_p_true_correct": mean(row[score] for row in rows if row["full_pass"]),
        "mean_p_true_incorrect": mean(row[score] for row in rows if not row["full_pass"]),
    }


def walk(order: Iterable[Json], size: int, cap: int) -> list[Json]:
    taken, used = list[Json](), Counter[int]()
    for row in order:
        if len(taken) < size and used[row["ti"]] < cap:
            taken.append(row)
            used[row["ti"]] += 1
    return taken


def masses(pool: Rows) -> dict[int, float]:
    return {depth: sum(r[SCORE] for r in own) for depth, own in grouped(pool, "depth").items()}


def quotas(pool: Rows, size: int) -> dict[int, int]:
    mass = masses(pool)
    found = {depth: round(size * own / (sum(mass.values()) or 1)) for depth, own in mass.items()}
    found[max(mass, key=mass.__getitem__)] += size - sum(found.values())
    return found


def random_arm(pool: Rows, size: int, cap: int, seed: int = SEED, *, corrected: bool) -> list[Json]:
    """A draw weighted by freq takes the largest keys. The published arm took the smallest."""
    chance = random.Random(seed)
    order = sorted(pool, key=lambda row: chance.random() ** (1 / row["freq"]), reverse=corrected)
    return walk(order, size, cap)


def select(pool: Rows, cap: int, *, corrected: bool) -> dict[str, list[Json]]:
    """Four arms of one size, each shuffled. All are empty if no row is correct."""
    correct = sorted((row for row in pool if row["full_pass"]), key=lambda row: -row["freq"])
    size = len(executed := walk(correct, len(correct), cap))
    best = sorted(pool, key=lambda row: (-row[SCORE], -row["freq"]))
    by_depth = grouped(best, "depth")
    shares = quotas(pool, size).items() if size else ()
    arms = {
        "exec": executed,
        "conf_strat": [row for depth, n in shares for row in walk(by_depth[depth], n, cap)],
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
    """B16: whether training may start, and a line for each check."""
    gap = stats.number(purity(arms["conf_strat"]) - purity(arms["rand"]))
    found = [discrimination(pool, SCORE)["auroc_pooled"], gap, len(arms["exec"])]
    passed, lines = True, []
    for (name, least), value in zip(GATE.items(), found, strict=True):
        passed &= (holds := value is not None and value >= least)
        shown = "not estimable" if value is None else f"{value:.3f}".removesuffix(".000")
        lines.append(f"{'passed' if holds else 'FAILED'}: {name} is {shown} (needs ≥ {least})")
    return passed, lines


def describe(pool: Rows, arms: Mapping[str, Rows]) -> Json:
    """arms_summary.json."""

    def average(key: str) -> Callable[[Rows], float | None]:
        return lambda rows: mean(row[key] for row in rows)

    figures: dict[str, Callable[[Rows], object]] = {
        "n_pairs": len,
        "purity_full_pass": purity,
        "visible_pass_rate": average("visible_pass"),
        "distinct_tasks": lambda rows: len(grouped(rows, "ti")),
        "depth_mix": lambda rows: {str(d): len(own) for d, own in grouped(rows, "depth").items()},
        "mean_score": average(SCORE),
        "min_score_kept": lambda rows: min(row[SCORE] for row in rows),
        "mean_p_true_nothink": average("p_true"),
        "mean_freq": average("freq"),
    }
    judged, size = discrimination(pool, SCORE), len(arms["exec"])
    first, second = names(arms["exec"]), names(arms["conf_strat"])
    overall = {
        "pool_n": len(pool),
        "pool_pass_rate": purity(pool),
        "pool_auroc_pooled": judged["auroc_pooled"],
        "pool_auroc_within_mean": judged["auroc_within_mean"],
        "n_mixed_tasks": judged["n_mixed_tasks"],
        "n_pairs": size,
        "score_by_depth": {
            str(d): average(SCORE)(own) for d, own in grouped(pool, "depth").items()
        },
        "quota_conf_strat": {str(depth): n for depth, n in quotas(pool, size).items()},
        "exec_conf_strat_jaccard": len(first & second) / len(first | second),
    }
    each = {name: {key: f(rows) for key, f in figures.items()} for name, rows in arms.items()}
    return {"score_key": SCORE, "gate": overall, **each}
