"""S25: code may change under a run only by a recorded correction, which erases no measurement."""

from collections.abc import Sequence
from dataclasses import replace

from qwen_lesion.prereg import Record, Refusal
from qwen_lesion.prereg.source import RowSource
from qwen_lesion.prereg.stored import digest
from qwen_lesion.prereg.study import GATES, Study
from qwen_lesion.runner import bundle, journal, replay, saving
from qwen_lesion.runner.folder import AFTER_DEV, RunFolder


def propose(run: RunFolder, phases: Sequence[str], phase: str, why: str) -> Record | None:
    """The state after a correction, or None if it was made already. It loads no model."""
    made, changed = run.state["corrections"], run.changed_files()
    if not changed and made and (made[-1]["phase"], made[-1]["why"]) == (phase, why):
        return None  # the same command again, after an interruption
    if phase not in phases or not why.strip():
        raise Refusal(f"--correction takes one of {', '.join(phases)}, and a reason")
    if not changed:
        raise Refusal("no audited file has changed, so there is nothing to correct")
    run.require_unsealed()

    earlier = [name for name in phases[: phases.index(phase)] if name not in AFTER_DEV]
    kept = {name: run.state["phases"][name] for name in earlier if run.done(name)}
    gates = [gate.lower() for gate in GATES]
    tried = {gate for gate in gates if run.done(gate) or (run.folder / gate).exists()}
    charged, code = sorted({phase} | (tried - kept.keys())), bundle.own_code()
    new: Record = {"phase": phase, "why": why, "files": changed}
    new |= {"code_sha256": digest(code), "charged": charged}
    if spent := bundle.overdrawn([*made, new], run.state["protocol"]):
        limit = run.state["protocol"]["corrections"]["per_phase"]
        raise Refusal(f"phase {spent[0]} has had its {limit} corrections (S25): start a new study")
    return run.state | {"code": code, "phases": kept, "corrections": [*made, new]}


def correct(run: RunFolder, phases: Sequence[str], phase: str, why: str) -> RunFolder:
    """Record a correction, if the kept phases ask for the same rows and come out the same."""
    if (state := propose(run, phases, phase, why)) is None:
        return run
    corrected = RunFolder(run.folder, state)
    loaded, store = corrected.started, saving.RowLog(*map(run.log, state["phases"]))
    loaded.engine = replace(loaded.engine, means=run.means() if corrected.done("rank") else None)
    try:
        study = Study(RowSource(run.plan, store), corrected.results(), corrected.devices())
        replay.corrected(study, saving.watched(loaded.measure), loaded.facts)
    except Refusal as error:
        raise Refusal(f"the change reaches a phase before {phase}: {error}") from None
    state["execution"] = loaded.facts  # the corrected code's numbers from here on
    return commit(corrected, phases)


def commit(run: RunFolder, phases: Sequence[str]) -> RunFolder:
    made = run.state["corrections"]
    before = run.folder / "superseded" / f"{len(made)}.partial" / "state.json"
    journal.write(before, (run.folder / "state.json").read_bytes())
    run.save()
    journal.event(run.folder, "corrected", **made[-1])
    set_aside(run, phases)
    return run


def set_aside(run: RunFolder, phases: Sequence[str]) -> None:
    """Move what the last correction outdated to superseded/N. A kill half way is finished later."""
    final = run.folder / "superseded" / str(count := len(run.state["corrections"]))
    if count and not final.exists():
        (partial := final.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        for name in (*phases, "bundle.tar"):
            if not run.done(name) and (run.folder / name).exists():
                (run.folder / name).rename(partial / name)
        partial.rename(final)
