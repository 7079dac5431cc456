"""A protocol: the values of registered.toml, overlaid with a file's differences, and checked."""

import datetime
import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from qwen_lesion import fixtures
from qwen_lesion.prereg import ROOT, Record, Refusal
from qwen_lesion.prereg.stored import nest

Protocol = dict[str, Any]

REGISTERED = ROOT / "prereg" / "registered.toml"
MAX_BYTES = 1 << 20
MAX_COUNT = 100_000  # of items, draws, components or anything else that a protocol counts
MAX_WEIGHTS = 100_000_000  # draws × items of all tasks, which the bootstrap holds in memory
MAY_BE_ZERO = (
    "holdout_off_target",
    "sham_and_repaired",
    "keep",
    "per_family",
    "bisections",
    "per_phase",
)
NOT_SHARES = ("l1.perplexity_ratio_below", "probe.c")  # all other decimals lie within 0-1
KINDS = {str: "text in quotes", int: "a whole number", float: "a number", list: "a list in []"}
INSTRUCTIONS = {  # by scorer, for a task from a file that gives none
    "number": "Reply with only the number.",
    "text": "Reply with only the answer.",
    "choice": "Reply with only the letter of the right option.",
    "final_number": "Work it out, and end your reply with the number.",
}
WORKING = 512  # the reply limit, unless one is given, if a reply shows its working
CHOICES = {
    "dtype": ["auto", "bfloat16", "float32"],
    "chat": ["", "qwen3", "chatml", "smollm2"],
    "scorer": list(INSTRUCTIONS),
}
# Examples of the values whose type registered.toml does not show.
TASK = {"file": "", "scorer": "", "instruction": "", "sha256": "", "columns": {}}
EMPTY = {"answer.examples": [{"task": "", "problem": "", "reply": ""}], "pilot.strata": [""]}


def registered() -> Protocol:
    return read(REGISTERED)


def locate(name: str | None) -> Path:
    """The file of the registered protocol, or of one given as a path or as a shipped name."""
    if name and Path(name).is_file():
        return Path(name)
    shipped = {path.stem: path for path in sorted((ROOT / "protocols").glob("*.toml"))}
    shipped["registered"] = REGISTERED
    if path := shipped.get((name or "registered").removeprefix("protocols/").removesuffix(".toml")):
        return path
    raise Refusal(f"no protocol {name}: give a file, or one of {', '.join(shipped)}")


def read(path: Path) -> Record:
    if path.stat().st_size > MAX_BYTES:
        raise Refusal(f"{path} is larger than the 1 MiB that a protocol may have")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid TOML in UTF-8: {error!s:.120}") from None


def load(name: str | None) -> Protocol:
    return resolve(read(locate(name)))


def resolve(differences: Mapping[str, Any]) -> Protocol:
    """Overlay the registered protocol, and refuse by key name whatever cannot be run."""
    given, like = flatten(differences), flatten(registered()) | EMPTY
    of_tasks = [key for key in given if re.fullmatch(r"tasks\.[^.]+\.[^.]+", key)]
    for table in {key.rpartition(".")[0] for key in of_tasks}:
        like |= {f"{table}.{key}": value for key, value in TASK.items()}
    for key in given:
        if key not in like:
            raise Refusal(f"unknown protocol key {key:.60}: {advice(key, list(like))}")
    values = defaults(given, like) | given
    protocol = Record(tasks={}) | nest({k: conform(k, values[k], like[k]) for k in values}, ".")
    for key, holds, requirement in requirements(protocol):
        if not holds:
            raise Refusal(f"protocol key {key} must {requirement}")
    return protocol


def advice(key: str, known: list[str]) -> str:
    if (renamed := key.replace("ladder.", "verdict.")) in known:
        return f"it is now called {renamed}"
    if key.startswith("ladder.") or key == "confidence.reversed_question":
        return "the answer's rule no longer uses it, so delete it from the protocol"
    close = difflib.get_close_matches(key, known, n=1, cutoff=0.5)
    return f"did you mean {close[0]}?" if close else "see prereg/registered.toml"


def defaults(given: Record, like: Record) -> Record:
    """The registered values, less those that were written for something that is now replaced."""
    values: Record = like | {key: [] for key in EMPTY}
    changed = {key for key in given if given[key] != values[key]}
    target = given.get("target", values["target"])
    values["off_target"] = [task for task in fixtures.TASKS if task != target]
    if "model.id" in changed:
        values["model.revision"] = ""  # pinned when a run starts
    if "confidence.labels" in changed:  # S58
        values |= {"confidence.question": "", "confidence.system": ""}
        values["confidence.demonstrations"] = []
    if changed & {"confidence.labels", "confidence.question"}:
        values["confidence.third_person_question"] = ""
    for key in (key for key in given if key.endswith(".scorer")):
        values[key.removesuffix("scorer") + "instruction"] = INSTRUCTIONS.get(str(given[key]), "")
        if given[key] == "final_number":
            values["items.max_new_tokens"] = WORKING
    return values


