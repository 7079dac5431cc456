"""The rows and figures that a folder stores, under the published study's keys."""

from collections.abc import Sequence
from typing import Literal, TypedDict

Score = Literal["p_true", "p_true_think"]  # of the no-think and of the think judge


class Case(TypedDict):
    input: list[int]
    output: list[int]


class Task(TypedDict):
    task_id: int
    family: str
    depth: int
    target_ops: list[str]
    visible: list[Case]
    hidden: list[Case]


class Grades(TypedDict):
    visible_pass: bool
    full_pass: bool


class Scores(TypedDict, total=False):
    """A mass is the probability of the two letters together. The published rows have none."""

    p_true: float
    mass: float
    p_true_think: float
    mass_think: float
    think_forced_close: bool


class Candidate(Grades, Scores):
    """A distinct solution to one task. The published fixed set has only what grading needs."""

    ti: int  # the task's row in its file
    task_id: int
    depth: int
    code: str
    freq: int  # how often it was drawn


class Outcome(TypedDict):
    """Of one model on one eval task."""

    tag: str
    depth: int
    K: int
    greedy_full: bool
    cov_full: int  # of the K samples, those that pass
    n_unique: int


class Discrimination(TypedDict):
    n_candidates: int
    n_correct: int
    n_mixed_tasks: int
    auroc_pooled: float | None
    auroc_within_mean: float | None
    mean_p_true: float | None
    mean_p_true_correct: float | None
    mean_p_true_incorrect: float | None


class Difference(TypedDict):
    diff: float
    ci: list[float]
    p_one_sided: float


class Recovery(TypedDict):
    point: float | None
    ci: list[float] | None
    frac_valid: float


class Signs(TypedDict):
    gained: int
    lost: int
    p: float


class Comparisons(TypedDict):
    """`eval` is by model_mode, depth and metric. The others are by cell."""

    eval: dict[str, dict[str, dict[str, float]]]
    paired: dict[str, dict[str, Difference]]
    recovery: dict[str, Recovery]
    trichotomy: dict[str, str]
    signs: dict[str, Signs]


Tasks = Sequence[Task]
Rows = Sequence[Candidate]
