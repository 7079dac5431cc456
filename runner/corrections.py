"""S25: code may change under a run only by a recorded correction, which erases no measurement."""

from dataclasses import replace

from qwen_lesion.prereg import FORMAT, Refusal
from qwen_lesion.prereg.conclude.results import Correction
from qwen_lesion.prereg.decide.study import DEV_PHASES, GATES
from qwen_lesion.prereg.design import items
from qwen_lesion.prereg.measure.source import RowSource
from qwen_lesion.prereg.seal import audit, bundle
from qwen_lesion.prereg.stored import digest
from qwen_lesion.runner import console, journal, machine, options, saving
from qwen_lesion.runner.folder import PHASES, RunFolder


def correct(run: RunFolder, phase: str, why: str) -> RunFolder:
    """Record a correction, if the earlier phases come out the same. The rest will run again."""
    made, changed = run.state["corrections"], run.changed_files()
    if not changed and made and (made[-1]["phase"], made[-1]["why"]) == (phase, why):
        return run  # the same command again, after an interruption
    if phase not in PHASES or not why.strip():
        raise Refusal(f"--correction takes one of {', '.join(PHASES)}, and a reason")
    if not changed:
        raise Refusal("no audited file has changed, so there is nothing to correct")
    run.require_unsealed()

    # No row of format 1 says which prompt it answers, so none of its phases can be kept.
    earlier = DEV_PHASES[: PHASES.index(phase)] if run.format == FORMAT else ()
    kept = [name for name in earlier if run.done(name)]
    again = [gate for gate in GATES if gate not in kept and (run.folder / gate).exists()]
    code = bundle.own_code()
    correction = Correction(
        phase=phase,
        why=why,
        files=changed,
        code_sha256=digest(code),
        charged=sorted({phase, *again}),
    )
    state = run.state | {
        "protocol": options.current(run),
        "code": code,
        "phases": {name: run.state["phases"][name] for name in kept},
        "corrections": [
            *(c | {"charged": c.get("charged", [c["phase"]])} for c in made),
            correction,
        ],
    }
    if spent := audit.overdrawn(state["corrections"], state["protocol"]):
        limit = state["protocol"]["corrections"]["per_phase"]
        raise Refusal(f"phase {spent[0]} has had its {limit} corrections (S25): start a new study")

    corrected = RunFolder(run.folder, state)
    if run.format == FORMAT:
        state["execution"] = replay(run, kept, phase).facts  # the corrected code's from here on
    else:
        items.require_enough(corrected.plan)
        machine.inspect(corrected.plan, corrected.placement)
        console.say("This run is from an earlier version, so every phase is measured again.")
    before = run.folder / "superseded" / f"{len(state['corrections'])}.partial" / "state.json"
    journal.write(before, (run.folder / "state.json").read_bytes())
    corrected.save()
    journal.event(run.folder, "corrected", **correction)
    return corrected


def replay(run: RunFolder, kept: list[str], phase: str) -> machine.Loaded:
    """The model under the corrected code, once it has given the kept phases' rows and results."""
    loaded, store = run.started, saving.RowLog(*map(run.log, kept))
    loaded.engine = replace(loaded.engine, means=run.means() if "rank" in kept else None)
    store.log = None  # nothing is written until the correction is accepted
    study = run.load_study(kept, store)
    study.source = RowSource(run.plan, store, saving.watched(loaded.measure))
    try:
        audit.replay_exactly(study, study.source.measure)
    except Refusal as error:
        raise Refusal(f"the change reaches a phase before {phase}: {error}") from None
    return loaded


def set_aside(run: RunFolder) -> None:
    """Move what the last correction outdated to superseded/N. A kill half way is finished later."""
    final = run.folder / "superseded" / str(count := len(run.state["corrections"]))
    if count and not final.exists():
        (partial := final.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        for name in (*PHASES, "bundle.tar"):
            if not run.done(name) and (run.folder / name).exists():
                (run.folder / name).rename(partial / name)
        partial.rename(final)