def conform(key: str, value: Any, like: Any) -> Any:
    """`value`, if it has the type of `like` and a size that makes sense."""
    name = key.rpartition(".")[2]
    value = value.isoformat() if type(value) is datetime.date else value
    if type(value) is not type(like) and (type(value), type(like)) != (int, float):
        kind = KINDS.get(type(like), "a table in {}")
        raise Refusal(f"protocol key {key} must be {kind}, not {value!r:.40}")
    if isinstance(like, list):
        return [conform(key, entry, like[0]) for entry in value]
    if isinstance(like, dict):
        if like and value.keys() != like.keys():
            raise Refusal(f"protocol key {key} must have the keys {', '.join(like)} in each entry")
        return {own: conform(f"{key}.{own:.40}", value[own], "") for own in value}
    if name in CHOICES and value not in CHOICES[name]:
        raise Refusal(f"protocol key {key} must be one of {CHOICES[name]}")
    if isinstance(like, float):
        low, high = (1e-9, 1e9) if key in NOT_SHARES else (0.0, 1.0)
    else:
        low, high = (0, 2**31) if "seed" in name else (int(name not in MAY_BE_ZERO), MAX_COUNT)
    if not isinstance(like, str) and not low <= value <= high:
        raise Refusal(f"protocol key {key} must lie between {low} and {high}")
    return type(like)(value)


def requirements(p: Protocol) -> Iterator[tuple[str, bool, str]]:
    """(key, whether it holds, what is required)."""
    flat, known, used = flatten(p), [*fixtures.TASKS, *p["tasks"]], [p["target"], *p["off_target"]]
    among = f"among {', '.join(known)}"
    yield "target", p["target"] in known, f"be {among}"
    yield "off_target", len(used) > 1 and set(used) <= set(known), f"name tasks {among}"
    yield "off_target", distinct(used), "name each task once, and not the target"
    yield "answer.examples", all(e["task"] in known for e in p["answer"]["examples"]), f"be {among}"
    for name, entry in p["tasks"].items():
        key, plain = f"tasks.{name:.40}", re.fullmatch("[A-Za-z][A-Za-z0-9_-]{0,39}", name)
        taken = name in (*fixtures.TASKS, "pool") or name.endswith("_answer")
        yield key, bool(plain), "be named in up to 40 letters, digits, - and _"
        yield key, not taken, "have another name: the study uses this one itself"
        yield key, name in used, "be the target, or be listed in off_target"
        yield key, bool(entry["file"]), "have a file"

    yield "model.id", bool(p["model"]["id"].strip()), "name a model"
    yield "model.date", is_date(p["model"]["date"]), 'be a date such as "2026-01-31"'

    asked = p["confidence"]
    labels, midpoints = asked["labels"], asked["midpoints"]
    replies = {shown["reply"] for shown in asked["demonstrations"]}
    yield "confidence.labels", len(labels) > 1 and distinct(labels), "be two or more, all distinct"
    yield "confidence.midpoints", len(midpoints) == len(labels), "hold one value for each label"
    yield "confidence.question", bool(asked["question"].strip()), "be given, to fit the labels"
    yield "confidence.demonstrations", replies <= set(labels), "reply with one of the labels"

    sets = ("items.dev", "items.holdout", "items.holdout_off_target", "rehearsal.items")
    for key in (*sets, "history.support"):
        weights = flat[key] * len(used) * p["bootstrap"]["draws"]
        yield key, flat[key] % 2 == 0, "be even, so that A is right in exactly half (S7)"
        yield "bootstrap.draws", weights <= MAX_WEIGHTS, f"keep draws × {key} × tasks within 10^8"
    for key in ("confidence.midpoints", "grid.heads", "grid.neurons", "probe.c"):
        rising = bool(flat[key]) and all(a < b for a, b in pairwise(flat[key]))
        yield key, rising, "hold values that rise"
    for key, limit in [
        *((key, "items.dev") for key in ("r1.subset", "controls.screen", "probe.folds")),
        ("history.target_items", "history.support"),
        ("history.off_target_items", "history.support"),
        ("pilot.min_accuracy", "pilot.max_accuracy"),
        ("verdict.min_share", "verdict.yes_share"),
        ("verdict.own_rival", "verdict.artifact_rival"),
    ]:
        yield key, flat[key] <= flat[limit], f"not exceed {limit} ({flat[limit]})"
    yield "splits.screen", flat["splits.screen"] < flat["items.dev"], "be less than items.dev"
    yield "splits.seeds", distinct(p["splits"]["seeds"]), "hold distinct seeds"
    have, ratio = len(fixtures.paragraphs()), p["l1"]["perplexity_ratio_below"]
    yield "fluency.paragraphs", p["fluency"]["paragraphs"] <= have, f"not exceed the text's {have}"
    yield "l1.perplexity_ratio_below", ratio > 1, "exceed 1: for a rise of 10% it is 1.10"
    apart = abs(p["controls"]["first_head_seed"] - p["controls"]["first_neuron_seed"])
    yield "controls.per_family", p["controls"]["per_family"] <= apart, "keep the seeds apart"
    yield "probe.folds", p["probe"]["folds"] >= 2, "be at least 2"
    yield "bootstrap.level", 0.5 <= flat["bootstrap.level"] < 1, "be from 0.5 to under 1, as 0.95"


def distinct(values: Sequence[object]) -> bool:
    return 0 < len(values) == len(set(values))


def is_date(text: str) -> bool:
    try:
        return datetime.date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


def flatten(tables: Mapping[str, Any], prefix: str = "") -> Record:
    """{"l1": {"x": 1}} -> {"l1.x": 1}. No key lies deeper than tasks.NAME.file."""
    flat: Record = {}
    for name, value in tables.items():
        deeper = isinstance(value, dict) and f"{prefix}{name}".count(".") < 2
        flat |= flatten(value, f"{prefix}{name}.") if deeper else {prefix + name: value}
    return flat


def differences(first: Protocol, second: Protocol) -> dict[str, tuple[Any, Any]]:
    old, new = flatten(first), flatten(second)
    keys = [*old, *sorted(new.keys() - old.keys())]
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}
