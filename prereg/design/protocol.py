"""Reading and checking a protocol: registered.toml, overlaid with a file's differences."""

import difflib
import hashlib
import json
import math
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qwen_lesion import fixtures
from qwen_lesion.prereg import Refusal
from qwen_lesion.readout import CHAT_FORMATS, LABELS

Protocol = dict[str, Any]  # the tables of registered.toml

ROOT = Path(__file__).resolve().parents[2]
MAX_BYTES = 1 << 20
MAX_COUNT = 100_000  # of items, draws, components or anything else that a protocol counts
CHOICES = {
    "target": fixtures.TASKS,
    "model.dtype": ("auto", "bfloat16", "float32"),
    "model.chat": CHAT_FORMATS,
}
MAY_BE_ZERO = ("pilot.keep", "controls.bisections", "corrections.per_phase")
NOT_SHARES = ("l1.perplexity_ratio_below", "probe.c")  # all other decimals lie within 0-1
KINDS = {str: "text in quotes", int: "a whole number", float: "a number", list: "a list in []"}


def registered() -> Protocol:
    return read(ROOT / "prereg" / "registered.toml")


def read(path: Path) -> Protocol:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Refusal(f"{path} is larger than the 1 MiB that a protocol may have")
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text: save it with that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise Refusal(f"{path} is not valid TOML: {error}") from None


def load(name: str | None) -> Protocol:
    """The registered protocol, or one given as a file or as the name of a shipped file."""
    if name is None:
        return resolve({})
    shipped = {path.stem: path for path in sorted((ROOT / "protocols").glob("*.toml"))}
    shipped["registered"] = ROOT / "prereg" / "registered.toml"
    path = (
        Path(name)
        if Path(name).is_file()
        else shipped.get(name.removeprefix("protocols/").removesuffix(".toml"))
    )
    if path is None:
        raise Refusal(f"no protocol {name}: give a file, or one of {', '.join(shipped)}")
    return resolve(read(path))


def resolve(differences: Protocol) -> Protocol:
    """Overlay the registered protocol, and refuse by key name whatever cannot be run."""
    protocol = registered()
    defaults, given = flatten(protocol), flatten(differences)
    if given.get("model.id", defaults["model.id"]) != defaults["model.id"]:
        protocol["model"]["revision"] = ""  # another model gets its own, pinned when a run starts
    for key, value in given.items():
        if key not in defaults:
            close = difflib.get_close_matches(key, defaults, n=1, cutoff=0.5)
            advice = f"did you mean {close[0]}?" if close else "see prereg/registered.toml"
            raise Refusal(f"unknown protocol key {key}: {advice}")
        table, _, name = key.rpartition(".")
        (protocol[table] if table else protocol)[name] = checked(key, value, defaults[key])
    for key, holds, requirement in requirements(flatten(protocol)):
        if not holds:
            raise Refusal(f"protocol key {key} must {requirement}")
    return protocol


def checked(key: str, value: Any, default: Any) -> Any:
    """`value`, if it has the type of the registered one and a range that makes sense."""
    if isinstance(default, float) and type(value) is int:
        value = float(value)
    if type(value) is not type(default):
        kind = KINDS.get(type(default), "a table in {}")
        raise Refusal(f"protocol key {key} must be {kind}, not {value!r:.60}")
    if isinstance(value, list):
        like = default[0] if default else {"task": "", "problem": "", "reply": ""}
        return [checked(key, entry, like) for entry in value]
    if isinstance(value, dict):
        if value.keys() != default.keys():
            raise Refusal(f"each entry of protocol key {key} must have {', '.join(default)}")
        return {name: checked(f"{key}.{name}", value[name], "") for name in default}
    if isinstance(value, str):
        if key in CHOICES and value not in CHOICES[key]:
            raise Refusal(f"protocol key {key} must be one of {', '.join(CHOICES[key])}")
        return value
    if isinstance(value, float):
        low, high = (1e-9, 1e9) if key in NOT_SHARES else (0.0, 1.0)
    else:
        low, high = (0, 2**31) if "seed" in key else (int(key not in MAY_BE_ZERO), MAX_COUNT)
    if not low <= value <= high:
        raise Refusal(f"protocol key {key} must lie between {low} and {high}, not {value}")
    return value


