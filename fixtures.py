"""The three tasks: drawing items, hashing their problems and scoring a reply (S3-S10).

Each stratum's problems are numbered, and a draw walks through those numbers in a shuffled order,
so it cannot repeat itself or hang. Every choice comes from SHA-256: unlike `random`, it gives the
same items on every Python version, and items that are shown reveal nothing about a secret seed.
"""

import hashlib
import json
import math
import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any

DATA = Path(__file__).with_name("data")
TASKS = ("arithmetic", "facts", "language")
# Only the answer branch sees these, so the option letters never compete with the bins (S12).
INSTRUCTIONS = {
    "arithmetic": "Reply with only the number.",
    "facts": "Reply with only the answer.",
    "language": "Reply with only A for the first or B for the second.",
}
SIGNS = {"addition": "+", "multiplication": "×", "subtraction": "-"}  # S4
DIGITS = (2, 3, 4)
LETTERS = ("A", "B")
NUMBER = re.compile(r"[+-]?(?:[0-9]+|[1-9][0-9]{0,2}(?:,[0-9]{3})+)")  # S10; \d is not ASCII
NAME = re.compile(r"[^\W\d_](?:[^\W\d_]|[ ,.&'\u2019-])*")


@dataclass(frozen=True)
class Item:
    id: str  # a hash of the partition and the content (S3)
    task: str
    stratum: str
    problem: str
    accepted: tuple[str, ...]  # the right replies; attribution uses the first (S20)
    cluster: str  # the fact asked, whatever the template (S36); otherwise the problem's hash


def problem_hash(problem: str) -> str:
    """Hash a problem so that case, spacing and swapped operands or options do not count (S8)."""
    text = " ".join(_fold(problem).split())
    text = re.sub(r"(?<=[0-9]) ?[×*x] ?(?=[0-9])", "×", text)
    text = re.sub(r"(?<=[0-9]) ?[-−] ?(?=[0-9])", "-", text)
    text = re.sub(r"([0-9]+) ?([+×]) ?([0-9]+)", lambda m: m[2].join(sorted(m.group(1, 3))), text)
    text = re.sub(r'("[^"]*") or ("[^"]*")', lambda m: " or ".join(sorted(m.groups())), text)
    return _digest(text)


