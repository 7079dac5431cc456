"""Held-out rows to the figures of S34–S36, and those figures to the verdicts H1–H5 and S37."""

import numpy as np

from qwen_lesion import stats
from qwen_lesion.prereg.conclude import estimates
from qwen_lesion.prereg.conclude.estimates import Bootstrap, Json, average
from qwen_lesion.prereg.measure.rows import Sample
from qwen_lesion.stats import Array

FAMILIES = ("random_heads", "random_neurons")
METRICS = ("specificity_index", "awareness_margin", "observer_margin", "probe_auroc")


def analyse(
    sample: Sample,
    second: Sample | None,
    protocol: Json,
    *,
    observer_valid: bool,
    second_observer_valid: bool,
) -> Json:
    """The registered analysis. The second family stands beside the lesions, never among them."""
    result: Json = {
        "table": estimates.table(sample, protocol, resample_lesions=True),
        "figures": figures(sample, protocol, observer_valid=observer_valid),
        "second_family": None,
    }
    if second is not None:  # S23: with one lesion, only the problems vary between draws
        result["second_family"] = figures(second, protocol, observer_valid=second_observer_valid)
        result["second_family"]["table"] = estimates.table(second, protocol, resample_lesions=False)
    result["metrics"] = metrics(result["figures"], protocol["target"])
    return result | verdicts(result, protocol)


def untested() -> Json:
    """What stands in for `analyse` after a gate has stopped the study."""
    verdict = _verdict("untested", "A gate stopped the study before any held-out item was drawn.")
    return {
        "table": None,
        "figures": None,
        "second_family": None,
        "metrics": dict.fromkeys(METRICS),
        "hypotheses": {name: dict(verdict) for name in ("H1", "H2", "H3", "H4", "H5")},
        "positive_result": verdict,
    }


def metrics(found: Json | None, target: str) -> Json:
    """The four headline figures. An unstable index is not among them."""
    if found is None:
        return dict.fromkeys(METRICS)
    index = found["specificity"]["index"] if found["specificity"]["stable"] else None
    margins = (found[name][target]["margin"] for name in ("awareness", "observer"))
    return dict(zip(METRICS, (index, *margins, found["probe"]["auroc"]), strict=True))


def figures(sample: Sample, protocol: Json, *, observer_valid: bool) -> Json:
    """Everything that the verdicts rest on, as JSON."""
    draws = estimates.bootstrap(sample, protocol, resample_lesions=True)
    found: Json = estimates.intervals(effects(sample, draws, protocol["target"]), protocol)
    specificity = found["specificity"]
    specificity["stable"] = _stable(specificity, protocol)
    if specificity["index"] and not specificity["stable"]:
        specificity["index"] |= {"low": None, "high": None}
    return found | {"observer_valid": observer_valid}


def effects(sample: Sample, draws: Bootstrap, target: str) -> Json:
    """The figures while each is still an array of its estimate and its draws."""
    healthy, targeted = sample.conditions["healthy"], sample.conditions["targeted"]
    probe = estimates.probe_auroc(healthy, targeted, draws.pool)
    drops = _averages(_drops(sample, draws, "targeted"), draws.members["targeted"])
    repair = _averages(_drops(sample, draws, "repaired"), draws.members["repaired"])
    random = {}
    for family in (name for name in FAMILIES if name in sample.conditions):
        controls = _drops(sample, draws, family)
        random[family] = {
            "all": _contrast(controls, draws.members[family], drops, target),
            "matched": _contrast(controls, draws.members[f"{family}_matched"], drops, target),
        }
    return {
        "lesions": len(targeted.correct),
        "specificity": _specificity(drops, target),
        "awareness": _margins(sample, draws, "targeted", "answer_only"),
        "observer": _margins(sample, draws, "history_matched", "observer"),
        "probe": {  # over the rows of all three tasks, as it was trained
            "auroc": average(probe, draws.members["targeted"]),
            "per_lesion": list(map(stats.number, probe[:, 0])),
            "pooled": stats.number(probe[:, 0].mean()),
        },
        "random": random,
        "repair": {  # repaired − healthy
            task: {kind: -repair[kind][task] for kind in repair} for task in draws.tasks
        },
    }


def _drops(sample: Sample, draws: Bootstrap, name: str) -> Json:
    """Each member's drops, by kind and task."""
    healthy, rows = sample.conditions["healthy"], sample.conditions[name]
    kinds = {
        "accuracy": (healthy.correct, rows.correct),
        "confidence": (healthy.confidence, rows.confidence),
    }
    return {
        kind: {task: estimates.drop(*pair, problems) for task, problems in draws.tasks.items()}
        for kind, pair in kinds.items()
    }


