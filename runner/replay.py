"""Rows measured again, which is the only way to tell that they are the model's (S25, S40, S55)."""

import math
import operator
import random
from collections import Counter, defaultdict
from itertools import groupby
from typing import TypeVar

import numpy as np

from qwen_lesion import stats
from qwen_lesion.prereg import Record, Refusal, check
from qwen_lesion.prereg.holdout import Holdout
from qwen_lesion.prereg.rows import Measure, Row
from qwen_lesion.prereg.source import RowSource, RowStore
from qwen_lesion.prereg.stored import difference
from qwen_lesion.prereg.study import Study

T = TypeVar("T")
Group = tuple[str, str, str]  # of revealed rows: their role, what was asked, and their task

# How far another device or dtype may stray: docs/verifying.md has the measurements. They are the
# checker's own, since a forger could loosen any that a bundle held.
LEAN_BIAS, LEAN_NOISE = 0.1, 1.0  # the mean lean of k rows may be off by bias + noise / √k
LEAN_MOST = 2.0  # and any one lean by this
MASS = 0.1  # their mean label mass may be off by this
FLIPS = 0.1  # of k answers, in a group or in all, 2 + this × k may be scored differently


def anew(study: Study, measure: Measure) -> RowSource:
    return RowSource(study.plan, RowStore(), measure)