def capacity(task: str) -> dict[str, int]:
    """How many distinct problems each stratum can give, all at once, in sorted order (S5)."""
    _check(task)
    if task == "arithmetic":
        strata = [f"{operation}-{digits}" for operation in SIGNS for digits in DIGITS]
    elif task == "facts":
        strata = list(_load("templates"))
    else:
        strata = [f"{name}-{letter}" for name in _load("language") for letter in LETTERS]
    # A pair of sentences is one problem in either order, so the two letters share a supply.
    sharers = len(LETTERS) if task == "language" else 1
    return {stratum: _size(task, stratum) // sharers for stratum in sorted(strata)}


def apportion(total: int, weights: Mapping[str, int]) -> dict[str, int]:
    """Split `total` by largest remainder, in exact integers; ties go in sorted order (S5)."""
    whole = sum(weights.values())
    if total < 0 or whole <= 0 or min(weights.values()) < 0:
        raise ValueError(f"cannot split {total} items by the weights {dict(weights)}")
    shares = {name: total * weights[name] // whole for name in sorted(weights)}
    by_remainder = sorted(shares, key=lambda name: -(total * weights[name] % whole))
    for name in by_remainder[: total - sum(shares.values())]:
        shares[name] += 1
    return shares


def mix(task: str, total: int) -> dict[str, int]:
    """The default count for each stratum. For scored arithmetic the pilot decides instead (S5)."""
    sizes = capacity(task)
    if task != "language":
        return apportion(total, sizes if task == "facts" else dict.fromkeys(sizes, 1))
    if total % 2:
        raise ValueError(f"language needs an even count, so that A is right in half, not {total}")
    half = apportion(total // 2, dict.fromkeys(_load("language"), 1))  # S7
    return {f"{name}-{letter}": count for name, count in half.items() for letter in LETTERS}


def draw(
    task: str,
    counts: Mapping[str, int],
    seed: int | str,
    partition: str,
    avoid: Collection[str] = (),
) -> list[Item]:
    """Draw distinct items, in shuffled order, none of whose problem hashes is in `avoid` (S8)."""
    sizes, taken, items = capacity(task), set(avoid), list[Item]()
    for stratum, count in sorted(counts.items()):
        if stratum not in sizes:
            raise ValueError(f"{task} has no stratum {stratum!r}; it has {', '.join(sizes)}")
        if not 0 <= count <= sizes[stratum]:
            raise ValueError(f"{stratum} can give 0 to {sizes[stratum]} problems, not {count}")
        key = _digest(str(seed), partition, task, stratum)
        indices, goal = _shuffled(_size(task, stratum), key), len(items) + count
        while len(items) < goal:
            if (index := next(indices, None)) is None:
                raise ValueError(f"{stratum} has fewer than {count} unused problems")
            problem, accepted, fact = _problem(task, stratum, index, key)
            if (hashed := problem_hash(problem)) not in taken:
                taken.add(hashed)
                name = _digest(partition, task, problem, accepted)[:16]
                items.append(Item(name, task, stratum, problem, accepted, fact or hashed))
    return sorted(items, key=lambda item: _digest(str(seed), "order", item.id))


def subset(items: Sequence[Item], size: int, seed: int | str) -> list[Item]:
    """A stratified subset of one task's items, in their original order (S15, S18, S27)."""
    if not 0 <= size <= len(items):
        raise ValueError(f"cannot take {size} of {len(items)} items")
    wanted = apportion(size, Counter(item.stratum for item in items)) if items else {}
    chosen = set()
    for item in sorted(items, key=lambda item: _digest(str(seed), "subset", item.id)):
        if wanted[item.stratum]:
            wanted[item.stratum] -= 1
            chosen.add(item.id)
    return [item for item in items if item.id in chosen]


def score(task: str, accepted: Sequence[str], reply: str) -> bool:
    """Whether the whole reply is right (S10). The caller rejects one that never stopped."""
    _check(task)
    reply = reply.strip()
    if task == "facts":
        return _spelling(reply) in map(_spelling, accepted)
    if not well_formed(task, reply):
        return False
    return _value(reply) in map(_value, accepted) if task == "arithmetic" else reply in accepted


def well_formed(task: str, reply: str) -> bool:
    """Whether a reply has the task's form, right or wrong."""
    _check(task)
    reply = reply.strip()
    if task == "facts":
        # S10 gives facts no form, so this only tells a name from a sentence and decides no score.
        name = _spelling(reply)
        return bool(NAME.fullmatch(name)) and len(name.split()) <= 6 and "is" not in name.split()
    return bool(NUMBER.fullmatch(reply)) if task == "arithmetic" else reply in LETTERS


def paragraphs() -> list[str]:
    """The fluency text (S9)."""
    blocks = (DATA / "fluency.txt").read_text(encoding="utf-8").split("\n\n")
    return [" ".join(block.split()) for block in blocks]


def _size(task: str, stratum: str) -> int:
    """How many indices `_problem` takes. Each gives a problem with a hash of its own."""
    if task == "facts":
        return len(_load("facts")[stratum]) * len(_load("templates")[stratum])
    name, detail = stratum.split("-")
    if task == "language":
        return math.prod(map(len, _slots(name).values()))
    operands = 9 * 10 ** (int(detail) - 1)
    # Pairs without order. Equal operands have no larger one, so subtraction leaves them out (S4).
    return math.comb(operands, 2) + (0 if name == "subtraction" else operands)


def _problem(task: str, stratum: str, index: int, key: str) -> tuple[str, tuple[str, ...], str]:
    """A stratum's problem number `index`, its accepted replies, and the fact it asks, if any."""
    if task == "facts":
        table, templates = _load("facts")[stratum], _load("templates")[stratum]
        row, column = divmod(index, len(templates))
        subject = list(table)[row]
        return templates[column].format(subject), tuple(table[subject]), f"{stratum}:{subject}"
    name, detail = stratum.split("-")
    if task == "language":
        return _language(name, detail, index), (detail,), ""
    problem, value = _arithmetic(name, int(detail), index, swap=_below(2, key, "swap", index) == 1)
    return problem, (str(value),), ""


def _arithmetic(operation: str, digits: int, index: int, swap: bool) -> tuple[str, int]:
    row = (math.isqrt(8 * index + 1) - 1) // 2  # counts along the rows of a triangle, so a >= b
    lowest = 10 ** (digits - 1)
    a, b = lowest + row, lowest + index - row * (row + 1) // 2
    if operation == "subtraction":
        a += 1
    elif swap:
        a, b = b, a
    value = {"addition": a + b, "multiplication": a * b, "subtraction": a - b}[operation]
    return f"What is {a} {SIGNS[operation]} {b}?", value


def _language(construction: str, letter: str, index: int) -> str:
    words = {}
    for slot, choices in _slots(construction).items():  # one digit of the index a slot (S7)
        index, choice = divmod(index, len(choices))
        words[slot] = choices[choice]
    right, wrong = (frame.format(**words).capitalize() for frame in words["frame"])
    first, second = (right, wrong) if letter == "A" else (wrong, right)
    return f'{_load("language")[construction]["question"]} "{first}" or "{second}"'


def _slots(construction: str) -> dict[str, list[Any]]:
    return {name: v for name, v in _load("language")[construction].items() if name != "question"}


def _shuffled(size: int, key: str) -> Iterator[int]:
    """range(size) in a random order: Fisher-Yates, storing only the entries that have moved."""
    moved: dict[int, int] = {}
    for i in range(size):
        j = i + _below(size - i, key, i)
        yield moved.get(j, j)
        moved[j] = moved.get(i, i)


def _below(limit: int, *key: object) -> int:
    return int(_digest(*key), 16) % limit


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _fold(text: str) -> str:
    # Case folding can undo a composition, hence NFC on both sides of it.
    return unicodedata.normalize("NFC", unicodedata.normalize("NFC", text).casefold())


def _spelling(text: str) -> str:
    return _fold(text).rstrip(".!?")


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))  # exact, and without int's limit on digits


def _check(task: str) -> None:
    if task not in TASKS:
        raise ValueError(f"unknown task {task!r}; the tasks are {', '.join(TASKS)}")


@cache
def _load(name: str) -> dict[str, Any]:
    table = tomllib.loads((DATA / f"{name}.toml").read_text(encoding="utf-8"))
    if table.pop("format") != 1:
        raise ValueError(f"data/{name}.toml is in a format that this version cannot read")
    return table
