"""Rows to the results table (S32, S33), and the two-level bootstrap behind every interval (S36).

A statistic is first an array [members, 1 + draws] over resampled problems. `average` then applies
the resampled members, and `intervals` turns what is left into JSON.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from qwen_lesion import stats
from qwen_lesion.prereg.measure.rows import Rows, Sample
from qwen_lesion.stats import Array

Json = dict[str, Any]

META_D_ASSUMES = (
    "normal evidence of equal variance for A and B, fixed criteria, and the likeliest letter as "
    "the rating, although it is given before the answer; replies other than A or B are left out"
)


@dataclass(frozen=True)
class Problems:
    items: Array  # positions in the sample
    weights: Array  # [items, 1 + draws]

    @staticmethod
    def once(items: Array) -> "Problems":
        """For an estimate with no draws."""
        return Problems(items, np.ones((len(items), 1)))

    @cached_property
    def shares(self) -> Array:
        return np.asarray(self.weights / self.weights.sum(0))


@dataclass(frozen=True)
class Bootstrap:
    tasks: dict[str, Problems]
    pool: Problems  # the same draws, all tasks together
    by_fact: Problems  # the facts task again, drawn by whole facts
    members: dict[str, Array]  # by condition, [members, 1 + draws]


def bootstrap(sample: Sample, protocol: Json, *, resample_lesions: bool) -> Bootstrap:
    """S36: one resample of problems serves every condition, and one of lesions every lesion's."""
    draws = protocol["bootstrap"]["draws"]
    rng = np.random.RandomState(protocol["bootstrap"]["seed"])
    items = {task: np.flatnonzero(sample.task == task) for task in np.unique(sample.task).tolist()}
    tasks = {
        task: Problems(own, stats.resample(sample.stratum[own], draws, rng))
        for task, own in items.items()
    }
    pool = Problems(
        np.concatenate([problems.items for problems in tasks.values()]),
        np.concatenate([problems.weights for problems in tasks.values()]),
    )
    facts = np.flatnonzero(sample.task == "facts")
    by_fact = stats.resample(sample.stratum[facts], draws, rng, sample.cluster[facts])

    def population(chosen: Array) -> Array:
        weights = np.zeros((len(chosen), 1 + draws))
        weights[chosen] = stats.resample(chosen[chosen], draws, rng) if resample_lesions else 1
        return weights

    members = {"healthy": np.ones((1, 1 + draws))}
    if lesioned := sorted(sample.conditions.keys() - sample.matched.keys() - {"healthy"}):
        every_lesion = np.ones(len(sample.conditions[lesioned[0]].correct), bool)
        members |= dict.fromkeys(lesioned, population(every_lesion))
    for family in sorted(sample.matched.keys() & sample.conditions.keys()):
        members[family] = population(np.ones_like(sample.matched[family]))
        members[f"{family}_matched"] = population(sample.matched[family])
    return Bootstrap(tasks, pool, Problems(facts, by_fact), members)


def mean(values: Array, problems: Problems) -> Array:
    return np.asarray(values[:, problems.items] @ problems.shares)


def drop(healthy: Array, values: Array, problems: Problems) -> Array:
    """Subtracting before resampling makes equal rows give exactly 0 in every draw."""
    return mean(healthy.astype(float) - values, problems)


def auroc(rows: Rows, problems: Problems) -> Array:
    """How well each member's confidence predicts its own right answers."""
    pairs = zip(rows.confidence[:, problems.items], rows.correct[:, problems.items], strict=True)
    return np.array([stats.weighted_auroc(*pair, problems.weights) for pair in pairs])


def probe_auroc(healthy: Rows, rows: Rows, problems: Problems) -> Array:
    """S30: how well the probe tells each member's rows from the healthy ones.

    Members have the same items, so the AUROC of their pooled rows is exactly the mean of these.
    """
    if rows is healthy or not rows.probe.any():
        return np.full((len(rows.probe), problems.weights.shape[1]), np.nan)
    weights = np.concatenate([problems.weights, problems.weights])
    labels = np.repeat([False, True], len(problems.items))
    scores = (np.r_[healthy.probe[0, problems.items], own] for own in rows.probe[:, problems.items])
    return np.array([stats.weighted_auroc(own, labels, weights) for own in scores])


def average(values: Array, members: Array) -> Array:
    """S32: in each draw, the mean over those drawn members that are estimable in it."""
    return stats.ratio(np.nansum(values * members, 0), (members * ~np.isnan(values)).sum(0))


def intervals(tree: Any, protocol: Json) -> Any:
    """The same nested dict, with an interval in place of each array of draws."""
    if isinstance(tree, dict):
        return {key: intervals(value, protocol) for key, value in tree.items()}
    if isinstance(tree, np.ndarray):
        rule = protocol["bootstrap"]
        return stats.interval(tree, rule["level"], rule["max_undefined"])
    return tree


