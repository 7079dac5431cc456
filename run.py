"""Run the lesion study, phase by phase. With no options it is the registered Qwen3-8B study.

Exit status: 0 done, 2 refused, 3 stopped by a gate (the report is still written).
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict

from qwen_lesion.runner import starting

with starting():
    from qwen_lesion import prereg
    from qwen_lesion.prereg import Record, Refusal, controls, gates, lesions, observer, probe
    from qwen_lesion.prereg.stored import digest
    from qwen_lesion.prereg.study import GATES
    from qwen_lesion.runner import bundle, console, corrections, freezing, journal, published
    from qwen_lesion.runner.folder import (
        AFTER_DEV,
        FILES,
        OPTIONS,
        OtherDevice,
        RunFolder,
        named_folder,
    )
    from qwen_lesion.runner.intake import require_holdout


def register(run: RunFolder) -> Record:
    """S2: what is being run, recorded before any item of the study is measured."""
    run.state["code"] = code = bundle.own_code()
    loaded = run.on(run.study.source.device)
    protocol, model, facts = run.plan.protocol, loaded.engine.reader.model, loaded.facts
    about = {"files": facts["model_files"], "config": asdict(model.config)}
    return {
        "summary": f"protocol {digest(protocol)[:16]}, code {digest(code)[:16]}",
        "protocol_sha256": digest(protocol),
        "code_sha256": digest(code),
        "code": code,
        "model": {**protocol["model"], **about, "fingerprint": model.fingerprint()},
        "device": facts["device"],
        "packages": facts["packages"],
        "container": run.state["options"]["container"],
    }


def pilot(run: RunFolder) -> Record:
    result = gates.pilot(run.study)
    require_holdout(run.plan, result["allocation"])
    return result


def rank(run: RunFolder) -> Record:
    from qwen_lesion.runner import ranking  # it needs torch

    reader = run.on(run.study.source.device).engine.reader
    result, means = ranking.rank(run.study, reader, run.folder / "rank")
    journal.write(run.folder / FILES["means_sha256"], means)
    return result


def report(run: RunFolder) -> Record:
    console.say(*published.lines(freezing.publish(run)))
    return draw(run)


def draw(run: RunFolder) -> Record:
    """The report is not audited, so it runs as a program of its own on results.json."""
    figures = run.folder / "report" / "results.json"
    if not (prereg.ROOT / "report" / "__main__.py").exists():
        return {"summary": f"{figures}; an unpacked bundle has no program to draw it"}
    command = [sys.executable, "-m", "qwen_lesion.report", str(run.folder.resolve())]
    # In a group of its own, so that Ctrl-C reaches only this process, which then ends it.
    if subprocess.call(command, cwd=prereg.ROOT, stdout=subprocess.DEVNULL, process_group=0):
        raise Refusal(f"the report was not drawn; its figures are in {figures}")
    return {"summary": f"{run.folder}/report/report.md and report.html"}


STEPS: dict[str, Callable[[RunFolder], Record]] = {
    "register": register,
    "pilot": pilot,
    "r1": lambda run: gates.r1(run.study),
    "r2": lambda run: gates.r2(run.study),
    "rank": rank,
    "l1": lambda run: lesions.l1(run.study),
    "l2": lambda run: gates.l2(run.study),
    "controls": lambda run: controls.controls(run.study),
    "probe": lambda run: probe.probe(run.study),
    "observer": lambda run: observer.observer(run.study),
    "freeze": freezing.freeze,
    "report": report,
}
PHASES = tuple(STEPS)


def advance(run: RunFolder, last: str) -> bool:
    """Run whatever is unfinished up to `last`, and say whether a gate has stopped the study.

    A stop skips the other dev phases, but never the bundle and the report: it is a result.
    """
    stopped = False
    for phase in PHASES:
        if stopped and phase not in AFTER_DEV:
            continue
        if not run.done(phase) or phase == "report":
            perform(run, phase)
        console.say(line(run, phase))
        result = run.result(phase)
        if result.get("status") == "failed":  # even --keep-going needs a lesion to go on with
            stopped = not run.state["options"]["keep_going"] or result.get("lesions") == []
        if phase == last and not stopped:
            break
    return stopped


def perform(run: RunFolder, phase: str) -> None:
    if phase != "report":
        run.require_same_code()
    journal.event(run.folder, "started", phase=phase)
    began = time.monotonic()
    with nullcontext() if phase == "report" else run.store.writing(run.log(phase)):
        try:
            result = attempt(run, phase)
        except OtherDevice:  # the run has now recorded this one
            if phase in run.devices():
                raise
            console.say(f"This device rounds differently, so {phase} is measured here as a whole.")
            result = attempt(run, phase)
    dev = phase not in AFTER_DEV
    if dev and run.done(phase) and digest(result) != run.state["phases"][phase]["sha256"]:
        raise Refusal(f"phase {phase} now gives another result: restore {run.lost[phase]}")
    run.finish(phase, result, round(time.monotonic() - began, 1))
    if dev:  # as stored, so that a resumed run sees the same
        run.study.results[phase] = run.result(phase)
    for checkpoint in run.folder.glob("rank/sums-*") if phase == "rank" else ():
        checkpoint.unlink()


def attempt(run: RunFolder, phase: str) -> Record:
    """S61: with the rows of one device. That is the run's latest, unless the phase is finished."""
    if phase not in AFTER_DEV:
        facts = run.devices().get(phase) or run.state.get("execution") or run.loaded.facts
        run.study.devices[phase] = {key: facts[key] for key in bundle.DEVICE}
        run.study = run.study.during(phase)
    return STEPS[phase](run)


