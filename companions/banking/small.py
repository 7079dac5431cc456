"""Train all four arms from the published pool with two seeds, on a model that fits one CPU thread.

First it checks whether training on `exec` raises the share of samples that pass on unseen tasks of
depth 1. The arms are then compared by their loss on correct solutions to unseen tasks. The same
command resumes.
"""

import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path

from qwen_lesion.runner import starting

with starting():
    from qwen_lesion import qwen3
    from qwen_lesion.companions import identity
    from qwen_lesion.companions.banking import (
        arms,
        lora,
        pools,
        small_results,
        solutions,
        stages,
        tasks,
        training,
    )
    from qwen_lesion.companions.banking.evidence import Evidence
    from qwen_lesion.companions.banking.folder import Folder
    from qwen_lesion.companions.banking.records import Rows, Task, Tasks
    from qwen_lesion.companions.banking.roles import Roles
    from qwen_lesion.companions.banking.settings import ARMS, Settings
    from qwen_lesion.prereg import Refusal
    from qwen_lesion.runner import console, journal, machine

RECORD = "comparison.json"
SETTINGS = Settings(
    model="HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", eval_samples=8, answer_limit=64
)
Scored = Sequence[tuple[Task, Sequence[str]]]  # tasks, each with the solutions to score


class Run(stages.Run):
    @cached_property
    def base(self) -> Roles:
        roles = super().base
        return replace(roles, prompts=replace(roles.prompts, brief=True))


def references(held: Tasks) -> Scored:
    """Each task's own solution, and then that of the next task of its depth.

    Every solution is so scored once as right and once as wrong, and a liking for its style cancels.
    """
    by_depth = [[task for task in held if task["depth"] == depth] for depth in (1, 2, 3)]
    return [
        (task, [solutions.reference(task), solutions.reference(other)])
        for own in by_depth
        for task, other in zip(own, own[1:] + own[:1], strict=True)
    ]


def sampled(source: Evidence) -> Scored:
    """The correct solutions that the pool's model wrote to its own unseen tasks."""
    by_task = arms.grouped([row for row in source.fixed if row["full_pass"]], "ti")
    return [(source.tasks[1][ti], [row["code"] for row in own]) for ti, own in by_task.items()]


def train(run: Run, model: str, given: Tasks, rows: Rows, seed: int) -> None:
    folder = run.folder.path / "adapters" / model
    if (folder / lora.WEIGHTS).exists():
        return
    console.say(f"Making {folder}")
    examples = [run.base.prompts.example(given[row["ti"]], row["code"]) for row in rows]
    start = time.perf_counter()
    adapter, losses = training.train(run.base.network, examples, run.settings.epochs, seed)
    found = {
        "seconds": time.perf_counter() - start,
        "prompt_tokens": sum(len(each.prompt) for each in examples),
        "target_tokens": sum(len(each.target) for each in examples),
        "losses": losses,
    }
    run.folder.write(f"runs/train_{model}.json", found)
    adapter.save(folder, run.settings.model)


def score(run: Run, kind: str, model: str, scored: Scored) -> None:
    def one(task: Task, codes: Sequence[str]) -> dict[str, object]:
        roles = run.roles(model)
        examples = [roles.prompts.example(task, code) for code in codes]
        return {
            "steps": task["target_ops"],
            "tokens": [len(each.target) for each in examples],
            "losses": training.losses_after(roles.network, examples),
        }

    run.make(
        f"runs/{kind}_{model}.json",
        lambda: {"records": [one(*each) for each in console.progress(kind, scored)]},
    )


def solve(run: Run, model: str, held: Tasks) -> None:
    easiest = [task for task in held if task["depth"] == 1]
    run.make(f"runs/solved_{model}.json", partial(stages.evaluate, run, model, False, easiest))


def perform(run: Run, source: Evidence, chosen: Mapping[str, Rows]) -> None:
    """The check comes first, and all arms finish one seed before any begins the next."""
    s = run.settings
    given, held = tasks.schedule(s.train_tasks, s.eval_tasks, ())
    models = ["base"]
    solve(run, "base", held)
    score(run, "reference", "base", references(held))
    for seed, arm in product(small_results.SEEDS, ARMS):
        models.append(model := f"{arm}_{seed}")
        train(run, model, given, chosen[arm], seed)
        if model == "exec_1":
            solve(run, model, held)
        score(run, "reference", model, references(held))
    for model in models:
        score(run, "sampled", model, sampled(source))
    for model in models:
        solve(run, model, held)


def claim(out: Path, record: Mapping[str, object]) -> None:
    """A folder holds one comparison, and nothing else."""
    if (out / RECORD).exists():
        identity.require_same(out, journal.load(out / RECORD), record)
    elif any(out.iterdir()):
        raise Refusal(f"{out} holds files but no {RECORD}: give a new --out")
    else:
        journal.save(out / RECORD, record)


def main(argv: Sequence[str] | None = None) -> int:
    parser = console.Parser(prog=f"python -m {__package__}.small", description=__doc__)
    add = parser.add_argument
    add("pool", type=console.path, help="the published folder; it is only read")
    add(
        "--out",
        metavar="DIR",
        type=console.path,
        default="runs/banking-small",
        help="(%(default)s)",
    )
    args = parser.parse_args(argv)
    pool, source = pools.read(args.pool), Evidence(Folder(args.pool))
    if not source.published or source.missing:
        raise Refusal(f"{args.pool} is not the whole published folder")
    chosen = arms.select(pool.rows, SETTINGS.cap, corrected=True)
    revision = qwen3.locate(SETTINGS.model, weights=False).name
    record = {"model": SETTINGS.model, "revision": revision, "pool": identity.short(pool.rows)}

    args.out.mkdir(parents=True, exist_ok=True)
    with journal.lock(args.out):
        claim(args.out, record)
        folder, model = Folder(args.out), (SETTINGS.model, revision)
        perform(Run(folder, SETTINGS, model, machine.device("cpu"), True, None), source, chosen)
        results = small_results.summarise(folder, chosen)
        folder.write("results.json", record | results)
        journal.write(args.out / "summary.png", small_results.draw(results, SETTINGS.model))
    for line in small_results.lines(results):
        console.say(line)
    return console.DONE


if __name__ == "__main__":
    sys.exit(console.guarded(main))