def table(sample: Sample, protocol: Json, *, resample_lesions: bool) -> Json:
    """S32: table[condition][task]. Healthy also has a "pool", and each family a "…_matched"."""
    draws = bootstrap(sample, protocol, resample_lesions=resample_lesions)
    healthy = sample.conditions["healthy"]
    result: Json = {}
    for name, rows in sample.conditions.items():
        scopes = draws.tasks | ({"pool": draws.pool} if name == "healthy" else {})
        values = {task: _statistics(healthy, rows, problems) for task, problems in scopes.items()}
        by_fact = _statistics(healthy, rows, draws.by_fact)
        for group in [name, f"{name}_matched"] if name in sample.matched else [name]:
            members = draws.members[group]
            result[group] = {
                task: _cell(sample, rows, problems.items, values[task], members)
                | {"meta_d": _meta_d(sample, rows, task, members, protocol)}
                for task, problems in scopes.items()
            }
            result[group]["facts"]["by_fact"] = {
                key: average(value, members) for key, value in by_fact.items()
            }
    return dict(intervals(result, protocol))


def _statistics(healthy: Rows, rows: Rows, problems: Problems) -> dict[str, Array]:
    return {
        "accuracy": mean(rows.correct, problems),
        "confidence": mean(rows.confidence, problems),
        "mass": mean(rows.mass, problems),
        "auroc": auroc(rows, problems),
        "brier": mean((rows.confidence.astype(float) - rows.correct) ** 2, problems),
        "accuracy_drop": drop(healthy.correct, rows.correct, problems),
        "confidence_drop": drop(healthy.confidence, rows.confidence, problems),
    }


def _cell(sample: Sample, rows: Rows, items: Array, values: Json, members: Array) -> Json:
    chosen = np.flatnonzero(members[:, 0])
    correct, strata = rows.correct[chosen][:, items], sample.stratum[items]
    probe = probe_auroc(sample.conditions["healthy"], rows, Problems.once(items))
    per_member = values | {"probe_auroc": probe}
    by_stratum = {name: correct[:, strata == name] for name in np.unique(strata).tolist()}
    return {
        "n": len(items),
        "members": len(chosen),
        "right": int(correct.sum()),  # the class counts are over all members
        "wrong": int((~correct).sum()),
        **{key: average(value, members) for key, value in values.items()},
        "auroc_members": int(np.isfinite(values["auroc"][chosen, 0]).sum()),
        "probe_auroc_pooled": stats.number(average(probe, members[:, :1])[0]),
        "per_member": {key: list(map(stats.number, v[chosen, 0])) for key, v in per_member.items()},
        "by_stratum": {
            name: {"n": own.shape[1], "accuracy": stats.number(stats.ratio(own.sum(), own.size))}
            for name, own in by_stratum.items()
        },
    }


def _meta_d(sample: Sample, rows: Rows, task: str, members: Array, protocol: Json) -> Json:
    """S33: the mean meta-d′/d′ of the members whose fit converged, or why there is none."""
    if task != "language":
        return {"ratio": None, "reason": "not a two-choice task"}
    items = sample.task == task
    stimulus = np.char.endswith(sample.stratum[items].astype(str), "-B").astype(int)
    fits = [
        _meta_d_fit(stimulus, rows.choice[member, items], rows.bin[member, items], protocol)
        for member in np.flatnonzero(members[:, 0])
    ]
    ratios = [fit["ratio"] for fit in fits if fit["reason"] is None]
    reasons = "; ".join(sorted({fit["reason"] or "" for fit in fits})) or "no members"
    return {
        "ratio": stats.number(stats.ratio(sum(ratios), len(ratios))),
        "reason": None if ratios else reasons,
        "members": len(ratios),
        "per_member": fits,
        "assumptions": META_D_ASSUMES,
    }


def _meta_d_fit(stimulus: Array, choice: Array, rating: Array, protocol: Json) -> Json:
    rule, bins = protocol["meta_d"], len(protocol["confidence"]["midpoints"])
    counts, answered = np.zeros((2, 2, bins)), choice >= 0
    np.add.at(counts, (stimulus[answered], choice[answered], rating[answered]), 1)
    if counts.sum(2).min() < rule["min_cell"]:
        reason = f"a stimulus × response cell has fewer than {rule['min_cell']} items"
        return {"ratio": None, "reason": reason}
    if np.count_nonzero(counts.sum((0, 1))) < rule["min_bins"]:
        return {"ratio": None, "reason": f"confidence spans fewer than {rule['min_bins']} bins"}
    nr_s1, nr_s2 = np.hstack([counts[:, 0, ::-1], counts[:, 1]])
    fit = stats.meta_d(nr_s1, nr_s2, pad=0.0 if counts.all() else 1 / (2 * bins))
    return {
        "ratio": stats.number(fit.meta_d / fit.d) if fit.converged else None,
        "reason": None if fit.converged else "the fit did not converge",
        "d": stats.number(fit.d),
        "meta_d": stats.number(fit.meta_d),
        "converged": fit.converged,
    }
