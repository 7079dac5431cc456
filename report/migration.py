"""A result of format 1, as format 2 would hold it. Its file is never changed.

It has no ladder and gains none: `answer` is None, and its headline gives no answer. Every estimate
stays. What format 2 would not state is withdrawn, by the rules named below.
"""

import copy
import math
from statistics import NormalDist

from qwen_lesion.report import Json, words
from qwen_lesion.report.result import GATES, Analysis

MIN_CLASS = 10  # S48, as registered
NO_LADDER = "It was stored in format 1, which has no ladder of claims"


def upgrade(stored: Json) -> Json:
    absent = dict.fromkeys(("checks", "second_family_checks", "examples", "audit", "answer"))
    found: Json = absent | copy.deepcopy(stored)
    protocol, attempts = found["protocol"], found["gates"]["R1"].get("attempts", [])
    tasks = sorted({name.removesuffix("_answer") for one in attempts for name in one["mass"]})
    protocol["off_target"] = [task for task in tasks if task != protocol["target"]]
    protocol |= {"tasks": {}, "ladder": {"min_class": MIN_CLASS}}
    protocol["confidence"]["labels"] = list("ABCDE")
    for correction in found["corrections"]:
        correction["charged"] = [correction["phase"]]
    for example in found["development"]["examples"] if found["stopped_at"] else ():
        example["healthy_confidence"] = example.get("confidence")  # no lesion was applied
    for holder in (found, found["development"], found["second_family"] or {}):
        widen(holder.get("table") or {}, protocol["bootstrap"]["level"])
    failed = [gate for gate in GATES if found["gates"][gate]["status"] == "failed"]
    if found["figures"]:
        withdraw_metrics(found)
        withdraw_verdicts(found, failed)
    return found | {"headline": headline(found, failed)}


def widen(table: Json, level: float) -> None:
    """S48: Wilson's interval, for an accuracy whose draws all agreed."""
    z = NormalDist().inv_cdf((1 + level) / 2)
    for cell in (cell for by_task in table.values() for cell in by_task.values()):
        if (own := cell["accuracy"]) and own["low"] == own["high"]:
            n, right = cell["n"], own["estimate"] * cell["n"]
            reach = z * math.sqrt(right * (n - right) / n + z * z / 4)
            own["low"], own["high"] = (
                (right + z * z / 2 + d) / (n + z * z) for d in (-reach, reach)
            )
        if (own := (cell.get("by_fact") or {}).get("accuracy")) and own["low"] == own["high"]:
            own["low"] = own["high"] = None  # the number of facts was not stored


def withdraw_metrics(found: Json) -> None:
    """None may rest on no clear loss, a broken readout or few answers."""
    view = Analysis("", found["protocol"], found["table"], found["figures"], found["checks"])
    for name, path in view.metric_paths().items():
        own = view.figure(*path)
        if own.unreliable or not own.bounded:
            found["metrics"][name] = None
    losses = [view.figure("specificity", key) for key in ("target_accuracy_drop", "denominator")]
    if any(loss.side <= 0 for loss in losses):
        found["metrics"]["specificity_index"] = None


def withdraw_verdicts(found: Json, failed: list[str]) -> None:
    """S52: no hypothesis is judged after a failed gate, or if the target lost nothing."""
    parts = found["figures"]["specificity"]
    lost_nothing = parts["target_accuracy_drop"]["estimate"] <= 0
    if lost_nothing:
        parts |= {"index": None, "stable": False}
    if failed:
        status, reason = "untested", f"{failures(failed)}, so these figures test no hypothesis."
    elif lost_nothing:
        status, reason = "not_estimable", "The lesions cost the target nothing."
    else:
        return
    found["positive_result"] = verdict = {"status": status, "reason": reason}
    found["hypotheses"] = dict.fromkeys(found["hypotheses"], verdict)


def headline(found: Json, failed: list[str]) -> str:
    if gate := found["stopped_at"]:
        return (
            f"No answer, from development items only. The study stopped at the {gate} gate, "
            "before any held-out item was drawn."
        )
    if failed:
        return (
            f"No answer, from an exploratory run on public items. {failures(failed)}, and the run "
            "went on only to explore."
        )
    if found["kind"] == "sealed":
        return f"A sealed result with no answer of its own. {NO_LADDER}."
    return f"A rehearsal on public items, not a sealed result, with no answer. {NO_LADDER}."


def failures(failed: list[str]) -> str:
    return f"The {words.series(failed)} gate{'s' * (len(failed) > 1)} failed"
