"""Grading. Model-written code runs under bubblewrap, and only ever sees inputs."""

import errno
import json
import os
import platform
import shutil
import struct
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from qwen_lesion.companions.banking import candidates
from qwen_lesion.companions.banking.records import Grades, Task
from qwen_lesion.prereg import Refusal
from qwen_lesion.runner import console

WALL_SECONDS = 5
PYTHON = Path(sys.executable).resolve()
RUNNER = Path(__file__).with_name("runner.py").read_text("utf-8")
MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # their numbers in linux/audit.h
# With these, a candidate could multiply its limits or outlive its grader. The limit on processes
# does not bind root, so forks are denied here. The numbers are by machine; 220 is aarch64's clone.
DENIED = {
    "clone": (56, 220),
    "fork": (57, 220),
    "vfork": (58, 220),
    "clone3": (435, 435),
    "io_uring_setup": (425, 425),
    "unshare": (272, 97),
    "prctl": (157, 167),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "add_key": (248, 217),
    "keyctl": (250, 219),
}


def seccomp_filter() -> bytes:
    """A classic BPF program that fails the denied calls, and every call of another ABI."""
    load, if_equal, if_at_least, give = 0x20, 0x15, 0x35, 0x06
    deny, allow = (give, 0, 0, 0x50000 | errno.EPERM), (give, 0, 0, 0x7FFF0000)
    program = [(load, 0, 0, 4), (if_equal, 1, 0, MACHINES[platform.machine()]), deny]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), deny]  # x32's calls
    for numbers in DENIED.values():
        program += [(if_equal, 0, 1, numbers[list(MACHINES).index(platform.machine())]), deny]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allow])


def bubblewrap(filter_descriptor: int) -> list[str]:
    """A root that holds only the interpreter and libraries, read-only, and a small empty /tmp."""
    libraries = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", sysconfig.get_config_var("LIBDIR")]
    visible = dict.fromkeys(map(str, [*libraries, sysconfig.get_path("stdlib"), PYTHON]))
    return [
        shutil.which("bwrap") or "bwrap",
        *("--unshare-all", "--cap-drop", "ALL", "--as-pid-1", "--die-with-parent", "--clearenv"),
        *(word for path in visible for word in ("--ro-bind-try", path, path)),
        *("--dev-bind", os.devnull, os.devnull, "--size", str(8 << 20), "--tmpfs", "/tmp"),
        *("--remount-ro", "/", "--chdir", "/tmp", "--seccomp", str(filter_descriptor)),
    ]


def execute(code: str, inputs: Sequence[Any], sandboxed: bool) -> list[Any] | None:
    """The repr of `transform` on each input, None where it raised; or None for a crash."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        # Files and not pipes: the limit on a file's size is then a limit on the output.
        out, errors, rules = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        command = [str(PYTHON), "-I", "-S", "-c", RUNNER]
        if sandboxed:
            os.pwrite(rules.fileno(), seccomp_filter(), 0)
            command = bubblewrap(rules.fileno()) + command
        try:
            status = subprocess.run(
                command,
                input=json.dumps([code, inputs]).encode(),
                stdout=out,
                stderr=errors,
                cwd=folder,
                env={},
                timeout=WALL_SECONDS,
                pass_fds=[rules.fileno()],
                start_new_session=True,  # it gets no terminal, and Ctrl-C cannot change its grade
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            return None
        if fault := os.pread(errors.fileno(), 500, 0).decode(errors="replace"):
            raise unavailable(fault)
        try:
            found = json.loads(os.pread(out.fileno(), 1 << 20, 0))
        except (ValueError, RecursionError):
            return None
    return found if status == 0 and isinstance(found, list) and len(found) == len(inputs) else None


def unavailable(cause: str) -> Refusal:
    return Refusal(
        f"the sandbox for model-written code does not work here ({cause.strip()}). It needs Linux, "
        "bubblewrap 0.7 or later, and user namespaces. --no-sandbox would run that code with all "
        "of your account's rights"
    )


def require(sandboxed: bool) -> None:
    """A broken sandbox must never pass for wrong answers."""
    if sandboxed and not (shutil.which("bwrap") and platform.machine() in MACHINES):
        raise unavailable("there is no bwrap for x86-64 or ARM64 on the PATH")
    imports = f"import {', '.join(candidates.MODULES)}\n"
    if execute(imports + "transform = sorted", [[2, 1]], sandboxed) != ["[1, 2]"]:
        raise unavailable("a correct program failed in it")


def grade(pairs: Sequence[tuple[Task, str]], sandboxed: bool) -> list[Grades]:
    """Both grades of each (task, code)."""
    screened = {code: candidates.passes_screen(code) for _, code in pairs}

    def one(pair: tuple[Task, str]) -> Grades:
        task, code = pair
        examples = task["visible"] + task["hidden"]
        found = screened[code] and execute(code, [e["input"] for e in examples], sandboxed)
        right = [a == repr(e["output"]) for a, e in zip(found or [0] * 16, examples, strict=True)]
        return {"visible_pass": all(right[:8]), "full_pass": all(right)}

    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        try:
            return list(console.progress("grading", pool.map(one, pairs), len(pairs)))
        finally:
            pool.shutdown(cancel_futures=True)
