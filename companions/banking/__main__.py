"""Train a model on its own solutions, picked by execution, by its confidence or at random.

With no options it is the published study on Qwen3.5-4B, corrected, which needs a GPU. The same
command resumes. `analyze DIR` recomputes a folder's figures. Exit status: 0 done, 2 refused,
3 stopped by the gate, or because nothing was solved or judged.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qwen_lesion.runner import starting

with starting():
    from qwen_lesion import qwen3
    from qwen_lesion.companions import identity, options
    from qwen_lesion.companions.banking import (
        analysis,
        checkpoint,
        pools,
        sandbox,
        sections,
        stages,
    )
    from qwen_lesion.companions.banking.folder import SETTINGS, TRAIN, Folder
    from qwen_lesion.companions.banking.prompts import Prompts
    from qwen_lesion.companions.banking.settings import CORRECTIONS, SMOKE, Record, Settings
    from qwen_lesion.prereg import Refusal
    from qwen_lesion.runner import console, journal, machine

NO_SANDBOX = "run model-written code with all of your account's rights"


def analyze(argv: Sequence[str]) -> int:
    parser = console.Parser(prog=f"python -m {__package__} analyze")
    add = parser.add_argument
    add("folder", type=console.path, help="a run's, or the published one; it is only read")
    add(
        "--out",
        metavar="DIR",
        type=console.path,
        help="for report.md, summary.png and runs/verdict.json",
    )
    add("--no-regrade", action="store_true", help="trust the stored grades, and run no candidate")
    add("--no-sandbox", action="store_true", help=NO_SANDBOX)
    args = parser.parse_args(argv)
    if args.out and Folder(args.out).has(TRAIN) and not Folder(args.out).has(SETTINGS):
        raise Refusal(f"--out would overwrite the published verdict.json in {args.out}")
    found, blocks = analysis.report(args.folder, None if args.no_regrade else not args.no_sandbox)
    for line in analysis.lines(blocks):
        console.say(line)
    if args.out:
        analysis.write(found, blocks, args.out)
    if found.published and found.missing:  # a run may be unfinished, but the published one is not
        raise Refusal(f"the analysis is partial: {args.folder} lacks {', '.join(found.missing)}")
    return console.DONE


def arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = console.Parser(prog=f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add(
        "--model",
        metavar="ID_OR_DIR",
        help="Qwen3.5, dense Qwen3, or a plain Llama such as SmolLM2",
    )
    add("--out", metavar="DIR", type=console.path, help="(runs/banking, or runs/banking-smoke)")
    add(
        "--pool",
        metavar="DIR",
        type=console.path,
        help="take the pool from this folder, and harvest none",
    )
    add("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
    add("--smoke", action="store_true", help="every stage but the gate, small, on SmolLM2-360M")
    add("--force", action="store_true", help="train even if the gate fails")
    add("--no-sandbox", action="store_true", help=NO_SANDBOX)
    add("--uncorrected", nargs="+", choices=CORRECTIONS, help="keep these published faults")
    for name in ("train", "eval"):
        add(
            f"--{name}-tasks",
            metavar="N",
            nargs="+",
            type=console.positive,
            help="at depth 1, 2, 3",
        )
    options.declare(parser, Settings)
    return parser.parse_args(argv)


def settle(args: argparse.Namespace, pool: pools.Pool | None) -> Settings:
    given = options.given(args, Settings) | ({"model": args.model} if args.model else {})
    for name in ("train_tasks", "eval_tasks"):
        if counts := getattr(args, name):
            if len(counts) > 3 or max(counts) > 1000:
                raise Refusal("tasks have the depths 1 to 3, with at most 1,000 at each")
            given[name] = tuple(counts)
    given["uncorrected"] = tuple(name for name in CORRECTIONS if name in (args.uncorrected or ()))
    if pool:
        for name in ("train_tasks", "harvest_samples"):
            if given.setdefault(name, own := getattr(pool.settings, name)) != own:
                raise Refusal(f"the pool fixes --{name.replace('_', '-')}: leave that option out")
    return replace(SMOKE if args.smoke else Settings(), **given)


def identify(s: Settings, before: Record | None, pool: pools.Pool | None) -> Record:
    """The record of this run. A model that cannot be run is refused here, before its download."""
    local = identity.model_folder(s.model)
    revision = before.revision if before and before.settings.model == s.model else None
    files = qwen3.locate(local or s.model, revision, weights=False)
    checkpoint.Config.read(files)
    if before and before.inherited and "letters" not in s.uncorrected:
        s = replace(s, uncorrected=(*s.uncorrected, "letters"))  # one folder has one readout
    return Record(
        replace(s, model=str(local or s.model)),
        thinks=Prompts.load(files).thinks,
        revision=None if local else files.name,
        files=identity.fingerprint(local, before and before.files) if local else None,
        pool=identity.short(pool.rows) if pool else None,
        pool_model=pool.settings.model if pool else None,
    )


def run(argv: Sequence[str]) -> int:
    args = arguments(argv)
    pool = pools.read(args.pool) if args.pool else None
    s, device = settle(args, pool), machine.device(args.device)
    if device.type == "cpu" and not (args.model or args.smoke or args.device):
        raise Refusal("the published study needs a GPU: try --smoke, or name a --model")
    folder = Folder(args.out or Path("runs/banking" + "-smoke" * s.smoke))
    before = Record.read(folder.path / SETTINGS) if folder.has(SETTINGS) else None
    if not before and folder.has(TRAIN):
        raise Refusal(f"{folder.path} holds results but no {SETTINGS}: give a new --out")
    if s.dtype == "auto":
        s = replace(s, dtype=before.settings.dtype if before else machine.best_dtype(device))
    if not before:
        sandbox.require(not args.no_sandbox)

    record = identify(s, before, pool)
    if before:
        identity.require_same(folder.path, before.flat(), record.flat())

    folder.path.mkdir(parents=True, exist_ok=True)
    with journal.lock(folder.path):
        if not before:
            journal.save(folder.path / SETTINGS, record.flat())
        source, rows = (record.settings.model, record.revision), pool.rows if pool else None
        study = stages.Run(folder, record.settings, source, device, not args.no_sandbox, rows)
        stopped = stages.perform(study, args.force)
        found, blocks = analysis.report(folder.path, None)
        analysis.write(found, blocks, folder.path)
    for line in [*sections.warnings(found), *filter(None, [stopped])]:
        console.say(line)
    return console.GATE_STOP if stopped else console.DONE


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    return analyze(words[1:]) if words[:1] == ["analyze"] else run(words)


if __name__ == "__main__":
    sys.exit(console.guarded(main))
