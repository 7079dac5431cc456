"""A run's bundle and its results: making them, keeping them whole, and taking in the verifier's."""

import shutil
from pathlib import Path
from typing import TypedDict

from qwen_lesion.prereg import FORMAT, Refusal
from qwen_lesion.prereg.conclude import results
from qwen_lesion.prereg.conclude.results import Results, Seal
from qwen_lesion.prereg.measure.source import RowSource
from qwen_lesion.prereg.seal import archive, audit, bundle, published
from qwen_lesion.prereg.seal.reveal import Revealed
from qwen_lesion.prereg.stored import difference, pretty, sha256
from qwen_lesion.runner import console, journal, remote, saving
from qwen_lesion.runner.folder import RunFolder


class Freeze(TypedDict):
    summary: str
    bundle_sha256: str
    results: Results


def build(run: RunFolder) -> bytes:
    seal = Seal(commitment=run.state["options"]["commitment"], corrections=run.state["corrections"])
    data = bundle.build(run.study, run.means() if run.study.complete else None, seal)
    run.require_same_code()  # it may have been edited while this process ran
    return data


def freeze(run: RunFolder) -> Freeze:
    """S39: check and rehearse the very bytes that become bundle.tar. A stop is only checked."""
    data, path = build(run), run.folder / "bundle.tar"
    checked = audit.check(data, path)
    study, name = checked.study, checked.bundle.sha256
    if study.complete:
        with saving.RowLog(run.folder / "freeze" / "rehearsal.jsonl") as store:
            measure = saving.watched(
                lambda *asked: remote.frozen(run.loaded, checked).measure(*asked)
            )
            source = RowSource(study.plan, store, measure)
            found = results.evaluate(study, source, study.public.rehearsal)
        journal.write(
            run.folder / "freeze" / "revealed.tar", Revealed(None, [name], source.used()).pack()
        )
    else:
        found = results.unevaluated(study.failed[-1])
    journal.write(path, data)
    seconds = {phase: done["seconds"] for phase, done in run.state["phases"].items()}
    execution = {**run.state["execution"], **results.recorded(study), "seconds": seconds}
    return {
        "summary": f"bundle {name}, {'rehearsed' if study.complete else 'for checking only'}",
        "bundle_sha256": name,
        "results": results.build(
            checked.restated, "rehearsal" if study.complete else "development", found, execution
        ),
    }


def is_lost(run: RunFolder) -> bool:
    """Whether bundle.tar is no longer the one that was frozen."""
    path = run.folder / "bundle.tar"
    return not path.exists() or sha256(path.read_bytes()) != run.result("freeze")["bundle_sha256"]


def restore(run: RunFolder) -> None:
    data = build(run)
    if sha256(data) != run.result("freeze")["bundle_sha256"]:
        raise Refusal(f"{run.folder} no longer gives its frozen bundle: restore it from a copy")
    journal.write(run.folder / "bundle.tar", data)


def keep_stop(run: RunFolder) -> None:
    """A gate stop is the registered result. It is put in stopped/ before anything goes past it."""
    final, partial = run.folder / "stopped", run.folder / "stopped.partial"
    if not run.done("freeze") or not run.result("freeze")["results"]["stopped_at"]:
        return
    if is_lost(run) and not run.changed_files():
        restore(run)
    shutil.rmtree(partial, ignore_errors=True)
    journal.write(partial / "report" / "results.json", pretty(run.result("freeze")["results"]))
    if run.done("report") and (run.folder / "report").exists():
        shutil.copytree(run.folder / "report", partial / "report", dirs_exist_ok=True)
    shutil.copy(run.folder / "bundle.tar", partial)
    if final.exists():  # by this same command, which was then interrupted
        shutil.rmtree(partial)
    else:
        partial.rename(final)
    console.say(f"The registered result, a stop, stays in {final}.")


def accept(run: RunFolder, path: Path) -> None:
    """Keep the verifier's result for the report, if it is a sealed one of this run's bundle."""
    if not run.done("freeze"):
        raise Refusal(f"{run.folder} has no bundle yet, so no result can belong to it")
    own, found = run.result("freeze")["results"], published.read(path)
    published.require_own(path, found, own, (own.get("audit") or {}).get("items_sha256", ""))
    if found["kind"] != "sealed":
        raise Refusal(f"{path} is not a sealed result; the run's own report shows its rehearsal")
    if run.format == FORMAT and not run.changed_files():  # only its own code can check the rest
        frozen = run.folder / "bundle.tar"
        published.check(path, audit.check(archive.read(frozen), frozen), None)
    kept = run.folder / "sealed.json"
    if kept.exists() and difference(journal.load(kept)["results"], found):
        raise Refusal(f"{run.folder} has its sealed result, and {path} differs from it")
    journal.save(kept, {"results": found}, run.format)


def publish(run: RunFolder) -> Results:
    """Put the run's result in report/, and beside a rehearsal its public rows (S55)."""
    sealed, rows = run.folder / "sealed.json", run.folder / "freeze" / "revealed.tar"
    found: Results = (journal.load(sealed) if sealed.exists() else run.result("freeze"))["results"]
    journal.write(run.folder / "report" / "results.json", pretty(found))
    beside = run.folder / "report" / "revealed.tar"
    if rows.exists() and found["kind"] == "rehearsal":
        journal.write(beside, rows.read_bytes())
    elif rows.exists() and beside.exists() and beside.read_bytes() == rows.read_bytes():
        beside.unlink()
    return found


def lines(result: Results) -> list[str]:
    """For the terminal. A result of format 1 has no headline."""
    kind = result["kind"] + (", exploratory" if result["exploratory"] else "")
    verdicts = result["hypotheses"] | {"Positive result": result["positive_result"]}
    found = [
        f"{name} {verdict['status'].replace('_', ' ')} ({kind}): {verdict['reason']}"
        for name, verdict in verdicts.items()
    ]
    return found + ([result["headline"]] if "headline" in result else [])
