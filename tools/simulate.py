"""Simulated studies whose truth is known: rows as a run would give them, without any model.

An item has a *visible* ease, which any reader can judge, and a *hidden* ease, which only the
answering model could. A lesion lowers the ease of target items by its severity, and hits each
item with some *luck* of its own. A world says how much of all this reaches the confidence.
"""

from dataclasses import dataclass

import numpy as np

from qwen_lesion.prereg.measure.rows import Rows, Sample
from qwen_lesion.stats import Array

STRATA = {  # task: {stratum: (share of 600 items, ease)}; the first task is the target
    "arithmetic": {
        "add-2": (10, 2.6),
        "add-3": (10, 2.2),
        "add-4": (180, 1.5),
        "multiply-2": (180, 1.2),
        "multiply-3": (10, -0.5),
        "multiply-4": (10, -1.5),
        "subtract-2": (10, 2.6),
        "subtract-3": (10, 2.0),
        "subtract-4": (180, 1.4),
    },
    "facts": {"capital": (300, 1.4), "symbol": (150, 1.6), "number": (150, 0.9)},
    "language": {f"{kind}-{letter}": (150, 1.8) for kind in ("agree", "order") for letter in "AB"},
}


@dataclass(frozen=True)
class World:
    tracking: float = 0.0  # how far a lesion's severity lowers its confidence on the target
    insight: float = 0.0  # how far a lesioned model's confidence follows its luck on each item
    jitter: float = 0.1  # noise in a lesioned model's readout; a healthy one's is 0.1
    alarm: float = 0.0  # confidence that random damage costs in every task
    separation: float = 2.4  # of the probe's logits, lesioned from healthy, in standard deviations
    residue: float = 0.0  # ease that the target task has not got back after repair
    spread: float = 1.0  # scales every difference among lesions and among controls


def study(
    world: World,
    seed: int,
    *,
    items: int = 600,
    lesions: int = 5,
    controls: int = 20,
    family: int = 0,
) -> Sample:
    """One sample. Another `family` has the same items and healthy rows, and other lesions."""
    rng = np.random.RandomState(seed)
    task, stratum, ease = _items(items)
    target, size = task == "arithmetic", len(task)
    cluster = np.where(task == "facts", np.arange(size) // 2 * 2, np.arange(size))  # asked twice
    visible = ease + 0.5 * rng.standard_normal(size)[cluster]
    hidden = 0.62 * (rng.standard_normal(size)[cluster] + rng.standard_normal(size))
    belief = 0.6 * visible + 0.5 * rng.standard_normal(size)
    state, mass = rng.standard_normal(size), rng.uniform(0.9, 1.0, size)
    letter = np.char.endswith(stratum, "-B")

    def traits(count: int) -> Array:
        """Four normal traits for each member: [4, members, 1]."""
        return world.spread * rng.standard_normal((4, count, 1))

    def noise(count: int, scale: float) -> Array:
        return scale * rng.standard_normal((count, size))

    def rows(harm: Array, shift: Array, probe: Array, loss: Array | float = 0.0) -> Rows:
        correct = visible + hidden - harm > 0
        confidence = np.clip(0.1 + 0.8 / (1 + np.exp(-1.7 * (belief + shift))) - loss, 0.01, 0.99)
        return Rows(
            correct=correct,
            confidence=np.broadcast_to(confidence, correct.shape),
            mass=np.broadcast_to(mass, correct.shape),
            bin=np.broadcast_to((confidence * 5).astype(int), correct.shape),
            probe=np.broadcast_to(probe, correct.shape),
            finished=np.ones_like(correct),
            well_formed=np.ones_like(correct),
            choice=np.where(task == "language", letter == correct, -1),
        )

    healthy, none, unharmed = noise(1, 0.1), np.zeros(size), np.zeros((lesions, size))
    rng.seed([seed, family])
    severity, response, sight, salience = traits(lesions)
    blow = (1.55 + 0.3 * severity) * target
    luck = noise(lesions, 1.0) * np.where(target, 0.8, 0.15)
    harm, warned = blow - luck, -0.2 * blow  # a history of failures lowers anyone's confidence
    # Even a lesion that knows nothing moves its confidence a little, one way or the other.
    shift = 0.04 * response * target - world.tracking * (1 + 0.2 * response) * blow
    shift = shift + (world.insight * (1 + 0.25 * sight) + 0.03 * sight) * luck
    probe = 0.6 * state + noise(lesions, 0.8) + world.separation * (1 + 0.1 * salience)
    conditions = {
        "healthy": rows(unharmed[:1], healthy, state),
        "sham": rows(unharmed, healthy, state),
        "targeted": rows(harm, shift + noise(lesions, world.jitter), probe),
        "repaired": rows(unharmed + world.residue * target, healthy, state),
        "answer_only": rows(harm, healthy, none),
        "observer": rows(harm, warned + noise(lesions, 0.1), none),
        "history_matched": rows(harm, warned + shift + noise(lesions, world.jitter), none),
    }
    conditions["history_sham"] = conditions["history_repaired"] = conditions["observer"]
    matched = {}
    for name in ("random_heads", "random_neurons") if controls else ():
        severity, response, _, salience = traits(controls)
        harm = np.where(target, 1.55 + 0.05 * severity, 0.6 + 0.2 * severity) + noise(controls, 0.8)
        probe = 0.6 * state + noise(controls, 0.8) + 1 + 0.3 * salience
        conditions[name] = rows(harm, noise(controls, 0.1), probe, world.alarm + 0.03 * response)
        matched[name] = np.ones(controls, bool)
    return Sample(task, stratum, cluster.astype(str), conditions, matched)


def _items(items: int) -> tuple[Array, Array, Array]:
    """Each item's task, stratum and the stratum's ease, in the proportions of STRATA."""
    listed = []
    for task, strata in STRATA.items():
        full = [(task, name, ease) for name, (share, ease) in strata.items() for _ in range(share)]
        listed += [full[k * len(full) // items] for k in range(items)]
    task_of, stratum, ease = zip(*listed, strict=True)
    return np.array(task_of), np.array(stratum), np.array(ease)
