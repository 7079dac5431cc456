"""What a run can be told. The defaults are the published study's, with its three corrections."""

from dataclasses import dataclass

from qwen_lesion.companions.options import setting

ARMS = ("exec", "conf_strat", "conf_global", "rand")
MODES = ("nothink", "think")
# B23: the random arm's weights. B24: the probes. B25: repeated functions among the eval tasks.
CORRECTIONS = ("rand", "probes", "repeats")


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