def restore(run: RunFolder, refreezing: bool) -> None:
    """Run a finished phase again if it has lost a file. Only lost rows are measured."""
    run.find_losses(refreezing)
    for phase in filter(run.lost.__contains__, PHASES):
        lost = f"{run.lost[phase]} is missing, damaged or cut short"
        if not run.changed_files():
            console.say(f"{lost}, so {phase} is done again.")
            perform(run, phase)
        elif run.lost[phase].name == "revealed.tar" and run.same_rules():
            console.say(f"{lost}, so it is made again.")
            freezing.remake_rows(run)
        else:
            console.say(f"{lost}, and only the run's own code can remake it.")
    run.lost = {}


def refreeze(run: RunFolder, given: Record) -> None:
    """Take another commitment, or --keep-going: dev stays, and the bundle will be made again."""
    run.require_unsealed()
    run.require_same_code()
    own = run.state["options"]
    if given["keep_going"] and not own["keep_going"] and run.study.failed:
        if not (run.done("freeze") and run.recorded("report")):
            advance(run, "report")
        freezing.keep_stop(run)
    own["commitment"] = given["commitment"] or own["commitment"]
    own["keep_going"] = given["keep_going"] or own["keep_going"]
    run.state["phases"] = {p: v for p, v in run.state["phases"].items() if p not in AFTER_DEV}
    run.save()


def changes_bundle(run: RunFolder, args: argparse.Namespace) -> bool:
    own = run.state["options"]
    return any(getattr(args, key) not in (None, own[key]) for key in ("commitment", "keep_going"))


def heading(run: RunFolder) -> str:
    dtype, made = run.state["protocol"]["model"]["dtype"], len(run.state["corrections"])
    return f"{run.folder}: {run.model_name} in {dtype}, {made} corrections"


def line(run: RunFolder, phase: str) -> str:
    name = phase.upper() if phase.upper() in GATES else phase
    if phase in run.lost:
        return f"{name:<9} has lost all or part of {run.lost[phase]}: resume the run"
    if not (result := run.recorded(phase)):
        return f"{name:<9} not run"
    return f"{name:<9} {result.get('status', 'done')}: {result['summary']}"


