"""What a folder holds, finished or not, published or new, as the analysis reads it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

from qwen_lesion.companions.banking import arms, comparisons, tasks
from qwen_lesion.companions.banking.arms import Rows
from qwen_lesion.companions.banking.folder import EVAL, FIXED, POOL, SETTINGS, TRAIN, Folder
from qwen_lesion.companions.banking.settings import ARMS, CORRECTIONS, MODES, Settings
from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.runner import journal

MODELS = ("base", *ARMS)
CALIBRATIONS = {
    "": "fixed set, no-think judge",
    "_think": "fixed set, think judge",
    "_self": "own candidates, no-think judge",
    "_self_think": "own candidates, think judge",
}


@dataclass(frozen=True)
class Evidence:
    folder: Folder

    @cached_property
    def record(self) -> Json:
        """A folder without settings is the published one."""
        if self.folder.has(SETTINGS):
            return journal.load(self.folder.path / SETTINGS)
        return vars(Settings(uncorrected=CORRECTIONS)) | {"thinks": True, "published": True}

    @cached_property
    def tasks(self) -> tuple[Rows, Rows]:
        train, held = self.folder.read(TRAIN), self.folder.read(EVAL)
        tasks.require_no_leakage(train, held)
        return train, held

    @cached_property
    def pool(self) -> Rows:
        """Empty until the think judge has scored it."""
        rows = self.folder.read(POOL) if self.folder.has(POOL) else []
        return rows if all(row.get(arms.SCORE) is not None for row in rows) else []

    @cached_property
    def fixed(self) -> Rows:
        return self.folder.read(FIXED) if self.folder.has(FIXED) else []

    @cached_property
    def arms(self) -> dict[str, list[Json]]:
        """Selected again from the pool."""
        corrected = "rand" not in self.record["uncorrected"]
        return arms.select(self.pool, self.record["cap"], corrected=corrected)

    @cached_property
    def evals(self) -> comparisons.Evals:
        names = {f"{m}_{mode}": f"runs/eval_{m}_{mode}.json" for m, mode in product(MODELS, MODES)}
        found = {
            tag: self.folder.read(n)["records"] for tag, n in names.items() if self.folder.has(n)
        }
        for tag, records in found.items():
            if [r["depth"] for r in records] != [task["depth"] for task in self.tasks[1]]:
                raise Refusal(f"{names[tag]} does not have one record for each eval task")
        return found

    @cached_property
    def calibration(self) -> dict[str, dict[str, Json]]:
        """By kind and model; from the candidates' scores, where a file has them."""
        found: dict[str, dict[str, Json]] = {kind: {} for kind in CALIBRATIONS}
        for kind, model in product(CALIBRATIONS, MODELS):
            if self.folder.has(name := f"runs/calib{kind}_{model}.json"):
                found[kind][model] = stored = self.folder.read(name)
                if "candidates" in stored:
                    score = arms.SCORE if "think" in kind else "p_true"
                    stored |= arms.discrimination(stored.pop("candidates"), score)
        return found

    @cached_property
    def verdict(self) -> Json:
        """verdict.json."""
        summary = arms.describe(self.pool, self.arms) if self.arms["exec"] else None
        calibration = {f"calibration{kind}": found for kind, found in self.calibration.items()}
        return {"arms_summary": summary} | comparisons.compare(self.evals) | calibration

    def label(self, model: str) -> str:
        return (
            "rand (faulty)" if model == "rand" and "rand" in self.record["uncorrected"] else model
        )
