"""Files that survive a kill or a full disk: whole writes, append-only logs, and a folder's lock."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from qwen_lesion.prereg import FORMAT, Json, Refusal
from qwen_lesion.prereg.design.protocol import canonical, digest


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


def pretty(value: Json) -> bytes:
    return json.dumps(value, indent=1, sort_keys=True, allow_nan=False).encode() + b"\n"


def stamp(value: Json) -> Json:
    return value | {"format": FORMAT, "checksum": digest(value)}


def unstamp(data: bytes, source: object) -> Json:
    try:
        value: Json = json.loads(data)
        if (found := value.pop("format")) != FORMAT:
            raise Refusal(f"{source} has format {found}, and this version reads format {FORMAT}")
        if value.pop("checksum") == digest(value):
            return value
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise Refusal(f"{source} is damaged, and nothing was changed: restore it from a copy")


def save(path: Path, value: Json) -> None:
    write(path, pretty(stamp(value)))


def load(path: Path) -> Json:
    return unstamp(path.read_bytes(), path)


def append(path: Path, value: Json) -> None:
    """Add a line, first dropping what a kill or a full disk may have left of an unfinished one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read() not in (b"", b"\n"):
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        file.write(canonical(stamp(value)) + b"\n")
        file.flush()
        os.fsync(file.fileno())


def lines(path: Path) -> Iterator[Json]:
    """The finished lines of a log, if it exists."""
    if path.exists():
        with path.open("rb") as file:
            yield from (unstamp(line, path) for line in file if line.endswith(b"\n"))


def event(folder: Path, name: str, **details: Any) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    append(folder / "events.jsonl", {"time": now, "event": name, **details})


class RowStore:
    """Rows by measurement and item id. New ones go to the end of `log`, if there is one."""

    def __init__(self, *logs: Path) -> None:
        self.rows: dict[str, dict[str, Json]] = {}
        self.log = logs[-1] if logs else None
        self.unsaved: dict[str, dict[str, Json]] = {}
        self.saved_at = time.monotonic()
        for line in (line for log in logs for line in lines(log)):
            for name, rows in line["rows"].items():
                self.rows.setdefault(name, {}).update(rows)

    def __enter__(self) -> "RowStore":
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def add(self, name: str, rows: dict[str, Json]) -> None:
        self.rows.setdefault(name, {}).update(rows)
        self.unsaved.setdefault(name, {}).update(rows)
        if time.monotonic() - self.saved_at > 2:
            self.flush()

    def flush(self) -> None:
        if self.log and self.unsaved:
            append(self.log, {"rows": self.unsaved})
        self.unsaved, self.saved_at = {}, time.monotonic()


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
