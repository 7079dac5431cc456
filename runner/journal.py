"""Files that survive a kill or a full disk: whole writes, append-only logs, and a folder's lock."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from qwen_lesion.prereg import FORMAT, Refusal
from qwen_lesion.prereg.stored import canonical, digest, pretty


def write(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Afterwards `path` holds all of `data`, or else all that it held before."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def stamp(value: Mapping[str, object], version: int = FORMAT) -> dict[str, object]:
    return {**value, "format": version, "checksum": digest(value)}


def unstamp(data: bytes, source: object) -> tuple[Any, int]:
    """The value, and the format that it was written in."""
    try:
        value = json.loads(data)
        if (version := value.pop("format")) not in range(1, FORMAT + 1):
            raise Refusal(
                f"{source} has format {version!r:.20}, and this version reads 1 to {FORMAT}"
            )
        if value.pop("checksum") == digest(value):
            return value, version
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise damaged(source)


def damaged(source: object) -> Refusal:
    return Refusal(
        f"{source} is missing or damaged, and nothing was changed: restore it from a copy"
    )


def save(path: Path, value: Mapping[str, object], version: int = FORMAT) -> None:
    write(path, pretty(stamp(value, version)))


def load(path: Path) -> Any:
    return unstamp(path.read_bytes(), path)[0]


def append(path: Path, value: Mapping[str, object]) -> None:
    """Add a line, first dropping what a kill or a full disk may have left of an unfinished one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read() not in (b"", b"\n"):
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        file.write(canonical(stamp(value)) + b"\n")
        file.flush()
        os.fsync(file.fileno())


def lines(path: Path, skip_damaged: bool = False) -> Iterator[Any]:
    """The finished lines of a log, if it exists."""
    if path.exists():
        with path.open("rb") as file:
            for line in (line for line in file if line.endswith(b"\n")):
                with suppress(Refusal) if skip_damaged else nullcontext():
                    yield unstamp(line, path)[0]


def event(folder: Path, name: str, **details: object) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    append(folder / "events.jsonl", {"time": now, "event": name, **details})


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """The system releases it however the process ends, so it is never stale."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refusal(f"another process is working in {folder}: wait for it to end") from None
        yield
    finally:
        os.close(descriptor)
