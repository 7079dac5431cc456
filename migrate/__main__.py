"""What run.py does with a folder of an earlier format, or with a result under other rules.

It takes run.py's options. The report and `--results` leave the folder in its format, and
`--correction` moves all its files aside and measures the study again.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qwen_lesion import run as study
from qwen_lesion.migrate import kept_as, upgraded
from qwen_lesion.prereg import FORMAT, Record, Refusal
from qwen_lesion.prereg.stored import difference
from qwen_lesion.runner import bundle, console, corrections, freezing, intake, journal, published
from qwen_lesion.runner.folder import OPTIONS, RunFolder, named_folder

# The parts of a result that its bundle fixes, and that a rehearsal therefore has too.
RESTATED = (
    "format", "exploratory", "stopped_at", "protocol", "deviations", "corrections", "gates",
    "phases", "development", "provenance",
)  # fmt: skip


def accept(run: RunFolder, path: Path) -> None:
    """Keep a sealed result that restates this run's bundle. Its verdicts are not ours to check."""
    own, found = run.result("freeze")["results"], published.read(path)
    with bundle.blaming(path):
        fixed = [key for key in RESTATED if key in own]
        if place := difference({k: own[k] for k in fixed}, {k: found[k] for k in fixed}):
            raise Refusal(f"{path} is not of this run's bundle: it differs at {place!r:.120}")
        if found.keys() != own.keys() or not is_sealed(found, own):
            raise Refusal(f"{path} is not a whole, sealed result")
        lines(found)
    freezing.keep(run, path, found)
    console.say("The rules have changed: only the bundle's own verify.py can check the verdicts.")


def is_sealed(found: Record, rehearsal: Record) -> bool:
    provenance, holders = rehearsal["provenance"], found["audit"].get("bundles", [])
    return bool(
        provenance["commitment"]
        and not rehearsal["exploratory"]
        and found["audit"]["items_sha256"] != rehearsal["audit"]["items_sha256"]
        and holders[-1:] == [provenance["bundle_sha256"]]
    )


def lines(result: Record) -> list[str]:
    """Its verdicts as they were given. Format 1 had no answer, and format 2 no families."""
    given = {"answer": {"families": {}}, "headline": result.get("headline", "")}
    return list(
        filter(None, published.lines(result if result["format"] == FORMAT else result | given))
    )


def report(run: RunFolder) -> int:
    found = freezing.publish(run)
    console.say(study.heading(run), *lines(found))
    console.say(study.draw(run)["summary"])
    return console.GATE_STOP if found["stopped_at"] else console.DONE


def renewed(run: RunFolder) -> RunFolder:
    """An earlier version's run under today's protocol, as a correction will measure it again."""
    rules = upgraded(run.state["protocol"], run.format)
    tasks = {name: own | {"file": kept_as(name, own)} for name, own in rules["tasks"].items()}
    plan = intake.gather(rules | {"tasks": tasks}, run.folder)
    intake.require_enough(plan)
    made = [{"charged": [own["phase"]]} | own for own in run.state["corrections"]]
    run = replace(run, state=run.state | {"protocol": plan.protocol, "corrections": made})
    run.plan = plan  # whose rows the folder does not hold yet
    return run


def start_again(run: RunFolder, args: argparse.Namespace) -> None:
    """Record the upgrade as a correction that keeps no phase."""
    from qwen_lesion.runner import location, machine  # they need torch

    old, run = run.state["protocol"], renewed(run)
    proposed = corrections.propose(run, study.PHASES, study.PHASES[0], args.correction[1])
    assert proposed is not None, "an earlier version's code is never this one's"

    model = location.recorded(old["model"], args.model or run.state["model_folder"])
    recorded = proposed.pop("execution")["model_files"]
    files = machine.file_hashes(model.folder(weights=True))
    others = [name for name in recorded if files.get(name) != recorded[name]]
    proposed["corrections"][-1]["files"] += [f"{old['model']['id']}/{name}" for name in others]
    note = f", with another {', '.join(others)}" if others else ""
    console.say(f"This run is of an earlier version, so every phase is measured again{note}.")
    for path, data in run.plan.files.items():
        journal.write(run.folder / path, data)
    corrections.commit(RunFolder(run.folder, proposed), study.PHASES)


def require_same_study(run: RunFolder, args: argparse.Namespace) -> None:
    """Unless the command names the folder alone, it must name the study that the folder holds."""
    if args.protocol or args.model or args.dtype or not args.out:
        from qwen_lesion.runner import options  # it needs torch

        today = renewed(run) if run.format != FORMAT else replace(run, state=dict(run.state))
        today.format, given = FORMAT, {key: getattr(args, key) for key in OPTIONS}
        options.resume(today, options.Request(args.protocol, args.model, args.out, given))


def main(argv: Sequence[str] | None = None) -> int:
    args = study.arguments(argv)
    with journal.lock(folder := named_folder(args.out, args.protocol)):
        if (run := RunFolder.open(folder)) is None:
            raise Refusal(f"{folder} holds no run: name one with --out")
        if not args.correction or run.format == FORMAT:
            if study.changes_bundle(run, args) or args.correction or not run.done("freeze"):
                raise Refusal(
                    f"{run.folder} was begun by an earlier version: go on with that one, or "
                    'measure it all again, keeping the old files, with --correction register "why"'
                )
            require_same_study(run, args)
            if args.results:
                accept(run, args.results)
            return report(run)
        if args.correction[0] not in study.PHASES:
            raise Refusal(f"--correction takes one of {', '.join(study.PHASES)}, and a reason")
        require_same_study(run, args)
        start_again(run, args)
    given = list(argv or sys.argv[1:])
    at = next(k for k, word in enumerate(given) if word[2:] and "--correction".startswith(word))
    return study.main(given[:at] + given[at + 3 :])


if __name__ == "__main__":
    sys.exit(console.guarded(main))
