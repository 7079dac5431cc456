"""S25: code may change under a run only by a recorded correction, which erases no measurement."""

from qwen_lesion.prereg import Refusal
from qwen_lesion.prereg.decide.study import DEV_PHASES
from qwen_lesion.prereg.design.protocol import digest
from qwen_lesion.prereg.seal import audit, bundle
from qwen_lesion.runner import journal
from qwen_lesion.runner.folder import PHASES, RunFolder


def correct(run: RunFolder, phase: str, why: str) -> None:
    """Record a correction, if the earlier phases come out the same. The rest will run again."""
    state, changed = run.state, run.changed_files()
    made = state["corrections"]
    if not changed and made and (made[-1]["phase"], made[-1]["why"]) == (phase, why):
        return  # the same command again, after an interruption
    if phase not in PHASES or not why.strip():
        raise Refusal(f"--correction takes one of {', '.join(PHASES)}, and a reason")
    if not changed:
        raise Refusal("no audited file has changed, so there is nothing to correct")
    run.require_unsealed()
    if (limit := state["protocol"]["corrections"]["per_phase"]) <= sum(
        c["phase"] == phase for c in made
    ):
        raise Refusal(f"phase {phase} has had its {limit} corrections (S25): start a new study")

    kept = [name for name in DEV_PHASES[: PHASES.index(phase)] if run.done(name)]
    engine, facts = run.started
    engine.means = run.means() if "rank" in kept else None
    try:
        audit.replay_exactly(run.load_study(kept), engine.measure)
    except Refusal as error:
        raise Refusal(f"the change reaches a phase before {phase}: {error}") from None
    engine.means = None

    state["code"] = bundle.hashes(bundle.audited())
    state["execution"] = facts  # the recorded batch is the corrected code's from here on
    state["phases"] = {name: state["phases"][name] for name in kept}
    made.append(
        {"phase": phase, "why": why, "files": changed, "code_sha256": digest(state["code"])}
    )
    run.save()
    journal.event(run.folder, "corrected", **made[-1])


def set_aside(run: RunFolder) -> None:
    """Move what the last correction outdated to superseded/N. A kill half way is finished later."""
    final = run.folder / "superseded" / str(count := len(run.state["corrections"]))
    if count and not final.exists():
        (partial := final.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        for name in (*PHASES, "bundle.tar"):
            if not run.done(name) and (run.folder / name).exists():
                (run.folder / name).rename(partial / name)
        partial.rename(final)
