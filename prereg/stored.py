"""Records as they are stored: their bytes, their hashes, and how two of them are compared."""

import hashlib
import json
import math
from functools import cache
from types import UnionType
from typing import (
    Any,
    ForwardRef,
    Literal,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

KINDS = {str: "text in quotes", int: "a whole number", float: "a number", list: "a list in []"}
fields = cache(get_type_hints)


def canonical(value: object) -> bytes:
    """One spelling for each JSON value, so that equal values have equal hashes."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def pretty(value: object) -> bytes:
    return json.dumps(value, indent=1, sort_keys=True, allow_nan=False).encode() + b"\n"


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest(value: object) -> str:
    return sha256(canonical(value))


def difference(first: object, second: object, path: str = "") -> str | None:
    """Where two JSON values first differ. A float's last digits vary among builds of numpy."""
    if isinstance(first, dict) and isinstance(second, dict):
        if odd := sorted(first.keys() ^ second.keys()):
            return f"{path}/{odd[0]}"
        inner = (difference(first[key], second[key], f"{path}/{key}") for key in sorted(first))
        return next(filter(None, inner), None)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        if len(first) != len(second):
            return path or "/"
        inner = (difference(first[i], second[i], f"{path}/{i}") for i in range(len(first)))
        return next(filter(None, inner), None)
    if isinstance(first, float) and isinstance(second, float):
        same = math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-9)
    else:
        same = first == second and isinstance(first, bool) == isinstance(second, bool)
    return None if same else path or "/"


def misfit(value: Any, kind: Any, path: str) -> str | None:
    """How a parsed value fails to have the type `kind`, in words, or None if it has it."""
    if isinstance(kind, str | ForwardRef):  # a type within itself is followed once
        return None
    base, arguments = get_origin(kind) or kind, get_args(kind)
    if base in (Union, UnionType):
        faults = [misfit(value, option, path) for option in arguments]
        return faults[0] if all(faults) else None
    if base is Literal:
        choices = ", ".join(map(json.dumps, arguments))
        return None if value in arguments else f"{path} must be one of {choices}"
    base = dict if is_typeddict(kind) else base
    if base is not Any and type(value) is not base and (base, type(value)) != (float, int):
        return f"{path} must be {KINDS.get(base, f'a {base.__name__}')}, not {value!r:.40}"

    parts = []
    if is_typeddict(kind):
        if odd := (kind.__required_keys__ - value.keys()) | (value.keys() - fields(kind).keys()):
            return f"{path} must {'not ' * (min(odd) in value)}have {min(odd):.40}"
        parts = [(value[key], fields(kind)[key], f"{path}.{key}") for key in value]
    elif base is dict:
        parts = [(value[key], arguments[1], f"{path}.{key}") for key in value]
    elif base is list:
        parts = [(entry, arguments[0], path) for entry in value]
    return next(filter(None, (misfit(*part) for part in parts)), None)
