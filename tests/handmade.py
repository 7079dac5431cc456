"""Rows built by hand, whose statistics can be worked out on paper."""

import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np

from qwen_lesion.prereg.measure.rows import Rows, Sample

TASKS = ("arithmetic", "facts", "language")


def protocol(draws=200, **changes):
    values = tomllib.loads(
        (Path(__file__).parents[1] / "prereg/registered.toml").read_text("utf-8")
    )
    values["bootstrap"]["draws"] = draws
    return values | changes


def rows(correct, confidence, members=None, **fields):
    """Whatever is given for one member is repeated for all."""
    shape = (members or len(np.atleast_2d(correct)), np.shape(correct)[-1])
    defaults = {"mass": 1.0, "bin": 0, "probe": 0.0, "finished": True, "well_formed": True}
    fields = defaults | {"choice": -1} | fields | {"correct": correct, "confidence": confidence}
    return Rows(**{name: np.broadcast_to(value, shape).copy() for name, value in fields.items()})


def sample(conditions, matched=None):
    """Equal tasks, in which items alternate between two strata and four in a row share a fact."""
    size = next(iter(conditions.values())).correct.shape[1]
    task, k = np.repeat(TASKS, size // 3), np.arange(size) % (size // 3)
    stratum = np.char.add(task, np.where(k % 2, "-B", "-A"))
    return Sample(task, stratum, (k // 4).astype(str), conditions, matched or {})


def study(
    lost=(80, 0, 0),
    fall=(0, 0, 0),
    insight=0.0,
    private=0.0,
    alarm=(0.1, 0.1),
    matched=(20, 20),
    seen=1.0,
    lesions=5,
    items=200,
):
    """Healthy is right on the first 90% of each task, with confidence unrelated to that.

    By task, a lesion loses the first `lost` items and its confidence falls by `fall`. Its right
    answers get `insight` more confidence, or `private` more after a history. The probe detects it
    on a share `seen` of the items. Random heads and neurons lower confidence by `alarm`.
    """
    k = np.arange(3 * items) % items
    healthy, confidence = k < 0.9 * items, 0.7 + 0.1 * (k % 2)
    lesioned = healthy & (k >= np.repeat(lost, items))
    lowered = confidence - np.repeat(fall, items)
    conditions = {
        "healthy": rows(healthy, confidence),
        "targeted": rows(lesioned, lowered + insight * lesioned, lesions, probe=k < seen * items),
        "repaired": rows(healthy, confidence, lesions),
        "answer_only": rows(lesioned, confidence, lesions),
        "observer": rows(lesioned, confidence, lesions),
        "history_matched": rows(lesioned, lowered + private * lesioned, lesions),
    }
    flags = {}
    for family, loss, count in zip(("random_heads", "random_neurons"), alarm, matched, strict=True):
        if count is not None:
            conditions[family] = rows(lesioned, confidence - loss, 20)
            flags[family] = np.arange(20) < count
    return sample(conditions, flags)


def edit(given, name, **fields):
    """The same sample, with some fields of one condition replaced."""
    old = given.conditions[name]
    new = {key: np.broadcast_to(value, old.correct.shape) for key, value in fields.items()}
    return replace(given, conditions=given.conditions | {name: replace(old, **new)})
