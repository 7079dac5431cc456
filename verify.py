"""Check a bundle, rehearse it on a public seed, score it once on secret items, or reveal those.

It runs only the code beside this file, never a bundle's. Exit status: 0 done, 2 refused.
"""

import argparse
import gc
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from qwen_lesion.runner import starting

with starting():
    from qwen_lesion.prereg import Record, Refusal, results
    from qwen_lesion.prereg.rows import Measure
    from qwen_lesion.prereg.source import RowSource
    from qwen_lesion.prereg.stored import pretty
    from qwen_lesion.runner import (
        archive,
        bundle,
        console,
        home,
        journal,
        published,
        remote,
        replay,
        saving,
        shot,
    )
    from qwen_lesion.runner.bundle import Bundle

MODEL = ("model", "device", "batch_size")
TAKES = {  # the options of each mode; any other would be ignored, and so is refused
    "--init": ("home",),
    "--reveal": ("home", "out"),
    "--check without --replay": ("results", "revealed"),
    "--check": ("results", "revealed", "replay", "dtype", *MODEL),
    "--measure": MODEL,
    "--rehearse": ("out", "measure_with", *MODEL),
    "scoring": ("home", "out", "measure_with", *MODEL),
}


def check(frozen: Bundle, args: argparse.Namespace, setup: remote.Setup) -> None:
    """Hold any result and revealed rows against a checked bundle, and say what that has shown."""
    rows = published.recompute(frozen, args.revealed) if args.revealed else None
    result = results.build(frozen.restated, frozen.study, rows[0], {}) if rows else None
    if args.results:
        result = published.checked(args.results, frozen, rows[0] if rows else None)
    with bundle.blaming("the bundle's record"):
        console.say(*describe(frozen))
    unchecked = ["that the rankings, means and probe are the model's own", "devices and times"]
    if result:
        what = "figures follow from the revealed rows" if rows else "verdicts follow"
        console.say(*published.lines(result), f"The result is this bundle's, and its {what}.")
    if rows and args.replay:
        with remote.connect(frozen, setup) as (measure, facts):
            same_bits = facts["bits"] == rows[0]["audit"]["bits"]
            console.say(*replay.revealed(rows[1], measure, args.replay, same_bits))
    else:
        unchecked.insert(0, "that the rows are the model's own (give --replay)")
    if result and result["audit"] and not rows:
        unchecked.insert(0, "the held-out figures, and so whether it is sealed (give --revealed)")
    console.say(f"Not checked: {'; '.join(unchecked)}.")


def describe(frozen: Bundle) -> list[str]:
    found, own = frozen.restated, frozen.restated["provenance"]
    hashes = ("bundle", "rules", "code", "protocol")
    lines = [f"{name:<9} {own[f'{name}_sha256']}" for name in hashes]
    lines.append(f"model     {own['model']['id']} {own['model']['revision']}".rstrip())
    lines.append(f"commitment {own['commitment'] or 'none: it can only be rehearsed'}")
    for name, gate in found["gates"].items():
        said = f"{gate['status']}: {gate['summary']}" if "summary" in gate else "not run"
        lines.append(f"{name:<9} {said}")
    for changed in found["deviations"]:
        lines.append("deviation: {key} is {used!r}, registered {registered!r}".format(**changed))
    for made in found["corrections"]:
        lines.append(f"correction of {made['phase']} in {', '.join(made['files'])}: {made['why']}")
    if found["exploratory"]:
        lines.append("It went on past a failed gate, so it is exploratory.")
    if others := archive.differing(frozen.code, bundle.own_code()):
        lines.append(f"Its rules are this copy's. These other files differ: {', '.join(others)}")
    return [*lines, "Every hash holds, and every decision follows from the rows."]


def rehearse(frozen: Bundle, measure: Measure, facts: Record) -> tuple[Record, bytes]:
    """On a device that reproduces the dev rows."""
    source = RowSource(frozen.study.plan, saving.RowLog(), measure)
    execution = {**facts, "replay": replay.development(frozen.study, source)}
    return published.evaluate(frozen, source, execution)


def score(frozen: Bundle, own: Path, setup: remote.Setup) -> Record:
    """S40: once, from the home `own`. All that can refuse comes before the secret is used."""
    secret, kept, rows = home.secret(own), own / "result.json", own / "revealed.tar"
    home.require_protected_code(own)
    shot.require_sealable(frozen, secret)
    with journal.lock(own):
        mine, began = shot.admit(home.spent(own), frozen, kept.exists()), time.monotonic()
        if not (kept.exists() and rows.exists()):
            with remote.connect(frozen, setup) as (measure, facts):
                if kept.exists():
                    shot.require_same_device(journal.load(kept)["results"], facts["bits"])
                if not (replayed := shot.rehearsed(mine, facts["bits"])):
                    replayed = rehearse(frozen, measure, facts)[0]["execution"]["replay"]
                journal.save(own / "shot.json", mine := shot.spend(mine, facts["bits"], replayed))
                abandoned = sorted(mine["devices"].keys() - {facts["bits"]})
                execution = {**facts, "replay": replayed, "abandoned": abandoned}
                with home.discreet(own), saving.RowLog(own / "rows.jsonl") as store:
                    home.keep_items(own, frozen.study)
                    source = RowSource(frozen.study.plan, store, measure)
                    result, packed = published.evaluate(
                        frozen, source, execution, secret, mine["bundles"]
                    )
            journal.write(rows, packed, mode=0o600)
            result["execution"]["seconds"] = {"verify": round(time.monotonic() - began, 1)}
            if not kept.exists():  # or else only its lost rows were to be packed again
                journal.save(kept, {"results": result})
        return Record(journal.load(kept)["results"])


