"""Run the lesion study, phase by phase. With no options it is the registered Qwen3-8B study.

Exit status: 0 done, 2 refused, 3 stopped by a gate (the report is still written).
"""

import argparse
import hashlib
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.prereg.conclude import holdout, results
from qwen_lesion.prereg.decide import phases
from qwen_lesion.prereg.decide.study import DEV_PHASES, GATES
from qwen_lesion.prereg.design.protocol import ROOT
from qwen_lesion.prereg.measure import ranking
from qwen_lesion.prereg.measure.source import Measurement, RowSource
from qwen_lesion.prereg.seal import audit, bundle
from qwen_lesion.runner import console, corrections, journal, options
from qwen_lesion.runner.folder import PHASES, RunFolder


def register(run: RunFolder) -> Json:
    run.state["code"] = code = bundle.hashes(bundle.audited())
    reader, container = run.engine.reader, run.state["options"]["container"]
    return phases.register(run.state["protocol"], reader, run.state["execution"], code, container)


def rank(run: RunFolder) -> Json:
    result, means = ranking.rank(run.study, run.engine.reader, run.folder / "rank")
    data = ranking.dump_tensors({"means": means})
    journal.write(run.folder / "rank" / "means.safetensors", data)
    return result | {"means_sha256": hashlib.sha256(data).hexdigest()}


def freeze(run: RunFolder) -> Json:
    """S39: write the bundle, and rehearse that very file. After a gate stop it is only checked."""
    seal = {
        "commitment": run.state["options"]["commitment"],
        "corrections": run.state["corrections"],
    }
    means = run.means() if run.study.complete else None
    run.require_same_code()  # it may have been edited while this process ran
    journal.write(run.folder / "bundle.tar", bundle.build(run.study, means, seal, bundle.audited()))
    frozen, study = audit.check(run.folder / "bundle.tar")
    evaluation = None
    if study.complete:
        means, probe = frozen.means(study), study.results["probe"]

        def measure(ask: Measurement, texts: Sequence[str]) -> Iterator[dict[int, Json]]:
            return replace(run.engine, means=means, probe=probe).measure(ask, texts)

        with journal.RowStore(run.folder / "freeze" / "rehearsal.jsonl") as store:
            evaluation = holdout.evaluate(
                study, RowSource(study.protocol, store, measure), study.public.rehearsal
            )
    seconds = {phase: done["seconds"] for phase, done in run.state["phases"].items()}
    kind = "rehearsal" if study.complete else "development"
    found = results.build(
        frozen, study, kind, evaluation, run.state["execution"] | {"seconds": seconds}
    )
    summary = f"bundle {frozen.sha256}, {'rehearsed' if study.complete else 'for checking only'}"
    return {"summary": summary, "bundle_sha256": frozen.sha256, "results": found}


def report(run: RunFolder) -> Json:
    """The report is not audited, so it runs as a program of its own on results.json."""
    sealed = run.folder / "sealed.json"
    found = journal.load(sealed)["results"] if sealed.exists() else run.result("freeze")["results"]
    journal.write(run.folder / "report" / "results.json", journal.pretty(found))
    command = [sys.executable, "-m", "report", str(run.folder.resolve())]
    if subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, check=False).returncode:
        raise Refusal(
            f"the report was not drawn; its figures are in {run.folder}/report/results.json"
        )
    for line in results.lines(found):
        console.say(line)
    return {"summary": f"{run.folder}/report/report.md and report.html"}


def decision(phase: str) -> Callable[[RunFolder], Json]:
    return lambda run: audit.DECISIONS[phase](run.study)


STEPS: dict[str, Callable[[RunFolder], Json]] = {
    "register": register,
    "pilot": decision("pilot"),  # gates.pilot
    "r1": decision("r1"),  # gates.r1
    "r2": decision("r2"),  # gates.r2
    "rank": rank,
    "l1": decision("l1"),  # selection.l1
    "l2": decision("l2"),  # gates.l2
    "controls": decision("controls"),  # controls.controls
    "probe": lambda run: phases.probe(run.study),
    "observer": decision("observer"),  # phases.observer
    "freeze": freeze,
    "report": report,
}


def advance(run: RunFolder, last: str) -> bool:
    """Run whatever is unfinished up to `last`, and say whether a gate has stopped the study.

    A stop skips the other dev phases, but never the bundle and the report: it is a result.
    """
    stopped = False
    for phase, step in STEPS.items():
        if stopped and phase in DEV_PHASES:
            continue
        if not run.done(phase) or phase == "report":
            perform(run, phase, step)
        console.say(line(run, phase))
        result = run.result(phase)
        if result.get("status") == "failed":  # even --keep-going needs a lesion to go on with
            stopped = not run.state["options"]["keep_going"] or result.get("lesions") == []
        if phase == last and not stopped:
            break
    return stopped


