"""The published record: a folder in a git checkout, pushed and read back (S42, S45, S47)."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from qwen_lesion.prereg import Refusal
from qwen_lesion.runner import printable
from qwen_lesion.runner.journal import write
from qwen_lesion.tools.rent.ledger import Summary


@dataclass(frozen=True)
class Notebook:
    checkout: Path
    study: str  # the name of its folder there

    def git(self, *arguments: str, allow: int = 0) -> bytes:
        try:
            done = subprocess.run(
                ["git", "--literal-pathspecs", "-C", self.checkout, *arguments],
                env=os.environ | {"GIT_TERMINAL_PROMPT": "0"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=60,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Refusal(f"git {arguments[0]} in {self.checkout} had no answer") from None
        if done.returncode not in (0, allow):
            said = " ".join(done.stderr.decode(errors="replace").split())[:300]
            raise Refusal(f"git {arguments[0]} failed in the notebook {self.checkout}: {said}")
        return done.stdout

    def upstream(self) -> tuple[str, str]:
        """The remote and the branch there. A clone of an empty repository has them too."""
        branch = self.git("symbolic-ref", "--short", "HEAD").decode().strip()
        remote, there = (
            self.git("config", f"branch.{branch}.{key}", allow=1).decode().strip()
            for key in ("remote", "merge")
        )
        if remote == ".":
            raise Refusal(f"the branch of {self.checkout} follows a local one: give it a remote")
        return remote or "origin", there or f"refs/heads/{branch}"

    def publish(self, files: dict[str, bytes], subject: str, replacing: str = "") -> None:
        """Commit these files alone, and push. The folder `replacing` then holds no others."""
        (remote, branch), paths = self.upstream(), [f"{self.study}/{name}" for name in files]
        if replacing:
            paths.append(f"{self.study}/{replacing}")
            shutil.rmtree(self.checkout / paths[-1], ignore_errors=True)
        for name, data in files.items():
            write(self.checkout / self.study / name, data)
        self.git("add", "--force", "--", *paths)
        if self.git("status", "--porcelain", "--", *paths):
            self.git("commit", "--quiet", "--message", f"{subject} of {self.study}", "--", *paths)
        try:
            self.git("push", "--quiet", "--", remote, f"HEAD:{branch}")
        except Refusal as refusal:  # perhaps somebody else has pushed
            try:
                self.git("pull", "--quiet", "--rebase", "--", remote, branch)
            except Refusal:
                self.git("rebase", "--abort", allow=128)
                raise refusal from None
            self.git("push", "--quiet", "--", remote, f"HEAD:{branch}")

    def published(self, names: Iterable[str]) -> dict[str, bytes]:
        """These files as the remote has them now. One that it lacks is empty."""
        self.git("fetch", "--quiet", "--", *self.upstream())
        paths = {name: f"FETCH_HEAD:./{self.study}/{name}" for name in names}
        return {name: self.git("cat-file", "blob", path, allow=128) for name, path in paths.items()}


def text(value: object) -> str:
    """Anyone's text as Markdown that shows just that text."""
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", printable(value))


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [header, ["---"] * len(header), *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def page(title: str, *blocks: str) -> bytes:
    return "\n\n".join([f"# {text(title)}", *blocks]).encode() + b"\n"


def total(summary: Summary) -> str:
    basis = "reconciled with billing" if summary["billed"] else "an estimate"
    return f"Spent in all: ${summary['total_usd']:.2f} ({basis})."


def spend(summary: Summary) -> list[str]:
    header = ["Purpose", "GPU", "USD an hour", "Started", "Ended", "USD", "Outcome"]
    rows = ([("" if v is None else v) for v in row.values()] for row in summary["attempts"])
    return ["## Ledger", table(header, rows), text(total(summary))]