def require_free(out: Path, own: Path | None, sha256: str | None, revealing: bool = False) -> None:
    """In `out` a new result may replace a rehearsal, and what this home gave for this bundle."""
    path = out / "results.json"
    try:
        if path.exists():
            old = published.read(path)
            same = (old.get("kind"), old["provenance"]["bundle_sha256"]) == ("sealed", sha256)
            if not same and (revealing or old.get("kind") != "rehearsal"):
                raise Refusal(f"it is a {old.get('kind')!s:.20} result")
        secret = (path := out / "revealed.tar").exists() and published.secret_of(path)
        if secret and not (own and secret == home.secret(own).encode()):
            raise Refusal("it is a sealed result's")
    except Refusal as why:
        raise Refusal(f"this must not replace {path} ({why}): change --out") from None


def words(command: str) -> list[str]:
    """The ~ of a later word may be another machine's."""
    program, *rest = shlex.split(command)
    return [console.name(program), *rest]


def arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = console.Parser(description=__doc__)
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    path, name, count = console.path, console.name, console.positive
    add("bundle", nargs="?", type=path, help="a run's bundle.tar; with no mode it is scored, once")
    for flag, does in {
        "--init": "make the secret, and print its hash (the commitment)",
        "--check": "make every decision again; needs only numpy",
        "--rehearse": "evaluate on public items, leaving the secret unused",
        "--reveal": "after the result, write the secret and the held-out rows",
        "--measure": "be the far end of --measure-with",
    }.items():
        mode(flag, dest="mode", action="store_const", const=flag, default="scoring", help=does)
    add("--home", metavar="DIR", type=path, help="where the secret is kept (~/.qwen-lesion)")
    add("--out", metavar="DIR", type=path, help="for what it writes (sealed, or rehearsal)")
    add("--results", metavar="FILE", type=path, help="with --check, a results.json to check too")
    add("--revealed", metavar="FILE", type=path, help="with --check, the rows that give the result")
    add("--replay", metavar="N", type=count, help="with --revealed, measure N of its rows again")
    add("--model", metavar="ID_OR_DIR", type=name, help="a copy of the bundle's model")
    add("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
    add("--dtype", choices=("bfloat16", "float32"), help="with --replay, another than the study's")
    add("--batch-size", metavar="N", type=count, help="changes no number (what fits)")
    add("--measure-with", metavar="COMMAND", type=words, help="runs `verify.py BUNDLE --measure`")
    args = parser.parse_args(argv)
    if (args.mode in ("--init", "--reveal")) == bool(args.bundle):
        parser.error("give either a bundle, or --init or --reveal")
    given = {key for key, value in vars(args).items() if value is not None} - {"bundle", "mode"}
    doing = args.mode + " without --replay" * (args.mode == "--check" and not args.replay)
    if ignored := given - set(TAKES[doing]):  # and a forgotten --check would use up the secret
        parser.error(f"--{min(ignored).replace('_', '-')} has no effect on {doing}")
    if args.measure_with and given & set(MODEL):
        parser.error("with --measure-with, the model's options belong inside its command")
    if args.replay and not args.revealed:
        parser.error("--replay needs the rows to measure again: give --revealed")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments(argv)
    own = args.home or console.path("~/.qwen-lesion")
    out = args.out or Path("rehearsal" if args.mode == "--rehearse" else "sealed")
    if args.mode == "--init":
        print(home.create(own))
        return console.DONE
    if args.mode == "--reveal":
        scored, rows = home.revealed(own)
        require_free(out, own, scored, revealing=True)
        journal.write(out / "revealed.tar", rows)
        console.say(f"Wrote {out / 'revealed.tar'}, which holds the secret and the held-out rows.")
        return console.DONE
    frozen = bundle.checked(archive.read(args.bundle), args.bundle, whole=args.mode != "--check")
    setup = remote.Setup(args.model, args.device, args.batch_size, args.measure_with, args.dtype)
    if args.mode == "--check":
        check(frozen, args, setup)
        return console.DONE
    if not frozen.study.complete:
        raise Refusal("a gate stopped this study, so its bundle can be checked but never scored")
    if args.mode == "--measure":
        remote.serve(frozen, setup)
        return console.DONE

    if args.mode == "--rehearse":
        require_free(out, None, None)
        with remote.connect(frozen, setup) as (measure, facts):
            result, packed = rehearse(frozen, measure, facts)
        journal.write(out / "revealed.tar", packed)
    else:
        require_free(out, own, frozen.sha256)
        result = score(frozen, own, setup)
        published.drop_rehearsal(out)
    journal.write(out / "results.json", pretty(result))
    console.say(*published.lines(result), f"Wrote {out / 'results.json'}")
    return console.DONE


def command() -> int:
    if "--check" in sys.argv and "--replay" not in sys.argv:
        gc.disable()  # it would only walk, again and again, through a million rows
    return console.guarded(main)


if __name__ == "__main__":
    sys.exit(command())