def perform(run: RunFolder, phase: str, step: Callable[[RunFolder], Json]) -> None:
    if phase != "report":
        run.require_same_code()
    journal.event(run.folder, "started", phase=phase)
    began = time.monotonic()
    if phase in DEV_PHASES:
        with run.study.lab.store as store:
            store.log = run.folder / phase / "rows.jsonl"
            result = step(run)
    else:
        result = step(run)
    run.finish(phase, result, time.monotonic() - began)
    if phase in DEV_PHASES:  # as stored, so that a resumed run sees the same
        run.study.results[phase] = run.result(phase)
    for checkpoint in run.folder.glob("rank/sums-*") if phase == "rank" else ():
        checkpoint.unlink()


def line(run: RunFolder, phase: str) -> str:
    if not run.done(phase):
        return f"{GATES.get(phase, phase):<9} not run"
    result = run.result(phase)
    return f"{GATES.get(phase, phase):<9} {result.get('status', 'done')}: {result['summary']}"


def accept(run: RunFolder, path: Path) -> None:
    """Keep the verifier's result for the report, if it belongs to this run's bundle."""
    if not run.done("freeze"):
        raise Refusal(f"{run.folder} has no bundle yet, so no result can belong to it")
    frozen = run.result("freeze")
    found = results.read(path, frozen["bundle_sha256"])
    results.require(
        path, found, {key: frozen["results"][key] for key in results.RESTATED}, "the bundle"
    )
    if found["kind"] != "sealed":
        raise Refusal(f"{path} is not a sealed result; the run's own report shows its rehearsal")
    journal.save(run.folder / "sealed.json", {"results": found})


def what_next(run: RunFolder, stopped: bool) -> str:
    out, found = shlex.quote(str(run.folder)), run.result("freeze")["results"]
    if stopped:
        return (
            f"Stopped at {found['stopped_at']}, which is a result. --keep-going explores further."
        )
    if found["exploratory"]:
        return (
            "A gate failed, so all after it is exploratory, and this bundle can only be rehearsed."
        )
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
    add = parser.add_argument
    add("--protocol", metavar="FILE", help="a protocol file, or the name of a shipped one")
    add("--model", metavar="ID_OR_DIR", help="another model than the protocol's")
    add("--out", metavar="DIR", type=Path, help="the run folder (runs/PROTOCOL); alone, it resumes")
    add("--phase", metavar="NAME", choices=PHASES, default="report", help="stop after: %(choices)s")
    add("--status", action="store_true", help="show how far the run is, and change nothing")
    add("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
    add(
        "--dtype", choices=("auto", "bfloat16", "float32"), help="another dtype than the protocol's"
    )
    add("--batch-size", metavar="N", type=console.positive, help="changes no number (what fits)")
    add("--keep-going", action="store_true", default=None, help="explore past a failed gate")
    add("--commitment", metavar="HEX", type=commitment, help="what `verify.py --init` printed")
    add("--container", metavar="DIGEST", help="the container image's digest, for the record")
    add("--correction", nargs=2, metavar=("PHASE", "WHY"), help="go on after a fix to the code")
    add("--results", metavar="FILE", type=Path, help="the verifier's result, for the final report")
    return parser.parse_args(argv)


def commitment(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", text := text.strip().lower()):
        raise argparse.ArgumentTypeError("needs the 64 hex digits that `verify.py --init` printed")
    return text


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments(argv)
    folder = args.out or Path("runs", Path(args.protocol or "registered").stem)
    if args.status:
        if not (run := RunFolder.open(folder)).state:
            raise Refusal(f"{folder} holds no run: name one with --out")
        model, made = run.state["protocol"]["model"], len(run.state["corrections"])
        console.say(f"{folder}: {model['id']} in {model['dtype']}, {made} corrections")
        for phase in PHASES:
            console.say(line(run, phase))
        return console.DONE

    folder.mkdir(parents=True, exist_ok=True)
    with journal.lock(folder):
        try:
            run = RunFolder.open(folder)
            options.settle(run, vars(args))
        finally:
            with suppress(OSError):
                folder.rmdir()  # only an empty one goes: a refused start leaves nothing behind
        corrections.set_aside(run)
        if args.correction:
            corrections.correct(run, *args.correction)
            corrections.set_aside(run)
        if args.results:
            accept(run, args.results)
        stopped = advance(run, args.phase)
        if stopped or args.phase == "report":
            console.say(what_next(run, stopped))
    return console.GATE_STOP if stopped else console.DONE


def command() -> int:
    return console.guarded(main)


if __name__ == "__main__":
    sys.exit(command())
