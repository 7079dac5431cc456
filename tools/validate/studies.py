"""A simulated study of one world, put through the product's own analysis."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import NormalDist

import numpy as np
from numpy.random import Generator

from qwen_lesion.prereg import Record, answer
from qwen_lesion.prereg.protocol import Protocol
from qwen_lesion.prereg.sample import Evidence, Rows, Sample
from qwen_lesion.stats import Array
from qwen_lesion.tools.validate.worlds import EVERYWHERE, EXPERT, ITSELF, ON_TARGET, TARGET, World

VALUES = {2: (0.0, 1.0), 5: (0.1, 0.3, 0.5, 0.7, 0.9)}  # by the number of labels
GAIN = {2: 1.0, 5: 3.0}  # of lean over belief, so that confidence is about as steep with either
MASS = 0.95
EASES = (0.7, 1.0, 1.3)  # of the strata. An answer is right while its item's ease is above 0
HARM, LUCK = 1.1, 0.6  # the ease that a lesion takes from a target item, and its spread


@dataclass(frozen=True)
class Design:
    items: int  # a task
    lesions: int  # the primary ones; the second family is one lesion
    labels: int
    off_target: int = 0  # items of each other task, if they are fewer

    def size(self, question: str) -> int:
        return self.items if question in ON_TARGET else self.off_target or self.items

    @cached_property
    def harm(self) -> Array:
        """[lesions + 1, 1]. The primary lesions differ a little."""
        return np.append(HARM * np.linspace(0.85, 1.15, self.lesions), HARM).reshape(-1, 1)

    @cached_property
    def loss(self) -> Array:
        """Each lesion's true relative loss of accuracy on the target."""
        chance, eases = np.vectorize(NormalDist().cdf), np.array(EASES)
        lesioned = chance((eases - self.harm) / np.hypot(1, LUCK)).mean(1, keepdims=True)
        return np.asarray(1 - lesioned / chance(eases).mean())


def study(world: World, design: Design, seed: int) -> dict[str, Evidence]:
    """The rows of both families."""
    rng = np.random.default_rng(seed)
    ease = {task: by_cluster(task, design.size(task), rng) for task in ITSELF}  # within its stratum
    ease[EXPERT] = ease[TARGET]
    right = {name: answers(name, ease[name], design, rng) for name in EVERYWHERE}
    said = {name: replies(world, name, ease[name], design, rng) for name in EVERYWHERE}

    def sample(questions: tuple[str, ...], lesions: slice) -> Sample:
        correct = np.concatenate([right[name] for name in questions], axis=1)
        labels = np.concatenate([said[name] for name in questions], axis=1)
        members = {"healthy": slice(0, 1), "targeted": lesions}
        rows = {k: Rows(correct[m], labels[m], VALUES[design.labels]) for k, m in members.items()}
        return replace(listed(questions, design), conditions=rows)

    families = {"primary": slice(1, -1), "second": slice(-1, None)}
    return {k: Evidence(sample(ITSELF, own), sample((EXPERT,), own)) for k, own in families.items()}


def answers(question: str, ease: Array, design: Design, rng: Generator) -> Array:
    """Which are right: [healthy, then the primary lesions, then the second family; items]."""
    healthy = ease + np.array(EASES)[strata(len(ease))]
    blow = design.harm + LUCK * rng.standard_normal((len(design.harm), len(ease)))
    return np.vstack([healthy, healthy - blow * (question in ON_TARGET)]) > 0


def replies(world: World, question: str, ease: Array, design: Design, rng: Generator) -> Array:
    """The labels' probabilities under one question, in the order of `answers`."""
    starts = {TARGET: (world.own, world.spread), EXPERT: (world.expert, 0.5)}
    start, spread = starts.get(question, (world.others, 1.0))
    healthy = start + spread * (0.6 * ease + 0.8 * by_cluster(question, len(ease), rng))

    lesion = np.arange(design.lesions + 1)
    shared = {"lesion": lesion, "family": lesion // design.lesions, "study": 0 * lesion}
    offsets = world.offset * rng.standard_normal((len(lesion), 1))[shared[world.offset_by]]
    beliefs = healthy + offsets + world.noise * rng.standard_normal((len(lesion), len(ease)))

    changes = [change for change in world.changes if question in change.questions]
    for change in changes:
        beliefs = change.beliefs(beliefs, design.loss)
    lesioned = logits(beliefs, design.labels)
    for change in changes:
        lesioned = change.logits(lesioned)
    return softmax(np.concatenate([logits(healthy[None], design.labels), lesioned]))


def answered(world: World, design: Design, seed: int, protocol: Protocol) -> Record:
    """The answer of one study, as results.json would hold it."""
    evidence = study(world, design, seed)
    families = {name: answer.family(own, protocol) for name, own in evidence.items()}
    return answer.decide(families, protocol, None)


def logits(beliefs: Array, labels: int) -> Array:
    """[..., labels], centred. Among five labels, the middle ones are a little preferred."""
    position = np.linspace(-0.5, 0.5, labels)
    habit = -4 * position**2
    return np.asarray(GAIN[labels] * beliefs[..., None] * position + habit - habit.mean())


def softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(MASS * weights / weights.sum(-1, keepdims=True))


def clusters(task: str, items: int) -> Array:
    """Each fact is asked twice."""
    return np.arange(items) // (2 if task == "facts" else 1)


def strata(items: int) -> Array:
    return np.arange(items) // 2 % len(EASES)


def by_cluster(task: str, items: int, rng: Generator) -> Array:
    return np.asarray(rng.standard_normal(items)[clusters(task, items)])


@cache
def listed(tasks: tuple[str, ...], design: Design) -> Sample:
    """The items, with no rows yet."""
    sizes = list(map(design.size, tasks))
    task, none = np.repeat(tasks, sizes), np.zeros(sum(sizes), int)
    cluster = np.concatenate(list(map(clusters, tasks, sizes))).astype(str)
    stratum = np.concatenate(list(map(strata, sizes))).astype(str)
    return Sample(task, stratum, np.char.add(task, cluster), none, none - 1, {})
