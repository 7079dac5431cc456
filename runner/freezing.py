"""A run's bundle and its results: making them, keeping them whole, and taking in the verifier's."""

import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

from qwen_lesion.prereg import Record, Refusal, results
from qwen_lesion.prereg.source import RowSource
from qwen_lesion.prereg.stored import difference, pretty, sha256
from qwen_lesion.runner import archive, bundle, console, journal, published, saving
from qwen_lesion.runner.folder import FILES, RunFolder

REHEARSAL = "freeze/rehearsal.jsonl"


def freeze(run: RunFolder) -> Record:
    """S39: check and rehearse the very bytes that become bundle.tar. A stop is only checked."""
    from qwen_lesion.runner import ranking, remote  # they need torch

    seal = {"commitment": run.state["options"]["commitment"]}
    seal["corrections"] = run.state["corrections"]
    if seal["corrections"]:  # corrected code may want dev rows that no phase has asked for
        results.development(run.study)
    means = ranking.pack_means(run.study, run.means()) if run.study.complete else None
    data = bundle.build(run.study, means, seal)
    run.require_same_code()  # it may have been edited while this process ran
    name, path = sha256(data), run.folder / "bundle.tar"
    if (before := run.recorded("freeze")) and before["bundle_sha256"] != name:
        raise Refusal(f"{run.folder} no longer gives its frozen bundle: restore it from a copy")
    frozen = bundle.checked(data, path, whole=True)
    times = {phase: run.state["phases"][phase]["seconds"] for phase in run.study.results}
    execution = {**run.state["execution"], "seconds": times}
    done: Record = {"summary": f"bundle {name}, for checking only", "bundle_sha256": name}
    if frozen.study.complete:
        engine = cache(lambda: remote.thawed(run.on(execution["bits"]), frozen))
        measure = saving.watched(lambda *asked: engine().measure(*asked))
        with saving.RowLog(run.folder / REHEARSAL) as store:
            found, rows = published.evaluate(frozen, RowSource(run.plan, store, measure), execution)
        journal.write(run.folder / FILES["revealed_sha256"], rows)
        done |= {"summary": f"bundle {name}, rehearsed", "revealed_sha256": sha256(rows)}
    else:
        found = results.build(frozen.restated, frozen.study, results.unevaluated(), execution)
    journal.write(path, data)
    return done | {"results": found}


def remake_rows(run: RunFolder) -> None:
    """A rehearsal's lost revealed.tar, from its stored rows. That takes only the bundle's rules."""
    frozen, done = own_bundle(run), run.result("freeze")
    source = RowSource(run.plan, saving.RowLog(run.folder / REHEARSAL))
    rows = published.evaluate(frozen, source, done["results"]["execution"])[1]
    journal.write(run.folder / FILES["revealed_sha256"], rows)


def own_bundle(run: RunFolder) -> bundle.Bundle:
    path = run.folder / "bundle.tar"
    return bundle.checked(archive.read(path), path, whole=False)


def keep_stop(run: RunFolder) -> None:
    """A gate stop is the registered result. It is put in stopped/ before anything goes past it."""
    final, partial = run.folder / "stopped", run.folder / "stopped.partial"
    if not final.exists():  # unless this same command did it, and was then interrupted
        shutil.copytree(run.folder / "report", partial / "report", dirs_exist_ok=True)
        shutil.copy(run.folder / "bundle.tar", partial)
        partial.rename(final)
    console.say(f"The registered result, a stop, stays in {final}.")


def accept(run: RunFolder, path: Path) -> None:
    """Check the verifier's result, against the revealed rows too if they lie beside it."""
    if not run.done("freeze"):
        raise Refusal(f"{run.folder} has no bundle yet, so no result can belong to it")
    frozen, rows, revealed = own_bundle(run), path.with_name("revealed.tar"), None
    if rows.exists() and published.secret_of(rows):
        revealed = published.recompute(frozen, rows)[0]
    keep(run, path, published.checked(path, frozen, revealed))


def keep(run: RunFolder, path: Path, found: Record) -> None:
    """Keep a sealed result for the report, unless the run has another, kept or shown."""
    if found["kind"] != "sealed":
        raise Refusal(f"{path} is not a sealed result; the run's own report shows its rehearsal")
    kept = run.folder / "sealed.json"
    if kept.exists() and difference(journal.load(kept)["results"], found):
        raise Refusal(f"{path} differs from the sealed result in {kept}: remove the wrong one")
    require_replaceable(run, found)
    journal.save(kept, {"results": found}, run.format)


def require_replaceable(run: RunFolder, found: Record) -> None:
    path, shown = run.folder / "report" / "results.json", Record()
    with suppress(Refusal, FileNotFoundError):
        shown = published.read(path)
    if shown.get("kind") == "sealed" and difference(shown, found):
        raise Refusal(f"{path} is another, sealed result: give it as --results, or move it away")


def publish(run: RunFolder) -> Record:
    """Put the run's result in report/, and beside a rehearsal its public rows (S55)."""
    sealed, out = run.folder / "sealed.json", run.folder / "report"
    found: Record = (journal.load(sealed) if sealed.exists() else run.result("freeze"))["results"]
    require_replaceable(run, found)
    journal.write(out / "results.json", pretty(found))
    rows = run.folder / FILES["revealed_sha256"]
    if found["kind"] == "rehearsal" and rows.exists():
        journal.write(out / "revealed.tar", rows.read_bytes())
    elif rows.exists():
        published.drop_rehearsal(out)
    return found
