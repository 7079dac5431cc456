"""The list tasks, with the corrected probes and eval set."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate, groupby, pairwise, product

from qwen_lesion.companions.banking.records import Case, Task, Tasks
from qwen_lesion.prereg import Refusal

Steps = tuple[str, ...]  # each as it is written: name, or name(k)

OPERATIONS: dict[str, tuple[Callable[[list[int], int], list[int]], tuple[int, ...]]] = {
    "reverse": (lambda xs, _: xs[::-1], ()),
    "sort_asc": (lambda xs, _: sorted(xs), ()),
    "sort_desc": (lambda xs, _: sorted(xs, reverse=True), ()),
    "unique_stable": (lambda xs, _: list(dict.fromkeys(xs)), ()),
    "dedup_adjacent": (lambda xs, _: [x for x, _ in groupby(xs)], ()),
    "abs_all": (lambda xs, _: [abs(x) for x in xs], ()),
    "square": (lambda xs, _: [x * x for x in xs], ()),
    "negate": (lambda xs, _: [-x for x in xs], ()),
    "running_sum": (lambda xs, _: list(accumulate(xs)), ()),
    "adjacent_diff": (lambda xs, _: [b - a for a, b in pairwise(xs)], ()),
    "add_k": (lambda xs, k: [x + k for x in xs], (-3, -2, -1, 1, 2, 3)),
    "mul_k": (lambda xs, k: [x * k for x in xs], (-2, 2, 3)),
    "mod_k": (lambda xs, k: [x % k for x in xs], (2, 3, 4)),
    "take_k": (lambda xs, k: xs[:k], (1, 2, 3, 4)),
    "drop_k": (lambda xs, k: xs[k:], (1, 2, 3)),
    "rotate_k": (lambda xs, k: xs and xs[k % len(xs) :] + xs[: k % len(xs)], (1, 2, 3)),
}
STEPS = {
    f"{name}({k})" if ks else name: (operation, k)
    for name, (operation, ks) in OPERATIONS.items()
    for k in ks or (0,)
}
TRAIN_SEED, EVAL_SEED, FIRST_EVAL_ID = 101, 909, 10_000
PATIENCE = 3000  # attempts for one task. The rarest step of depth 1 comes up once in 96.


def apply(steps: Steps, xs: list[int]) -> list[int]:
    for operation, k in map(STEPS.__getitem__, steps):
        xs = operation(xs, k)
    return xs


def shown(task: Task) -> str:
    """Its visible examples, a line each, as both these prompts and the published have them."""
    return "\n".join(f"transform({e['input']}) == {e['output']}" for e in task["visible"])


def pipelines(longest: int) -> Iterator[Steps]:
    return (steps for length in range(longest + 1) for steps in product(STEPS, repeat=length))


def draw_input(chance: random.Random) -> list[int]:
    return [chance.randint(-9, 9) for _ in range(chance.randint(4, 8))]


@cache
def probes(corrected: bool) -> list[list[int]]:
    """No published probe repeats an element, so they cannot tell deduplication from nothing."""
    chance = random.Random(1)
    published = [[(7 * i + 5 * j) % 19 - 9 for j in range(4 + i % 5)] for i in range(24)]
    return published + [draw_input(chance) for _ in range(200 * corrected)]


@cache
def signature(steps: Steps, corrected: bool = True) -> str:
    return repr([apply(steps, xs) for xs in probes(corrected)])


def signatures(tasks: Tasks, corrected: bool = True) -> list[str]:
    return [signature(tuple(task["target_ops"]), corrected) for task in tasks]


def leakage(train: Tasks, held: Tasks, corrected: bool = True) -> int:
    """The eval tasks that are a train task's function. Equal steps have equal signatures."""
    seen = set(signatures(train, corrected))
    return sum(found in seen for found in signatures(held, corrected))


def require_no_leakage(train: Tasks, held: Tasks) -> None:
    if leaked := leakage(train, held):
        raise Refusal(f"{leaked} eval tasks are functions of the train set")


def attempt(depth: int, chance: random.Random) -> tuple[Steps, list[Case]] | None:
    """Steps and 16 examples, unless they are trivial, too large or a shorter task's."""
    steps: Steps = ()
    for _ in range(depth):
        ks = OPERATIONS[name := chance.choice(list(OPERATIONS))][1]
        steps += (f"{name}({chance.choice(ks)})" if ks else name,)
    inputs: list[list[int]] = []
    for _ in range(48):
        if len(inputs) < 16 and (xs := draw_input(chance)) not in inputs:
            if any(abs(x) >= 10**7 for n in range(depth) for x in apply(steps[: n + 1], xs)):
                return None
            inputs.append(xs)
    outputs = [apply(steps, xs) for xs in inputs]
    if len(inputs) < 16 or outputs == inputs or len(set(map(tuple, outputs))) < 8:
        return None
    pairs = list(zip(inputs, outputs, strict=True))
    if depth > 1 and any(all(apply(p, a) == b for a, b in pairs[:6]) for p in pipelines(depth - 1)):
        return None
    return steps, [{"input": a, "output": b} for a, b in pairs]


def generate(
    counts: Sequence[int], seed: int, first_id: int, admit: Callable[[Steps], bool]
) -> list[Task]:
    """A depth at which nothing more is admitted falls short of its count."""
    chance, tasks = random.Random(seed), list[Task]()
    for depth, count in enumerate(counts, 1):
        for _ in range(count):
            attempts = filter(None, (attempt(depth, chance) for _ in range(PATIENCE)))
            if not (found := next((each for each in attempts if admit(each[0])), None)):
                break
            steps, cases = found
            tasks.append(
                Task(
                    task_id=first_id + len(tasks),
                    family="list",
                    depth=depth,
                    target_ops=list(steps),
                    visible=cases[:8],
                    hidden=cases[8:],
                )
            )
    return tasks


def schedule(
    train_counts: Sequence[int], eval_counts: Sequence[int], uncorrected: Sequence[str]
) -> tuple[list[Task], list[Task]]:
    """The train tasks, and eval tasks that share no function with them."""
    train = generate(train_counts, TRAIN_SEED, 0, lambda _: True)
    taken = set(signatures(train, corrected := "probes" not in uncorrected))

    def admit(steps: Steps) -> bool:
        new = signature(steps, corrected) not in taken
        if "repeats" not in uncorrected:
            taken.add(signature(steps, corrected))
        return new

    return train, generate(eval_counts, EVAL_SEED, FIRST_EVAL_ID, admit)