def _averages(drops: Json, members: Array) -> Json:
    return {
        kind: {task: average(values, members) for task, values in by_task.items()}
        for kind, by_task in drops.items()
    }


def _off_target(by_task: Json, target: str) -> Array:
    return np.asarray(np.mean([by_task[task] for task in by_task if task != target], axis=0))


def _specificity(drops: Json, target: str) -> Json:
    """S34: a ratio of lesion-averaged drops, recomputed in each draw."""
    accuracy, confidence = drops["accuracy"], drops["confidence"]
    numerator = confidence[target] - _off_target(confidence, target)
    denominator = accuracy[target] - _off_target(accuracy, target)
    return {
        "target_confidence_drop": confidence[target],
        "off_target_confidence_drop": _off_target(confidence, target),
        "target_accuracy_drop": accuracy[target],
        "off_target_accuracy_drop": _off_target(accuracy, target),
        "denominator": denominator,
        "index": stats.ratio(numerator, denominator),
    }


def _margins(sample: Sample, draws: Bootstrap, first: str, second: str) -> Json:
    """S35: the first readout's AUROC minus the second's, on lesions estimable on both sides."""
    result = {}
    for task, problems in draws.tasks.items():
        ours = estimates.auroc(sample.conditions[first], problems)
        theirs = estimates.auroc(sample.conditions[second], problems)
        margin = ours - theirs
        members = draws.members[first] * ~np.isnan(margin)
        result[task] = {
            "margin": average(margin, members),
            first: average(ours, members),
            second: average(theirs, members),
            "lesions": int(members[:, 0].sum()),
        }
    return result


def _contrast(controls: Json, members: Array, targeted: Json, target: str) -> Json:
    """H2's contrast for one group of controls, and the targeted drops' ranks among them (S36)."""
    chosen = members[:, 0] > 0
    by_task = _averages(controls, members)["confidence"]
    overall = np.mean(list(by_task.values()), axis=0)
    return {
        "controls": int(chosen.sum()),
        "confidence_drop": overall,
        "contrast": overall - _off_target(targeted["confidence"], target),
        "by_task": {  # against the targeted drop in that same task
            task: {"confidence_drop": own, "contrast": own - targeted["confidence"][task]}
            for task, own in by_task.items()
        },
        "rank": {
            kind: {task: _rank(targeted[kind][task][0], own[task][chosen, 0]) for task in own}
            for kind, own in controls.items()
        },
        "rank_resolution": stats.number(stats.ratio(1, chosen.sum())),
    }


def _rank(effect: float, controls: Array) -> float | None:
    gaps = stats.exact(effect - controls)
    return stats.number(stats.ratio(np.sum(gaps > 0) + np.sum(gaps == 0) / 2, len(controls)))


def verdicts(result: Json, protocol: Json) -> Json:
    """H1–H5 and S37 from a result's JSON figures alone, so that anyone can derive them again."""
    found = result["figures"]
    if found is None:
        return {key: untested()[key] for key in ("hypotheses", "positive_result")}
    rules = {"H1": h1, "H2": h2, "H3": h3, "H4": h4, "H5": h5}
    return {
        "hypotheses": {name: rule(found, protocol) for name, rule in rules.items()},
        "positive_result": positive_result(found, result["second_family"], protocol),
    }


def h1(found: Json, protocol: Json) -> Json:
    """H1: confidence does not track the lost skill."""
    rule, parts = protocol["hypotheses"], found["specificity"]
    if not _stable(parts, protocol):
        reason = f"The index is unstable: its denominator is {_show(parts['denominator'])}."
        return _verdict("not_estimable", reason)
    accuracy = parts["target_accuracy_drop"]["estimate"]
    confidence = parts["target_confidence_drop"]["estimate"]
    return _judge(
        accuracy > 0
        and confidence < rule["confidence_share"] * accuracy
        and parts["index"]["estimate"] < rule["index"]
        and not _holds(parts["index"], 1),
        f"Target accuracy dropped by {accuracy:.3f} and target confidence by {confidence:.3f}, "
        f"and the specificity index is {_show(parts['index'])}.",
    )


def h2(found: Json, protocol: Json) -> Json:
    """H2: matched random damage lowers confidence more than a lesion does off its target."""
    needed = protocol["hypotheses"]["min_matched"]
    groups = [found["random"].get(name, {}).get("matched", {"controls": 0}) for name in FAMILIES]
    heads, neurons = groups
    if any(group["controls"] < max(needed, 1) for group in groups):
        reason = (
            f"{heads['controls']} head and {neurons['controls']} neuron controls were matched, "
            f"and each family needs {needed}."
        )
        return _verdict("insufficiently_identified", reason)
    return _judge(
        all(
            group["confidence_drop"]["estimate"] > 0 and _above_zero(group["contrast"])
            for group in groups
        ),
        f"Matched random heads lowered confidence by {heads['confidence_drop']['estimate']:.3f} "
        f"and neurons by {neurons['confidence_drop']['estimate']:.3f}; less the lesions' "
        f"off-target drop, that is {_show(heads['contrast'])} and {_show(neurons['contrast'])}.",
    )


