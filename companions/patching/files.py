"""The published file formats, and long passes that resume."""

import ctypes
import io
import pickle
import platform
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from qwen_lesion.prereg import Refusal
from qwen_lesion.runner import console, journal

T = TypeVar("T")

SAVE_SECONDS = 30


def save(path: Path, content: Mapping[str, Any]) -> None:
    """As .npz or as .pt, by the name. The file appears whole or not at all."""
    out = io.BytesIO()
    if path.suffix == ".npz":
        arrays: dict[str, Any] = {name: np.asarray(value) for name, value in content.items()}
        np.savez(out, **arrays)  # numpy 2.0 would store any option as one more array
    else:
        torch.save(dict(content), out)
    journal.write(path, out.getvalue())


def load(path: Path, *, mapped: bool = False) -> dict[str, Any]:
    """A .pt file that is `mapped` is read only where it is used."""
    try:
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                return dict(arrays)
        return dict(torch.load(path, "cpu", weights_only=True, mmap=mapped))
    except (ValueError, RuntimeError, EOFError, zipfile.BadZipFile, pickle.UnpicklingError):
        raise Refusal(f"{path} is damaged: restore it, or delete it to make it again") from None


def checkpoint(path: Path) -> Path:
    return path.with_name(f"unfinished_{path.stem}.pt")


def fold(path: Path, jobs: Sequence[T], state: Any, add: Callable[[Any, T], None]) -> Any:
    """`state` after `add(state, job)` for each job, on the way to the file `path`.

    The state is saved twice a minute, unless that would take over a tenth of the time, and on
    Ctrl-C. A pass that finds it goes on from there; `finish` removes it.
    """
    progress = {"done": 0, "state": state}
    if checkpoint(path).exists():
        progress = load(checkpoint(path))

    def work(job: T) -> bool:
        add(progress["state"], job)
        progress["done"] += 1
        if platform.libc_ver()[0] == "glibc":
            # Each job leaves small tensors between the large ones that it frees. glibc would keep
            # those gaps, unused, which made the heap grow by tens of megabytes a sample.
            ctypes.CDLL(None).malloc_trim(0)
        return True

    due, left = time.monotonic() + SAVE_SECONDS, jobs[progress["done"] :]
    try:
        for _ in console.progress(path.stem, console.whole_steps(map(work, left)), len(left)):
            if (now := time.monotonic()) > due:
                save(checkpoint(path), progress)
                due = now + max(SAVE_SECONDS, 10 * (time.monotonic() - now))
    except console.Stop:  # it comes between jobs, so the state is whole
        save(checkpoint(path), progress)
        raise
    return progress["state"]


def finish(path: Path, content: Mapping[str, Any]) -> None:
    save(path, content)
    checkpoint(path).unlink(missing_ok=True)
