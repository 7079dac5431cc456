"""The study's sets of items: their sizes, and what keeps them apart (S3, S5, S8)."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

from qwen_lesion import fixtures
from qwen_lesion.fixtures import Counts, Item, Task
from qwen_lesion.prereg import Refusal
from qwen_lesion.prereg.plan import Plan
from qwen_lesion.prereg.protocol import Protocol


@dataclass(frozen=True)
class Partition:
    support: list[Item]  # for histories, never scored (S28)
    items: list[Item]  # task by task

    def of(self, task: str) -> list[Item]:
        return [item for item in self.items if item.task == task]

    def subset(self, size: int, seed: int | str) -> "Partition":
        """`size` items a task, stratified."""
        tasks = dict.fromkeys(item.task for item in self.items)
        chosen = [item for task in tasks for item in fixtures.subset(self.of(task), size, seed)]
        return Partition(self.support, chosen)


@dataclass(frozen=True)
class Public:
    """Everything that counts as dev, all known before the freeze."""

    dev: Partition
    rehearsal: Partition
    hashes: frozenset[str]


def hashes(items: Iterable[Item]) -> set[str]:
    return {item.hash for item in items}


def sizes(protocol: Protocol, off_target: bool = False) -> dict[str, int]:
    """A task's items in each set but the pilot's, in the order in which they are drawn."""
    found, items = dict[str, int](), protocol["items"].copy()
    items["rehearsal"] = protocol["rehearsal"]["items"]
    if off_target and items["holdout_off_target"]:
        items["holdout"] = min(items["holdout"], items["holdout_off_target"])
    for name in ("dev", "rehearsal", "holdout"):
        found |= {f"{name}-support": protocol["history"]["support"], name: items[name]}
    return found


def usable(task: Task) -> dict[str, int]:
    """A stratum spares a tenth, or all but one row of a cluster for each set before the last."""
    spare = {name: max(own.size // 10, 6 * (own.largest - 1)) for name, own in task.strata.items()}
    return {name: max(own.size - spare[name], 0) for name, own in task.strata.items()}


def piloted(plan: Plan, task: Task) -> Counter[str]:
    """S5: the same count from each of the target's strata, but none from one that is too small."""
    count = plan.protocol["pilot"]["per_stratum"] if task is plan.target else 0
    return Counter({name: count for name, size in usable(task).items() if size >= count})


def room(plan: Plan, task: Task) -> dict[str, int]:
    """What the sets after the pilot may take of each stratum."""
    taken = piloted(plan, task)
    return {name: size - taken[name] for name, size in usable(task).items()}


def pilot(plan: Plan) -> list[Item]:
    return take(plan, plan.target, {}, "pilot", plan.protocol["items"]["dev_seed"], plan.shown)


def allocation(plan: Plan, qualifying: Sequence[str]) -> dict[str, int]:
    """S5: every stratum keeps a few items, and the qualifying ones share the rest evenly.

    No stratum gets more of dev than it could also give, in proportion, to all the other sets.
    """
    dev, keep = plan.protocol["items"]["dev"], plan.protocol["pilot"]["keep"]
    drawn = sum(sizes(plan.protocol).values())
    most = {name: math.ceil(left * dev / drawn) for name, left in room(plan, plan.target).items()}
    kept = {name: min(keep, most[name]) for name in most}
    above = {name: most[name] - kept[name] for name in most}
    shares = fixtures.fill(dev - sum(kept.values()), dict.fromkeys(qualifying, 1), above)
    return {name: kept[name] + shares[name] for name in most}


def counts(plan: Plan, task: Task, frozen: Counts) -> dict[str, Counts]:
    """By set and stratum; the target's are in the `frozen` proportions. No seed has a say."""
    weights = frozen if task is plan.target else {n: s.weight for n, s in task.strata.items()}
    left, found = room(plan, task), dict[str, Counts](pilot=piloted(plan, task))
    for name, size in sizes(plan.protocol, task is not plan.target).items():
        found[name] = fixtures.share(task, size, weights, left)
        left = {stratum: left[stratum] - count for stratum, count in found[name].items()}
    return found


def draw(plan: Plan, frozen: Counts, name: str, seed: int | str, avoid: Set[str]) -> Partition:
    """A support set, and then the scored items. No problem comes twice, even in another task."""
    used, sets = set(avoid), {f"{name}-support": list[Item](), name: list[Item]()}
    for partition, drawn in sets.items():
        for task in plan.tasks.values():
            drawn += take(plan, task, frozen, partition, seed, used)
            used |= hashes(drawn)
    return Partition(*sets.values())


def take(
    plan: Plan, task: Task, frozen: Counts, partition: str, seed: int | str, avoid: Set[str]
) -> list[Item]:
    wanted = counts(plan, task, frozen)
    avoid = avoid | elsewhere(plan, task, wanted, partition)
    try:
        return fixtures.draw(task, fixtures.deal(task, wanted[partition]), seed, partition, avoid)
    except ValueError as error:
        causes = "another task, the examples or other sets' clusters hold too many of its problems"
        raise Refusal(f"{task.name} cannot fill the sets, as {causes}: {error}") from None


def elsewhere(plan: Plan, task: Task, wanted: Mapping[str, Counts], partition: str) -> set[str]:
    """S57: the rows of other sets' clusters. In an order that the public seed fixes, a cluster goes
    to the first set that still needs one of its strata. All that are left are the holdout's."""
    if all(own.largest == 1 for own in task.strata.values()):
        return set()
    # Where rows are plenty a set gets more clusters, since only they count as independent.
    drawn = sum(sizes(plan.protocol).values()) + plan.protocol["pilot"]["per_stratum"]
    spread = {name: max(size // (2 * drawn), 1) for name, size in usable(task).items()}
    needs = {name: Counter({s: n * spread[s] for s, n in wanted[name].items()}) for name in wanted}
    found = set()
    for number in fixtures.shuffled(len(task.clusters), str(plan.protocol["items"]["dev_seed"])):
        strata = [row.stratum for row in task.clusters[number] if row.hash not in plan.shown]
        owner = next((name for name in needs if any(needs[name][s] > 0 for s in strata)), "holdout")
        needs.get(owner, Counter()).subtract(strata)
        found |= {row.hash for row in task.clusters[number] if owner != partition}
    return found


def public(plan: Plan, frozen: Counts) -> Public:
    """S8: dev and the rehearsal, and the hashes of all that a held-out draw must avoid."""
    seed, used = plan.protocol["items"]["dev_seed"], plan.shown | hashes(pilot(plan))
    dev = draw(plan, frozen, "dev", seed, used)
    used |= hashes(dev.support + dev.items)
    rehearsal = draw(plan, frozen, "rehearsal", plan.protocol["rehearsal"]["seed"], used)
    used |= hashes(rehearsal.support + rehearsal.items)
    return Public(dev, rehearsal, frozenset(used))
