"""A results.json as the report reads it, and which confidence each of its figures rests on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from qwen_lesion.report import Json
from qwen_lesion.report.words import NOT_EVALUATED, Estimate

TASKS = ("arithmetic", "facts", "language")
GATES = ("pilot", "R1", "R2", "L1", "L2")
RANDOM = ("random_heads", "random_neurons")
MATCHED = tuple(f"{name}_matched" for name in RANDOM)  # subsets, not conditions of their own
KINDS = {"sealed": "held-out items", "rehearsal": "public rehearsal items"}


@dataclass(frozen=True)
class Analysis:
    """What one set of items gave. Whatever a gate stop kept from running is empty."""

    items: str  # which they were, in words
    protocol: Json
    table: Json
    figures: Json
    checks: Json

    @property
    def target(self) -> str:
        return str(self.protocol["target"])

    @property
    def tasks(self) -> list[str]:
        """The target first."""
        return sorted(TASKS, key=lambda task: task != self.target)

    def masses(self, conditions: Sequence[str], tasks: Sequence[str]) -> list[float]:
        """The mean label mass of each member of these conditions, in each of these tasks."""
        tasks = TASKS if "pool" in tasks else tasks
        cells = (self.table[c][task] for c in conditions if c in self.table for task in tasks)
        return [mass for cell in cells for mass in cell["per_member"]["mass"]]

    def unreliable(self, conditions: Sequence[str], tasks: Sequence[str]) -> bool:
        return any(m < self.protocol["r1"]["min_mass"] for m in self.masses(conditions, tasks))

    def cell(self, condition: str, task: str, key: str) -> Estimate:
        if condition not in self.table:
            return Estimate(None, absent=NOT_EVALUATED)
        readouts = {name: [condition] for name in ("confidence", "auroc", "brier")}
        readouts["confidence_drop"] = ["healthy", condition]
        unreliable = self.unreliable(readouts.get(key, []), [task])
        return Estimate(self.table[condition][task][key], unreliable)

    def figure(self, *path: str) -> Estimate:
        if not self.figures:
            return Estimate(None, absent=NOT_EVALUATED)
        return Estimate(dig(self.figures, path), self.doubtful(path))

    def widened(self, *path: str) -> Estimate:
        return Estimate(dig(self.checks.get("widened"), path), self.doubtful(path))

    def doubtful(self, path: Sequence[str]) -> bool:
        """Whether the figure at this path rests on a confidence with too little label mass."""
        lesioned, others = ["healthy", "targeted"], self.tasks[1:]
        match path:
            case ["specificity", "index"]:
                return self.unreliable(lesioned, TASKS)
            case ["specificity", "target_confidence_drop"]:
                return self.unreliable(lesioned, [self.target])
            case ["specificity", "off_target_confidence_drop"]:
                return self.unreliable(lesioned, others)
            case ["awareness", task, "margin"]:
                return self.unreliable(["targeted", "answer_only"], [task])
            case ["observer", task, "margin"]:
                return self.unreliable(["history_matched", "observer"], [task])
            case ["awareness" | "observer", task, readout]:
                return self.unreliable([readout], [task])
            case ["repair", task, "confidence"]:
                return self.unreliable(["healthy", "repaired"], [task])
            case ["random", family, group, *rest]:
                readouts = ["healthy", f"{family}_matched" if group == "matched" else family]
                own, against = ([rest[1]], [rest[1]]) if rest[0] == "by_task" else (TASKS, others)
                contrast = rest[-1] == "contrast" and self.unreliable(lesioned, against)
                return contrast or self.unreliable(readouts, own)
        return False

    def metric_paths(self) -> dict[str, tuple[str, ...]]:
        return {
            "specificity_index": ("specificity", "index"),
            "awareness_margin": ("awareness", self.target, "margin"),
            "observer_margin": ("observer", self.target, "margin"),
            "probe_auroc": ("probe", "auroc"),
        }

    def metric(self, name: str) -> Estimate:
        """A headline figure. An unstable index is none (S34), nor is an invalid margin (S29)."""
        if self.figures:
            if name == "specificity_index" and not self.figures["specificity"]["stable"]:
                return Estimate(None, absent="unstable")
            if name == "observer_margin" and not self.figures["observer_valid"]:
                return Estimate(None, absent="invalid")
        return self.figure(*self.metric_paths()[name])


@dataclass(frozen=True)
class Result:
    data: Json

    def __getitem__(self, key: str) -> Any:
        return self.data[key]

    @property
    def main(self) -> Analysis:
        """The sealed or rehearsed evaluation."""
        items = KINDS.get(self["kind"], KINDS["sealed"])
        return self.analysis(items, self["table"], self["figures"], self.data.get("checks"))

    @property
    def second(self) -> Analysis | None:
        if not (found := self["second_family"]):
            return None
        checks = self["second_family_checks"]
        return replace(self.main, table=found["table"], figures=found, checks=checks)

    @property
    def dev(self) -> Analysis:
        found = self["development"]
        return self.analysis("dev items", found["table"], None, found["checks"])

    @property
    def shown(self) -> Analysis:
        """What plots, checks and examples use: after a stop, that is dev (S46)."""
        return self.dev if self["stopped_at"] else self.main

    def analysis(self, items: str, *parts: Json | None) -> Analysis:
        items += " (exploratory)" if self["exploratory"] else ""
        return Analysis(items, self["protocol"], *(part or {} for part in parts))

    @property
    def model(self) -> str:
        name = str(self["provenance"]["model"]["id"])
        return "A local model" if name == "(local folder)" else name

    @property
    def planted(self) -> bool:
        return self.model.startswith("planted/")

    @property
    def failed(self) -> list[str]:
        return [gate for gate in GATES if self["gates"][gate]["status"] == "failed"]

    @property
    def standing(self) -> str:
        """How much weight the result can bear, in a few words."""
        if self["stopped_at"]:
            return f"gate stop at {self['stopped_at']}" + ", exploratory" * bool(
                self["exploratory"]
            )
        return "exploratory" if self["exploratory"] else str(self["kind"])

    @property
    def lesions(self) -> list[Json]:
        """After a failed L1 these are the splits' best candidates."""
        return list(self["gates"]["L1"].get("lesions", []))

    @property
    def second_lesions(self) -> list[Json]:
        return list(self["gates"]["L1"].get("second_family", []))

    def place(self, family: str, component: int) -> tuple[int, int]:
        """A component's layer, and its index there."""
        return divmod(component, int(self["provenance"]["model"]["config"][family]))

    def predictions(self, family: str) -> list[tuple[float, float]]:
        """Each screened candidate's summed attribution, and the target accuracy that it cost."""
        splits = zip(self["phases"]["rank"]["splits"], self["gates"]["L1"]["splits"], strict=True)
        return [
            (sum(ranking[family]["target"][: found["size"]]), found["target_drop"])
            for ranking, split in splits
            for found in split["screened"]
            if found["family"] == family
        ]


def dig(tree: Any, path: Sequence[str]) -> Any:
    """What lies at the path, or None where it ends early."""
    for key in path:
        tree = tree.get(key) if tree else None
    return tree
