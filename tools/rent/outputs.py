"""The run folder's way to the pod, and back under checksums (S45)."""

import time
from pathlib import Path
from typing import Any

from qwen_lesion.prereg import Refusal
from qwen_lesion.runner import journal
from qwen_lesion.runner.journal import write
from qwen_lesion.tools.rent import Ended, checksum, checksums, encode, load, say, ssh
from qwen_lesion.tools.rent.settings import GRACE

HOME_ONLY = ("report", "DONE", "completion.json", "ledger.json")
REWRITTEN = ("state.json", "events.jsonl")  # by the report at home; they carry their own checksums


def private(out: Path) -> Path:
    return out / ".rent"


def read(out: Path, name: str) -> dict[str, Any]:
    """One of the study's own records, which is empty until it has come home."""
    return dict(journal.load(out / name)) if (out / name).exists() else {}


def done(out: Path) -> list[str]:
    return list(read(out, "state.json").get("phases", ()))


def push(shell: ssh.Shell, out: Path) -> None:
    shell.upload(out, "out", "--exclude=.*", *(f"--exclude=/{name}" for name in HOME_ONLY))
    write(ssh.folder(shell.name) / "out.json", encode({"out": str(out)}))  # for `salvage`


def pull(shell: ssh.Shell, out: Path) -> None:
    """Fetch a snapshot of the pod's run folder. Nothing of it is kept unless all of it holds."""
    lines = shell.script("snapshot").splitlines()
    if not (expected := {line[64:].removeprefix("  ./"): line[:64] for line in lines}):
        return
    for _ in range(3):
        shell.rsync(f"pod:{ssh.REMOTE}/snapshot/", f"{private(out)}/incoming/")
        if checksums(private(out) / "incoming") == expected:
            break
    else:
        raise Ended("the outputs arrived damaged three times", "the last good copy is kept")
    if any(name.startswith(".") or name.split("/")[0] in HOME_ONLY for name in expected):
        raise Ended("the pod sent files that are not the study's")
    write(private(out) / "incoming.json", encode({"files": expected}))
    commit(out)


def commit(out: Path) -> None:
    """Move a checked snapshot in, state.json last. If this is cut short, it is done again later."""
    if not (files := load(marker := private(out) / "incoming.json").get("files")):
        return
    before, incoming = synced(out), private(out) / "incoming"
    for path in incoming.rglob("*/"):  # an empty one can have a meaning, as under superseded/
        (out / path.relative_to(incoming)).mkdir(parents=True, exist_ok=True)
    for name in sorted(files, key=lambda name: name == "state.json"):
        if not holds(out / name, files[name]):
            write(out / name, (incoming / name).read_bytes())
    for name in before.keys() - files.keys():
        (out / name).unlink(missing_ok=True)
    marker.replace(private(out) / "synced.json")


def synced(out: Path) -> dict[str, str]:
    return dict(load(private(out) / "synced.json").get("files", {}))


def holds(path: Path, expected: str) -> bool:
    return path.is_file() and checksum(path) == expected


def damaged(out: Path) -> list[str]:
    """The files that are no longer as they were synced."""
    files = {name: found for name, found in synced(out).items() if name not in REWRITTEN}
    return [name for name, expected in files.items() if not holds(out / name, expected)]


def salvage(name: str) -> None:
    """Let the study finish its batch, and fetch what it has. It only tries, and not for long."""
    until = time.time() + GRACE - 30

    def check() -> None:
        if time.time() > until:
            raise Ended("there is no time left")

    try:
        out = load(ssh.folder(name) / "out.json").get("out")
        if out and (ssh.folder(name) / "config").exists():
            shell = ssh.Shell(name, check, tries=3)
            commit(Path(out))
            shell.script("stop", "study")
            pull(shell, Path(out))
    except (Refusal, OSError) as error:
        say(f"The last outputs were not fetched, so the study resumes from earlier ones ({error}).")
