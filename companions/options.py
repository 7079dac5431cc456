"""A dataclass of settings as options of a command line."""

import argparse
from dataclasses import field, fields
from typing import Any, TypeVar

from qwen_lesion.runner import console

T = TypeVar("T")


def setting(default: T, about: str, *choices: T) -> T:
    """A field that is a whole number from 1 up, or one of `choices`."""
    return field(default=default, metadata={"about": about, "choices": choices})


def declare(parser: argparse.ArgumentParser, settings: Any) -> None:
    group = parser.add_argument_group("settings")
    for each in filter(lambda each: each.metadata, fields(settings)):
        kind: dict[str, Any] = {"type": console.positive, "metavar": "N"}
        if choices := each.metadata["choices"]:
            kind = {"choices": choices}
        about = f"{each.metadata['about']} ({each.default})"
        group.add_argument("--" + each.name.replace("_", "-"), help=about, **kind)


def given(args: argparse.Namespace, settings: Any) -> dict[str, Any]:
    """The settings that the user typed."""
    found = {each.name: getattr(args, each.name) for each in fields(settings) if each.metadata}
    return {name: value for name, value in found.items() if value is not None}