def spaced(entries: list[T], count: int) -> list[T]:
    """At most `count` of them, evenly spaced."""
    return entries[:: max(1, len(entries) // count)][:count]


def corrected(study: Study, measure: Measure, here: Record) -> None:
    """S25: corrected code must give the kept phases' decisions, and a sample of their rows.

    Another machine's rows cannot come out bit for bit, so their confidence must only be close.
    """
    check.decisions(study)
    kind = operator.itemgetter("device", "packages")
    ours = {own["bits"] for own in study.devices.values() if kind(own) == kind(here)}
    values = study.protocol["confidence"]["midpoints"]
    made, fresh = list(dict(study.source.requests).items()), anew(study, measure)
    for asked, prompts in made[:8] + spaced(made[8:], 24):  # the first are the healthy ones
        if not (exactly := asked.device in ours) and asked.branch != "confidence":
            continue
        old, new = (own.rows(asked, spaced(prompts, 6)) for own in (study.source, fresh))
        if old != new if exactly else far(old, new, values):
            raise Refusal(f"the rows of {asked.name} come out differently")


def development(study: Study, here: RowSource) -> dict[str, float]:
    """Before scoring, some dev rows, healthy and lesioned. Another device may round differently."""
    study = study.during("probe")  # which asked for all of these rows
    rule, source = study.protocol["verifier"], study.source
    items = spaced(study.dev.items, rule["replay_items"])
    fresh, agreement, gap = Study(here, study.results), 1.0, 0.0
    for cut in [None, *study.lesions]:
        answers, ratings = zip(study.both(items, cut), fresh.both(items, cut), strict=True)
        was_right, is_right = np.array([list(map(source.correct, items, own)) for own in answers])
        agreement = min(agreement, float(np.mean(was_right == is_right)))
        before, now = np.array([[row["labels"] for row in own] for own in ratings])
        gap = max(gap, float(np.abs(before - now).mean()))
    if agreement < rule["replay_min_agreement"] or gap > rule["replay_tolerance"]:
        raise Refusal(
            f"this device does not reproduce the dev rows: {agreement:.2f} of the answers score "
            f"alike (needs ≥ {rule['replay_min_agreement']}), and the probabilities differ by "
            f"{gap:.4f} (needs ≤ {rule['replay_tolerance']})"
        )
    return {"agreement": agreement, "difference": gap}


def draw(held: Holdout, count: int) -> dict[Group, list[tuple[int, int]]]:
    """(sheet, row) by group. Each group has a turn before any has two, the target's first."""
    groups, chance, turns = defaultdict(list), random.SystemRandom(), []
    for number, (sheet, _) in enumerate(held.sheets):
        for index, item in enumerate(sheet.items):
            groups[sheet.who.role, sheet.ask, item.task].append((number, index))
    for group, places in groups.items():
        rank = group[2] != held.study.protocol["target"], chance.random()
        groups[group] = chance.sample(places, min(count, len(places)))
        turns += [(turn, rank, group) for turn in range(len(groups[group]))]
    taken = Counter(group for *_, group in sorted(turns)[:count])
    return {group: places[: taken[group]] for group, places in groups.items()}


def revealed(held: Holdout, measure: Measure, count: int, exactly: bool) -> list[str]:
    """S55: measure `count` held-out rows again. Gives what that has shown, and what it has not."""
    fresh, groups, flipped = anew(held.study, measure), draw(held, count), list[bool]()
    for (role, ask, task), places in groups.items():
        items, old, new = [], [], []
        for number, own in groupby(sorted(places), key=lambda place: place[0]):
            (sheet, rows), indices = held.sheets[number], [index for _, index in own]
            items += [sheet.items[index] for index in indices]
            old += [rows[index] for index in indices]
            new += fresh.rows(sheet.request.asked, [sheet.request.prompts[i] for i in indices])
        if exactly:
            fault = unequal(old, new) if places else None
        elif ask.endswith("answer"):
            scores = (map(fresh.correct, items, rows) for rows in (old, new))
            flipped += (flips := list(map(operator.ne, *scores)))
            fault = too_many(flips)
        else:
            fault = (
                far(old, new, held.study.protocol["confidence"]["midpoints"]) if places else None
            )
        if fault:
            raise Refusal(f"the model does not give the {role} {ask} rows of {task}: {fault}")
    if fault := too_many(flipped):
        raise Refusal(f"the model does not give the revealed answers: {fault}")
    return shown([len(places) for places in groups.values()], exactly)


def shown(sizes: list[int], exactly: bool) -> list[str]:
    """What a replay with that many rows in each group can exclude, and what it cannot."""
    fewest = min(filter(None, sizes))
    how = "bit for bit" if exactly else "within the tolerance for another device or dtype"
    limit = (
        f"If a tenth of such a group were forged, the chance of missing it is {0.9**fewest:.0%}."
    )
    if not exactly:
        limit = (
            f"In such a group, {min(int(2 + FLIPS * fewest), fewest)} forged answers or a shift of "
            f"the leans by {allowed(fewest):.2f} could still pass. The probe was not compared."
        )
    return [
        f"{sum(sizes)} rows were measured again, and agree with the model {how}.",
        f"They cover {sum(map(bool, sizes))} of the {len(sizes)} groups (a role, a question "
        f"and a task), with at least {fewest} from each. {limit}",
    ]


def unequal(old: list[Row], new: list[Row]) -> str | None:
    """The probe's logit is a sum in numpy, whose last digits may vary."""
    keys = ("reply", "finished", "quoted") if "finished" in new[0] else ("reply", "labels")
    same = all(a.get(key) == b.get(key) for a, b in zip(old, new, strict=True) for key in keys)
    probes = [[row.get("probe") for row in rows] for rows in (old, new)]
    if not same or difference(probes[0], probes[1]):
        return "this device gives the recorded bits, so they must be identical"
    return None


def allowed(count: int) -> float:
    return LEAN_BIAS + LEAN_NOISE / math.sqrt(count)


def too_many(flips: list[bool]) -> str | None:
    excess = sum(flips) > 2 + FLIPS * len(flips)
    return f"{sum(flips)} of {len(flips)} score differently" if excess else None


def far(old: list[Row], new: list[Row], values: list[float]) -> str | None:
    """How one group's confidence differs by more than rounding explains, if it does."""
    labels = np.array([[row["labels"] for row in rows] for rows in (old, new)])
    leans = stats.lean(labels, values)
    gaps, mass = leans[1] - leans[0], (labels[1] - labels[0]).sum(1).mean()
    if abs(gaps.mean()) > allowed(len(gaps)) or max(abs(gaps)) > LEAN_MOST:
        return f"leans differ by {gaps.mean():.2f} on average, and by up to {max(abs(gaps)):.2f}"
    return f"label mass differs by {mass:.2f}" if abs(mass) > MASS else None
