"""What a folder holds, finished or not, published or new, as the analysis reads it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

from qwen_lesion.companions.banking import arms, comparisons, lora, tasks
from qwen_lesion.companions.banking.folder import EVAL, FIXED, POOL, SETTINGS, TRAIN, Folder
from qwen_lesion.companions.banking.records import (
    Candidate,
    Comparisons,
    Discrimination,
    Rows,
    Score,
    Tasks,
)
from qwen_lesion.companions.banking.settings import ARMS, MODES, PUBLISHED, Record, Settings
from qwen_lesion.prereg import Refusal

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

    def __post_init__(self) -> None:
        if self.folder.path.is_file():
            raise Refusal(f"{self.folder.path} is a file: unpack it, and give the folder")
        if absent := [name for name in (TRAIN, EVAL) if not self.folder.has(name)]:
            raise Refusal(
                f"{self.folder.path} has no {' and no '.join(absent)}: give a run's folder, or "
                "the published experiments/qwen35_4b_verifier_free_banking"
            )

    @property
    def published(self) -> bool:
        return not self.folder.has(SETTINGS)

    @cached_property
    def record(self) -> Record:
        return PUBLISHED if self.published else Record.read(self.folder.path / SETTINGS)

    @property
    def settings(self) -> Settings:
        return self.record.settings

    @cached_property
    def missing(self) -> list[str]:
        """The files of a finished run that the analysis would read, and cannot."""
        s = self.settings
        needed = [
            POOL,
            *(f"data/train_{arm}.jsonl" for arm in ARMS),
            *(f"runs/eval_{m}_{mode}.json" for m, mode in product(s.models, s.modes)),
            FIXED,
            *(f"runs/calib{kind}_{model}.json" for kind, model in s.calibrations),
        ]
        absent = [name for name in needed if not self.folder.has(name)]
        if POOL not in absent and not self.scored:
            absent.insert(0, f"the think judge's scores in {POOL}")
        return [name.removesuffix(".gz") for name in absent] if self.published else absent

    @cached_property
    def tasks(self) -> tuple[Tasks, Tasks]:
        train, held = self.folder.read(TRAIN), self.folder.read(EVAL)
        tasks.require_no_leakage(train, held)
        return train, held

    @cached_property
    def harvest(self) -> Rows:
        """The pool's rows, scored or not."""
        return self.folder.read(POOL) if self.folder.has(POOL) else []

    @property
    def scored(self) -> bool:
        return all(row.get(arms.SCORE) is not None for row in self.harvest)

    @cached_property
    def pool(self) -> Rows:
        """Empty until the think judge has scored it."""
        return self.harvest if self.scored else []

    @cached_property
    def fixed(self) -> Rows:
        return self.folder.read(FIXED) if self.folder.has(FIXED) else []

    @cached_property
    def arms(self) -> dict[str, list[Candidate]]:
        """Selected again from the pool."""
        corrected = "rand" not in self.settings.uncorrected
        return arms.select(self.pool, self.settings.cap, corrected=corrected)

    def stored_arm(self, arm: str) -> set[tuple[int | None, str]] | None:
        """Its (task, code) pairs. A published row gives its prompt in place of its task's index."""
        if not self.folder.has(name := f"data/train_{arm}.jsonl"):
            return None
        shown = list(map(tasks.shown, self.tasks[0]))

        def index(prompt: str) -> int | None:
            return next((ti for ti, examples in enumerate(shown) if examples in prompt), None)

        rows = self.folder.read(name)
        return {(row["ti"] if "ti" in row else index(row["prompt"]), row["code"]) for row in rows}

    @cached_property
    def untrained(self) -> list[str]:
        """The arms whose adapter changes nothing."""
        return [arm for arm in ARMS if lora.is_zero(self.folder.path / "adapters" / arm)]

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
    def compared(self) -> Comparisons:
        return comparisons.compare(self.evals)

    @cached_property
    def judged(self) -> dict[tuple[str, str], Rows]:
        """By kind and model, the candidates that were judged. The published files hold none."""
        names = {key: "runs/calib{}_{}.json".format(*key) for key in product(CALIBRATIONS, MODELS)}
        return {
            key: self.folder.read(name).get("candidates", [])
            for key, name in names.items()
            if self.folder.has(name)
        }

    @cached_property
    def calibration(self) -> dict[str, dict[str, Discrimination]]:
        """By kind and model; from the candidates' scores, where a file has them."""
        found: dict[str, dict[str, Discrimination]] = {kind: {} for kind in CALIBRATIONS}
        for (kind, model), rows in self.judged.items():
            stored = self.folder.read(f"runs/calib{kind}_{model}.json")
            stored.pop("candidates", None)
            if rows:
                stored |= arms.discrimination(rows, score_of(kind))
            found[kind][model] = stored
        return found

    @cached_property
    def verdict(self) -> dict[str, object]:
        """verdict.json."""
        summary = arms.describe(self.pool, self.arms) if self.arms["exec"] else None
        calibration = {f"calibration{kind}": found for kind, found in self.calibration.items()}
        return {"arms_summary": summary, **self.compared, **calibration}

    def label(self, model: str) -> str:
        faulty = model == "rand" and "rand" in self.settings.uncorrected
        return "rand (faulty)" if faulty else model


def score_of(kind: str) -> Score:
    return arms.SCORE if "think" in kind else "p_true"
