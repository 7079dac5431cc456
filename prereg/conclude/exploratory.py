"""Checks that a referee will ask for. They are fixed before the freeze, and decide no verdict."""

from dataclasses import replace
from statistics import NormalDist

import numpy as np

from qwen_lesion import stats
from qwen_lesion.prereg.conclude import estimates, hypotheses
from qwen_lesion.prereg.conclude.estimates import Json, Problems
from qwen_lesion.prereg.measure.rows import Rows, Sample
from qwen_lesion.stats import Array


def analyse(sample: Sample, protocol: Json) -> Json:
    """Aggregates only, for whichever conditions the sample has."""
    tasks = {task: sample.task == task for task in np.unique(sample.task).tolist()}
    healthy, pool = sample.conditions["healthy"], Problems.once(np.arange(len(sample.task)))
    wider = None
    if "history_matched" in sample.conditions and len(sample.conditions["targeted"].correct) > 1:
        wider = widened(sample, hypotheses.figures(sample, protocol, observer_valid=True), protocol)
    return {
        "widened": wider,
        "conditions": {
            name: {task: _checks(sample, rows, items, protocol) for task, items in tasks.items()}
            for name, rows in sample.conditions.items()
        },
        "reliability": {
            name: {task: _reliability(rows, items, protocol) for task, items in tasks.items()}
            for name, rows in sample.conditions.items()
            if name in ("healthy", "targeted")
        },
        "letters": {
            name: _letters(sample, rows, tasks["language"])
            for name, rows in sample.conditions.items()
        },
        "probe_on_random": {  # a probe that flags these too may only detect damage
            name: _spread(estimates.probe_auroc(healthy, rows, pool)[:, 0])
            for name, rows in sample.conditions.items()
            if name in sample.matched
        },
    }


def widened(sample: Sample, figures: Json, protocol: Json) -> Json:
    """The figures' intervals, widened for having few lesions (docs/validation.md).

    A percentile bootstrap over m lesions takes (m − 1)/m of their variance and treats it as known.
    Each squared half-width gains what Student's t, with the full variance, would add to that part.
    """
    rule, lesions = protocol["bootstrap"], figures["lesions"]
    fixed = estimates.bootstrap(sample, {"bootstrap": rule | {"draws": 0}}, resample_lesions=False)
    drawn = stats.resample(np.zeros(lesions), rule["draws"], np.random.RandomState(rule["seed"]))
    members = fixed.members | dict.fromkeys(sample.conditions.keys() - sample.matched.keys(), drawn)
    lesions_only = hypotheses.effects(sample, replace(fixed, members=members), protocol["target"])
    z = NormalDist().inv_cdf((1 + rule["level"]) / 2)
    gain = student_t(rule["level"], lesions - 1) ** 2 * lesions / (lesions - 1) - z**2

    def widen(figure: Json | None, draws: Json | Array) -> Json | None:
        if figure is None or figure.get("low", 0) is None:
            return None
        if isinstance(draws, dict):
            nested = [key for key in draws if isinstance(draws[key], dict | np.ndarray)]
            return {key: widen(figure[key], draws[key]) for key in nested if key != "rank"}
        estimate, added = figure["estimate"], np.sqrt(gain * np.nanvar(draws))
        return {
            "estimate": estimate,
            "low": stats.number(estimate - np.hypot(estimate - figure["low"], added)),
            "high": stats.number(estimate + np.hypot(figure["high"] - estimate, added)),
        }

    return widen(figures, lesions_only) or {}


def student_t(level: float, freedom: int) -> float:
    """The two-sided critical value. With t = √n·tan θ, the density of θ goes as cos^(n−1) θ."""
    angles = np.linspace(0, np.pi / 2, 10_001)
    area = np.r_[0, np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))]
    return float(np.sqrt(freedom) * np.tan(np.interp(level, area / area[-1], angles)))


def _checks(sample: Sample, rows: Rows, items: Array, protocol: Json) -> Json:
    correct, confidence = rows.correct[:, items], rows.confidence[:, items]
    finished, well_formed = rows.finished[:, items], rows.well_formed[:, items]
    stratum = np.unique(sample.stratum[items], return_inverse=True)[1]
    accuracy, mass = correct.mean(1), stats.exact(rows.mass[:, items].mean(1, dtype=float))
    within = [_within_strata(*pair, stratum) for pair in zip(confidence, correct, strict=True)]
    # Both baselines are fitted to the answers that they predict, which flatters them a little.
    rates = [np.bincount(stratum, own) / np.bincount(stratum) for own in correct]
    stratum_only = [stats.auroc(r[stratum], own) for r, own in zip(rates, correct, strict=True)]
    return {
        "auroc_within_strata": _mean(np.array(within)),
        "auroc_stratum_only": _mean(np.array(stratum_only)),
        "brier": stats.number(stats.brier(confidence, correct)),
        "brier_base_rate": _mean(accuracy * (1 - accuracy)),
        "answers": {  # over all members
            "right": int(correct.sum()),
            "wrong": int((~correct & finished & well_formed).sum()),
            "malformed": int((~correct & finished & ~well_formed).sum()),
            "unfinished": int((~correct & ~finished).sum()),
        },
        "mass_per_member": mass.tolist(),
        "unreliable": bool((mass < protocol["r1"]["min_mass"]).any()),
    }


def _within_strata(confidence: Array, correct: Array, stratum: Array) -> Array:
    """The AUROC over those pairs of a right and a wrong answer that share a stratum."""
    pairs = np.bincount(stratum, correct) * np.bincount(stratum, ~correct)
    each = [stats.auroc(confidence[stratum == k], correct[stratum == k]) for k in range(len(pairs))]
    return estimates.average(np.array(each), pairs)


def _reliability(rows: Rows, items: Array, protocol: Json) -> list[Json]:
    """Rows of all members, binned by the bands that the confidence question offers."""
    bands = len(protocol["confidence"]["midpoints"])
    confidence, correct = rows.confidence[:, items], rows.correct[:, items]
    band = np.minimum(np.floor(confidence * bands), bands - 1)
    return [
        {
            "low": k / bands,
            "high": (k + 1) / bands,
            "n": int((band == k).sum()),
            "right": int(correct[band == k].sum()),
            "confidence": _mean(confidence[band == k]),
        }
        for k in range(bands)
    ]


def _letters(sample: Sample, rows: Rows, items: Array) -> Json:
    """How often the confidence letter is the right option's, beside the rate by chance."""
    right = np.char.endswith(sample.stratum[items].astype(str), "-B")
    letter = rows.bin[:, items]
    chance = np.mean(letter == 0) * np.mean(~right) + np.mean(letter == 1) * np.mean(right)
    return {"same": _mean(letter == right), "by_chance": stats.number(chance)}


def _spread(values: Array) -> Json:
    return {"mean": _mean(values), "per_member": list(map(stats.number, values))}


def _mean(values: Array) -> float | None:
    """The mean of the values that are defined."""
    return stats.number(stats.ratio(np.nansum(values, dtype=float), np.isfinite(values).sum()))
