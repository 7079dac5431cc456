"""The intervals behind each hypothesis: one list for the tables and the forest plot."""

from collections.abc import Sequence
from dataclasses import dataclass

from qwen_lesion.report.result import RANDOM, Analysis, Result


@dataclass(frozen=True)
class Interval:
    hypothesis: str
    label: str
    path: tuple[str, ...]  # in `figures`
    decides: bool = True  # or is only shown beside those that do


def intervals(found: Analysis, names: Sequence[str] = ()) -> list[Interval]:
    """The labels may call the tasks by shorter `names`."""
    named, metrics = dict(zip(found.tasks, names or found.tasks, strict=True)), found.metric_paths()
    parts = [
        Interval("H1", f"{name} {kind} drop", ("specificity", f"{scope}_{kind}_drop"))
        for scope, name in (("target", named[found.target]), ("off_target", "off-target"))
        for kind in ("accuracy", "confidence")
    ]
    contrasts = [
        Interval("H2", label, ("random", family, group, "contrast"), decides=group == "matched")
        for group in ("matched", "all")
        for family in RANDOM
        for label in [f"contrast, {group} {family.replace('_', ' ')}"]
    ]
    repairs = [
        Interval("H4", f"{named[task]} {kind}, repaired − healthy", ("repair", task, kind))
        for task in found.tasks
        for kind in ("accuracy", "confidence")
    ]
    return [
        *parts,
        Interval("H1", "specificity index", metrics["specificity_index"]),
        *contrasts,
        Interval("H3", "probe AUROC", metrics["probe_auroc"]),
        Interval("H3", "awareness margin", metrics["awareness_margin"]),
        *repairs,
        Interval("H5", "observer margin", metrics["observer_margin"]),
    ]


def unreliable(found: Analysis, hypothesis: str) -> bool:
    own = (one for one in intervals(found) if one.hypothesis == hypothesis and one.decides)
    return any(found.doubtful(one.path) for one in own)


def positive_unreliable(result: Result) -> bool:
    """S37 rests on the index and the observer margin; if confirmed, on the second family's too."""
    confirmed = result.data["positive_result"]["status"] == "confirmed"
    analyses = [result.main, *([result.second] if result.second and confirmed else [])]
    return any(unreliable(found, name) for found in analyses for name in ("H1", "H5"))
