"""The registration as code. docs/preregistration.md maps each rule to its function and test."""

from typing import Any

Json = dict[str, Any]

FORMAT = 1  # of every stored file


class Refusal(Exception):
    """Something that the user must put right. The programs print it as one line and exit with 2."""
