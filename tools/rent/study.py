"""`run`: the study's phases on a pod, with their outputs brought home as they appear."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.tools.rent import (
    DONE,
    GATE_STOP,
    ROOT,
    Ended,
    completion,
    lease,
    load,
    outputs,
    pods,
    say,
    sha256,
    source,
    ssh,
)
from qwen_lesion.tools.rent.plan import Plan
from qwen_lesion.tools.rent.provider import Provider
from qwen_lesion.tools.rent.settings import Limits, Machine

SYNC, REFRESH = 60, 900  # seconds between two syncs, and between two notebook pages


def needs_pod(out: Path, about: Json, commitment: str, correction: Sequence[str] | None) -> bool:
    """Whether anything is left to measure. It refuses here what run.py would refuse at a price."""
    if completion.registered(out) not in (None, about["sha256"]):
        raise Refusal(f"{out} holds another study than the planned one: give a new --out")
    state = load(out / "state.json")
    recorded = state["code"] if "register" in state.get("phases", ()) else about["code"]
    changed = sorted({name for name, _ in recorded.items() ^ about["code"].items()})
    made = [[c["phase"], c["why"]] for c in state.get("corrections", ())]
    if correction and not changed and made[-1:] == [list(correction)]:
        correction = None  # the same command again, after an interruption
    if correction:
        if correction[0] not in about["phases"] or not correction[1].strip():
            raise Refusal(f"--correction takes one of {', '.join(about['phases'])}, and a reason")
        if not changed:
            raise Refusal("no audited file has changed, so there is nothing to correct")
        if [m[0] for m in made].count(correction[0]) >= about["protocol"]["corrections"][
            "per_phase"
        ]:
            raise Refusal(f"phase {correction[0]} has had its corrections (S25): start a new study")
    elif "freeze" in state.get("phases", ()) and state["options"]["commitment"] == commitment:
        return False
    elif changed:
        raise Refusal(
            f"the code changed under this run ({', '.join(changed)}): restore it, or name the "
            'first phase that the change affects with --correction PHASE "why"'
        )
    if (out / "sealed.json").exists():
        raise Refusal(f"{out} has its sealed result, so its bundle is final (S40)")
    if damaged := outputs.damaged(out):
        raise Refusal(f"{out / damaged[0]} is not as it was synced: restore it from a copy")
    return True


def follow(plan: Plan) -> Callable[[ssh.Shell], None]:
    """A function that syncs, tells of each phase that has ended, and refreshes the notebook."""
    told, refreshed = set(completion.phases(plan)), 0.0

    def sync(shell: ssh.Shell) -> None:
        nonlocal refreshed
        outputs.pull(shell, plan.out)
        if (found := completion.registered(plan.out)) not in (None, plan.public["protocol_sha256"]):
            raise Ended(f"the pod registered the protocol {found}, which is not the plan's")
        for phase in (phases := completion.phases(plan)):
            if phase not in told:
                say("{:<9} {}: {}".format(*phase))
        told.update(phases)
        if time.time() >= refreshed + REFRESH:
            refreshed = time.time()
            try:
                page = completion.progress(plan, "running")
                plan.notebook.publish({"notebook.md": page}, "Refresh the notebook")
            except Refusal as refusal:
                say(f"The study goes on, though {refusal}")

    return sync


def conduct(shell: ssh.Shell, plan: Plan, words: Sequence[str]) -> None:
    sync, due = follow(plan), 0.0

    def meanwhile() -> None:
        nonlocal due
        if time.time() >= due:
            due = time.time() + SYNC
            sync(shell)

    outputs.push(shell, plan.out)
    say("Running the study.")
    try:
        status = lease.job(shell, "study", "python", "run.py", *words, meanwhile=meanwhile)
        sync(shell)
    except Ended as end:
        if not isinstance(end, ssh.Unreachable):
            say(f"Finishing the batch in hand and syncing it, since {end.outcome}.")
            outputs.salvage(shell.name)
        raise
    # After a gate stop run.py also draws a report, which may fail for want of a plotting library.
    stopped = any(verdict == "failed" for _, verdict, _ in completion.phases(plan))
    if status not in (DONE, GATE_STOP) and not (stopped and completion.frozen(plan.out)):
        failure = lease.failed(shell, "study", f"the study crashed with exit status {status}")
        raise completion.Crash(failure.outcome, failure.advice)


def run(
    provider: Provider,
    plan: Plan,
    protocol: str | None,
    model: str | None,
    commitment: str,
    correction: Sequence[str] | None,
) -> int:
    out, since, ledger = plan.out, time.time(), plan.ledger
    limits, machine = Limits(**plan.public["limits"]), Machine(**plan.public["machine"])
    with lease.controller(ledger, provider):
        outputs.commit(out)
        about = source.inquire(
            name=protocol or plan.protocol,
            model=model or plan.model,
            planned=plan.public["protocol"],
        )
        plan.require_published(about["sha256"])
        if not needs_pod(out, about, commitment, correction):
            return completion.complete(provider, plan, None)

        lease.quote(ledger, provider, "study", limits, machine)  # refuses before the smoke run
        frozen = outputs.private(out) / "source"
        code = source.freeze(frozen, {"protocol.toml": about["toml"].encode()})
        if any(sha256(frozen / file) != found for file, found in about["code"].items()):
            raise Refusal("the code changed while it was being frozen: run this again")
        source.smoke(frozen, code)

        # The pod gets the resolved protocol, so that no revision can move after the plan.
        folder, model_id = about["model_folder"], about["protocol"]["model"]["id"]
        upload = Path(folder) if folder and not (frozen / model_id).is_dir() else None
        place = f"source/{model_id}" if upload and upload.is_relative_to(ROOT) else "model"
        # It stops at the bundle: the report is drawn at home, where the ledger is.
        words = ["--out", "../out", "--phase", "freeze", "--protocol", "protocol.toml"]
        words += ["--model", f"../{place}" if upload else model_id, "--commitment", commitment]
        words += ["--correction", *correction] if correction else []
        words += ["--container", machine.image] if "@sha256:" in machine.image else []

        attempt, end = lease.quote(ledger, provider, "study", limits, machine), None
        (out / "DONE").unlink(missing_ok=True)
        try:
            with lease.rent(ledger, provider, attempt, since) as shell:
                lease.prepare(shell, frozen, plan.public["packages"])
                if upload:
                    shell.upload(upload, place, "--exclude=.*")
                conduct(shell, plan, words)
        except Ended as error:
            end = error
        except pods.Stranded:
            raise
        except Exception as error:  # a fault of ours gets its report too
            end = Ended(f"the controller failed ({type(error).__name__})", str(error))
        return completion.complete(provider, plan, end)