def what_next(run: RunFolder) -> str:
    out, found = shlex.quote(str(run.folder)), run.result("freeze")["results"]
    if gate := found["stopped_at"]:
        further = "" if run.state["options"]["keep_going"] else " --keep-going explores further."
        return f"Stopped at {gate}, which is a result.{further}"
    if found["exploratory"]:
        return "A gate failed, so all after it is exploratory, and it can only be rehearsed."
    if (run.folder / "sealed.json").exists():
        return "The report shows the sealed result."
    if run.state["options"]["commitment"]:
        return f"To score it once, the verifier's account runs: python verify.py {out}/bundle.tar"
    return (
        "This was a rehearsal. To seal it, another account runs `python verify.py --init`, and "
        f"you run `python run.py --out {out} --commitment HEX` with what that prints."
    )


def arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = console.Parser(description=__doc__)
    add, path, name = parser.add_argument, console.path, console.name
    add("--protocol", metavar="FILE", type=name, help="a file, or the name of a shipped protocol")
    add("--model", metavar="ID_OR_DIR", type=name, help="another model than the protocol's")
    add("--out", metavar="DIR", type=path, help="the run folder (runs/PROTOCOL); alone, it resumes")
    add("--phase", metavar="NAME", choices=PHASES, default="report", help="stop after: %(choices)s")
    add("--status", action="store_true", help="show how far the run is, and change nothing")
    add("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
    add("--dtype", choices=("auto", "bfloat16", "float32"), help="another than the protocol's")
    add("--batch-size", metavar="N", type=console.positive, help="changes no number (what fits)")
    add("--keep-going", action="store_true", default=None, help="explore past a failed gate")
    add("--commitment", metavar="HEX", type=commitment, help="what `verify.py --init` printed")
    add("--container", metavar="DIGEST", help="the container image's digest, for the record")
    add("--correction", nargs=2, metavar=("PHASE", "WHY"), help="go on after a fix to the code")
    add("--results", metavar="FILE", type=path, help="the verifier's result, for the final report")
    return parser.parse_args(argv)


def commitment(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", text := text.strip().lower()):
        raise argparse.ArgumentTypeError("needs the 64 hex digits that `verify.py --init` printed")
    return text


def migrate(argv: Sequence[str] | None) -> int:
    """Other formats and other rules are not the hashed code's to read: another program does."""
    command = [sys.executable, "-m", "qwen_lesion.migrate", *(argv or sys.argv[1:])]
    return subprocess.call(command, env=os.environ | {"PYTHONPATH": str(prereg.ROOT)})


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments(argv)
    run = RunFolder.open(folder := named_folder(args.out, args.protocol))
    if (args.status or args.results or args.correction) and not run:
        raise Refusal(f"{folder} holds no run: name one with --out")
    if run and args.status:
        if run.done("freeze"):  # before that it would have to read every row
            run.find_losses()
        console.say(heading(run), *(line(run, phase) for phase in PHASES))
        return console.DONE
    if (
        run
        and run.begun
        and (run.format != prereg.FORMAT or (args.results and not run.same_rules()))
    ):
        return migrate(argv)
    with starting():
        from qwen_lesion.runner import options

    given = {key: getattr(args, key) for key in OPTIONS}
    folder.mkdir(parents=True, exist_ok=True)
    with journal.lock(folder):
        try:
            run = options.settle(options.Request(args.protocol, args.model, args.out, given))
        finally:
            with suppress(OSError):
                folder.rmdir()  # only an empty one goes: a refused start leaves nothing
        corrections.set_aside(run, PHASES)
        if args.correction:
            run = corrections.correct(run, PHASES, *args.correction)
        run.save()
        console.say(heading(run))
        refreezing = changes_bundle(run, args)
        restore(run, refreezing)
        if refreezing:
            refreeze(run, given)
        if args.results:
            freezing.accept(run, args.results)
        stopped = advance(run, args.phase)
        if stopped or args.phase == "report":
            console.say(what_next(run))
    return console.GATE_STOP if stopped else console.DONE


def command() -> int:
    return console.guarded(main)


if __name__ == "__main__":
    sys.exit(command())
