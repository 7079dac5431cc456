"""The study's code at home: asking it, freezing it (S42), and trying it before anything is paid."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.tools.rent import DONE, ROOT, checksums, digest, say, state_folder

FROZEN = ("prereg", "data", "protocols", "report", "planted", "tools")  # and the top's *.py


def cause(done: "subprocess.CompletedProcess[str]") -> str:
    last = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
    return last or f"exit status {done.returncode}"


def python(*arguments: str | Path, question: str = "") -> "subprocess.CompletedProcess[str]":
    """A program of this checkout. Relative paths keep the meaning that they have for the user."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, "-P", *arguments],
        input=question,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )


def inquire(**question: object) -> Json:
    if (done := python("-m", "tools.rent.inquire", question=json.dumps(question))).returncode:
        raise Refusal(cause(done))
    return dict(json.loads(done.stdout))


def pins(packages: dict[str, str]) -> list[str]:
    """Requirements for the pod. Without a suffix such as +cpu, torch is the CUDA build."""
    found = [f"{n}=={v.partition('+')[0]}" for n, v in packages.items() if n != "python"]
    if not all(re.fullmatch(r"\w+==[\w.]+", pin, re.ASCII) for pin in found):
        raise Refusal(f"these are not names and versions of packages: {found}")
    return found


def freeze(target: Path, extra: dict[str, bytes]) -> str:
    """Copy the code and `extra` to `target`, with checksums for the pod. Return the code's hash."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    for path in ROOT.glob("*.py"):
        shutil.copyfile(path, target / path.name)
    for name in FROZEN:
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__py*", ".*"))
    for name, data in extra.items():
        (target / name).write_bytes(data)
    files = checksums(target)
    (target / "SHA256SUMS").write_text("".join(f"{v}  {name}\n" for name, v in files.items()))
    return digest({name: found for name, found in files.items() if name not in extra})


def smoke(frozen: Path, code: str) -> None:
    """The frozen code, which has this hash, must take the planted model through every gate."""
    if ((out := state_folder() / "smoke" / code[:16]) / "passed").exists():
        return
    say("Smoke run on the planted model, here on the CPU.")
    options = ["--protocol", "tools/rent/smoke.toml", "--device", "cpu", "--out", str(out)]
    command = [sys.executable, "-B", "run.py", *options]
    done = subprocess.run(command, cwd=frozen, capture_output=True, text=True, check=False)
    if done.returncode != DONE:
        raise Refusal(f"the smoke run in {out} failed, so nothing was rented: {cause(done)}")
    (out / "passed").touch()
