"""What a run can be told. The defaults are the published study's, with its four corrections."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path

from qwen_lesion.companions.options import setting
from qwen_lesion.runner import journal

ARMS = ("exec", "conf_strat", "conf_global", "rand")
MODES = ("nothink", "think")
# The random arm's weights, the probes, repeated eval functions, and the judge's two tokens.
CORRECTIONS = ("rand", "probes", "repeats", "letters")


@dataclass(frozen=True)
class Settings:
    model: str = "Qwen/Qwen3.5-4B"
    smoke: bool = False
    uncorrected: tuple[str, ...] = ()
    train_tasks: tuple[int, ...] = (20, 35, 35)  # by depth, from 1
    eval_tasks: tuple[int, ...] = (25, 25, 25)
    dtype: str = setting(
        "auto", "auto is bfloat16 where it is native", "auto", "bfloat16", "float32"
    )
    seed: int = setting(1, "of sampling and training; the tasks have their own")
    batch_size: int = setting(40, "sequences in a pass; rounding depends on it")
    harvest_samples: int = setting(40, "a train task")
    eval_samples: int = setting(16, "an eval task, beside the greedy answer")
    fixed_samples: int = setting(12, "an eval task, for the judges' fixed set")
    self_samples: int = setting(8, "an eval task, for a model to judge its own")
    think_budget: int = setting(512, "tokens of reasoning before an answer")
    judge_budget: int = setting(512, "tokens of reasoning before a verdict")
    answer_limit: int = setting(420, "tokens")
    cap: int = setting(12, "rows of one task in an arm")
    epochs: int = setting(3, "of training")

    @property
    def trained(self) -> tuple[str, ...]:
        return ("conf_strat",) if self.smoke else ARMS

    @property
    def modes(self) -> tuple[str, ...]:
        """Of the evals and of the calibration judges."""
        return MODES[:1] if self.smoke else MODES

    @property
    def models(self) -> tuple[str, ...]:
        return ("base", *self.trained)

    @property
    def calibrations(self) -> list[tuple[str, str]]:
        """Each (kind, model). A kind with `self` judges the model's own candidates."""
        kinds = {"": self.models, "_self": ("base", "conf_strat")}
        if not self.smoke:
            kinds["_think"] = ("base", "exec", "conf_strat")
            kinds["_self_think"] = kinds.pop("_self")
        return [(kind, m) for m in self.models for kind, judges in kinds.items() if m in judges]


@dataclass(frozen=True)
class Record:
    """settings.json: all that a folder's numbers depend on."""

    settings: Settings
    thinks: bool  # the model has a thinking mode
    revision: str | None = None  # of a model from the hub
    files: str | None = None  # the hash of a model in a folder
    pool: str | None = None  # the hash of a pool that came from another folder
    pool_model: str | None = None  # which harvested that pool
    inherited: bool = False  # from version 0.1, which knew no correction of the letters

    def flat(self) -> dict[str, object]:
        values = asdict(self.settings) | vars(self)
        del values["settings"], values["inherited"]
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}

    @classmethod
    def read(cls, path: Path) -> "Record":
        stored = journal.load(path)
        if inherited := "pool" not in stored:
            stored["uncorrected"].append("letters")
        values = {each.name: stored.pop(each.name) for each in fields(Settings)}
        values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
        return cls(Settings(**values), **stored, inherited=inherited)


PUBLISHED = Record(Settings(uncorrected=CORRECTIONS), thinks=True)
SMOKE = Settings(
    model="HuggingFaceTB/SmolLM2-360M-Instruct",
    smoke=True,
    train_tasks=(2, 2),
    eval_tasks=(3, 3),
    harvest_samples=8,
    eval_samples=6,
    fixed_samples=4,
    self_samples=2,
    judge_budget=128,
    epochs=1,
)
SMOKE_PAIRS = 8
