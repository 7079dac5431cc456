"""The whole GPU path, with no network: preflight, GPU tests, benchmark, and a study.

The weights are random. The same command goes on after a stop, and repeats only what failed.
Exit status: 0 all passed, 1 a step failed, 2 refused.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from qwen_lesion.runner import starting

with starting():
    from qwen_lesion.prereg import ROOT, Refusal
    from qwen_lesion.runner import console, journal, machine
    from qwen_lesion.tools.bench import shapes


def steps(args: argparse.Namespace) -> dict[str, list[object]]:
    """Each is Python's arguments, for a process of its own that has the GPU's whole memory."""
    out, device = args.out.resolve(), ("--device", args.device)
    bench = ["-m", "tools.bench", "--model", args.model, *device]
    study = ["--protocol", args.protocol.resolve(), "--model", out / "weights", "--keep-going"]
    return {
        "preflight": [*bench, "--preflight", "--json"],
        "tests": ["-m", "pytest", "-m", "gpu"],
        "benchmark": [*bench, "--json"],
        "weights": [*bench, "--dtype", "bfloat16", "--save", out / "weights"],
        "study": ["run.py", *study, *device, "--out", out / "study"],
    }


def perform(arguments: Sequence[object], log: Path) -> bool:
    """Whether the program ends well. What it prints is shown, and added to the log."""
    command = [sys.executable, "-u", *map(str, arguments)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    # In a group of its own, so that Ctrl-C reaches only this process, which then ends it.
    child = subprocess.Popen(
        command,
        cwd=ROOT,
        env=offline,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    )
    assert child.stdout
    with child, log.open("a", encoding="utf-8", buffering=1) as file:
        try:
            for line in child.stdout:
                print(line, end="", flush=True)
                file.write(line)
        except BaseException:
            child.terminate()
            file.write(child.communicate()[0])  # it saves its work first
            raise
    return child.returncode == 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = console.Parser(prog="python -m tools.gpu_check", description=__doc__)
    add, path, study = parser.add_argument, console.path, Path(__file__).with_suffix(".toml")
    add("--out", metavar="DIR", type=path, default="runs/gpu-check", help="(%(default)s)")
    add("--model", choices=shapes.SHAPES, default="Qwen3-8B", help="the shape (%(default)s)")
    add("--protocol", metavar="FILE", type=path, default=study, help="another than gpu_check.toml")
    add("--device", default="cuda", help="cpu, cuda or cuda:N (%(default)s)")
    args = parser.parse_args(argv)
    on = machine.device(args.device)
    if not (ROOT / "tests").is_dir():
        raise Refusal("this runs the tests, so it needs a checkout of the project")
    if not args.protocol.is_file():
        raise Refusal(f"there is no protocol file {args.protocol}")

    args.out.mkdir(parents=True, exist_ok=True)
    with journal.lock(args.out):
        record, subject = args.out / "passed.json", f"{args.model} on {on}"
        found = journal.load(record) if record.exists() else {}
        if found.get("subject", subject) != subject:
            raise Refusal(f"{args.out} holds a check of {found['subject']}: give a new --out")
        seconds, names = found.get("seconds", {}), steps(args)
        for name, arguments in names.items():
            if name == "weights" and (args.out / name).exists():  # a folder appears only whole
                seconds.setdefault(name, 0)
            if name not in seconds:
                console.say(f"== {name}")
                began = time.monotonic()
                if perform(arguments, args.out / f"{name}.log"):
                    seconds[name] = round(time.monotonic() - began)
                    journal.save(record, {"subject": subject, "seconds": seconds})
    for name in names:
        failed = f"FAILED: see {args.out / name}.log"
        console.say(f"{name:<10} " + (f"passed, {seconds[name]} s" if name in seconds else failed))
    return 0 if seconds.keys() == names.keys() else 1


if __name__ == "__main__":
    sys.exit(console.guarded(main))