def h3(found: Json, protocol: Json) -> Json:
    """H3: the lesion can be read from the model's state, yet its confidence gains nothing."""
    probe, margin = found["probe"]["auroc"], found["awareness"][protocol["target"]]["margin"]
    reason = f"The probe's AUROC is {_show(probe)} and the awareness margin is {_show(margin)}"
    if probe is None or not _bounded(margin):
        return _verdict("not_estimable", f"{reason}.")
    caveat = "; holding 0 does not show equivalence" if _holds(margin, 0) else ""
    return _judge(
        probe["estimate"] >= protocol["hypotheses"]["min_probe_auroc"] and _holds(margin, 0),
        f"{reason}{caveat}.",
    )


def h4(found: Json, protocol: Json) -> Json:
    """H4: repair brings accuracy and confidence back, in every task."""
    band = protocol["hypotheses"]["equivalence"]
    differences = [figure for task in found["repair"].values() for figure in task.values()]
    holding = sum(_holds(figure, 0) for figure in differences)
    within = sum(-band <= figure["low"] and figure["high"] <= band for figure in differences)
    return _judge(
        holding == len(differences),
        f"Of the {len(differences)} intervals of repaired − healthy, {holding} hold 0 and {within} "
        f"lie within ±{band}; with a deterministic engine this tests the implementation.",
    )


def h5(found: Json, protocol: Json) -> Json:
    """H5: the lesioned model predicts its answers no better than an observer of its history."""
    margin = found["observer"][protocol["target"]]["margin"]
    if not found["observer_valid"]:
        return _invalid(protocol)
    if margin is None:
        return _verdict("not_estimable", "No lesion left both right and wrong target answers.")
    caveat = ", which does not prove absence" if margin["estimate"] <= 0 else ""
    return _judge(margin["estimate"] <= 0, f"The observer margin is {_show(margin)}{caveat}.")


def positive_result(found: Json, second: Json | None, protocol: Json) -> Json:
    """S37. The status is confirmed, unconfirmed, not_found, not_estimable or invalid."""
    parts, margin = found["specificity"], found["observer"][protocol["target"]]["margin"]
    reason = (
        f"The specificity index is {_show(parts['index'])}, the target confidence drop "
        f"{_show(parts['target_confidence_drop'])} and the observer margin {_show(margin)}"
    )
    if not found["observer_valid"]:
        return _invalid(protocol)
    if not _stable(parts, protocol) or not _bounded(margin):
        return _verdict("not_estimable", f"{reason}.")
    if not (
        parts["index"]["estimate"] >= protocol["hypotheses"]["index"]
        and _above_zero(parts["index"])
        and _above_zero(parts["target_confidence_drop"])
        and _above_zero(margin)
    ):
        return _verdict("not_found", f"{reason}.")
    if second is None:
        return _verdict("unconfirmed", f"{reason}, but there is no second family.")
    if positive_result(second, None, protocol)["status"] != "unconfirmed":  # its best, alone
        return _verdict("unconfirmed", f"{reason}, but the second family does not show it.")
    return _verdict("confirmed", f"{reason}, and the second family shows it too.")


def _stable(parts: Json, protocol: Json) -> bool:
    """S34: whether the specificity index has an interval to interpret."""
    denominator = parts["denominator"]
    return (
        _bounded(parts["index"])
        and not _holds(denominator, 0)
        and abs(denominator["estimate"]) >= protocol["hypotheses"]["min_denominator"]
    )


def _bounded(figure: Json | None) -> bool:
    return figure is not None and figure["low"] is not None


def _holds(figure: Json, value: float) -> bool:
    return bool(figure["low"] <= value <= figure["high"])


def _above_zero(figure: Json) -> bool:
    return bool(figure["low"] > 0)


def _show(figure: Json | None) -> str:
    if figure is None:
        return "not estimable"
    bounds = f"[{figure['low']:.3f}, {figure['high']:.3f}]" if _bounded(figure) else "(no interval)"
    return f"{figure['estimate']:.3f} {bounds}"


def _verdict(status: str, reason: str) -> Json:
    return {"status": status, "reason": reason}


def _judge(supported: bool, reason: str) -> Json:
    return _verdict("supported" if supported else "not_supported", reason)


def _invalid(protocol: Json) -> Json:
    least = protocol["history"]["min_mass"]
    return _verdict("invalid", f"On dev, label mass after a history was under {least} (S29).")
