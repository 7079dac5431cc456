"""The registration as code. README.md, beside this file, is the registration as text."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# What is hashed and bundled, folders with all below them. Only the first can change a verdict.
DECIDING = (
    "qwen3.py",
    "fixtures.py",
    "readout.py",
    "lesion.py",
    "stats.py",
    "models",
    "data",
    "prereg",
)
HASHED = (*DECIDING, "runner", "run.py", "verify.py", "qwen_lesion.py")

FORMAT = 2  # of every file that this version starts


class Refusal(Exception):
    """Something that the user must put right. The programs print it as one line and exit with 2."""