def requirements(p: dict[str, Any]) -> Iterator[tuple[str, bool, str]]:
    """(key, whether it holds, what is required) for the values that constrain one another."""
    dev, strata = p["items.dev"], len(fixtures.capacity("arithmetic"))
    yield "model.id", bool(p["model.id"].strip()), "name a model"
    for key in ("items.dev", "items.holdout", "rehearsal.items"):
        yield key, p[key] % 2 == 0, "be even, so that A is right in exactly half (S7)"
    for key in ("items.dev", "items.holdout"):
        yield key, p[key] >= strata * p["pilot.keep"], f"be at least {strata} × pilot.keep"
    for key in ("r1.subset", "controls.screen", "probe.folds"):
        yield key, p[key] <= dev, f"not exceed items.dev ({dev})"
    yield "splits.screen", p["splits.screen"] < dev, f"be less than items.dev ({dev})"
    yield "probe.folds", p["probe.folds"] >= 2, "be at least 2"
    yield "bootstrap.level", 0 < p["bootstrap.level"] < 1, "lie strictly between 0 and 1"
    yield (
        "pilot.min_accuracy",
        p["pilot.min_accuracy"] <= p["pilot.max_accuracy"],
        "not exceed pilot.max_accuracy",
    )
    for key in ("grid.heads", "grid.neurons", "probe.c"):
        yield key, bool(p[key]) and p[key] == sorted(set(p[key])), "hold rising values"
    seeds = p["splits.seeds"]
    yield "splits.seeds", 0 < len(seeds) == len(set(seeds)), "hold distinct seeds"
    apart = abs(p["controls.first_head_seed"] - p["controls.first_neuron_seed"])
    yield (
        "controls.per_family",
        p["controls.per_family"] <= apart,
        "not make the families' seeds overlap",
    )
    for key in ("history.target_items", "history.off_target_items"):
        yield key, p[key] <= p["history.support"], "not exceed history.support"
    yield "history.support", p["history.support"] % 2 == 0, "be even"
    yield "confidence.midpoints", len(p["confidence.midpoints"]) == len(LABELS), "hold five values"
    tasks = {example["task"] for example in p["answer.examples"]}
    yield "answer.examples", tasks <= set(fixtures.TASKS), f"name tasks among {fixtures.TASKS}"
    have = len(fixtures.paragraphs())
    yield "fluency.paragraphs", p["fluency.paragraphs"] <= have, f"not exceed the {have} there are"
    # The pilot may send all of arithmetic to its smallest stratum. A tenth is left spare, for
    # worked examples and for the rounding of each set's mix.
    drawn = dev + p["items.holdout"] + p["rehearsal.items"] + 3 * p["history.support"]
    for task in fixtures.TASKS:
        held = fixtures.capacity(task).values()
        room = min(held) - p["pilot.per_stratum"] if task == "arithmetic" else sum(held)
        key = max(
            ("items.dev", "items.holdout", "rehearsal.items", "history.support"), key=p.__getitem__
        )
        room = math.floor(0.9 * room)
        yield (
            key,
            drawn <= room,
            f"be smaller: all sets together take {drawn} {task} items of {room}",
        )


def flatten(protocol: Protocol) -> dict[str, Any]:
    """{"l1": {"x": 1}} -> {"l1.x": 1}."""
    flat: dict[str, Any] = {}
    for name, value in protocol.items():
        inner = value if isinstance(value, dict) else None
        flat |= {name: value} if inner is None else {f"{name}.{k}": v for k, v in inner.items()}
    return flat


def differences(first: Protocol, second: Protocol) -> dict[str, tuple[Any, Any]]:
    old, new = flatten(first), flatten(second)
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def off_target(protocol: Protocol) -> list[str]:
    return [task for task in fixtures.TASKS if task != protocol["target"]]


def canonical(value: Any) -> bytes:
    """One spelling for each JSON value, so that equal values have equal hashes."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def digest(value: Any) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()
