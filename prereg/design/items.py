"""The study's sets of items, and what keeps them apart (S3, S5, S8)."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from qwen_lesion import fixtures
from qwen_lesion.fixtures import TASKS, Item
from qwen_lesion.prereg.design.protocol import Protocol


@dataclass(frozen=True)
class Partition:
    support: list[Item]  # for histories, never scored (S28)
    items: list[Item]  # all three tasks

    def of(self, task: str) -> list[Item]:
        return [item for item in self.items if item.task == task]

    def subset(self, size: int, seed: int | str) -> "Partition":
        """`size` items a task, stratified."""
        chosen = [item for task in TASKS for item in fixtures.subset(self.of(task), size, seed)]
        return Partition(self.support, chosen)


@dataclass(frozen=True)
class Public:
    """Everything that counts as dev, all known before the freeze."""

    dev: Partition
    rehearsal: Partition
    hashes: frozenset[str]


def hashes(items: Iterable[Item]) -> set[str]:
    return {fixtures.problem_hash(item.problem) for item in items}


def shown(protocol: Protocol) -> set[str]:
    """The hashes of the worked examples and the demonstrations."""
    entries = protocol["answer"]["examples"] + protocol["confidence"]["demonstrations"]
    return {fixtures.problem_hash(entry["problem"]) for entry in entries}


def pilot(protocol: Protocol) -> list[Item]:
    counts = dict.fromkeys(fixtures.capacity("arithmetic"), protocol["pilot"]["per_stratum"])
    seed = protocol["items"]["dev_seed"]
    return fixtures.draw("arithmetic", counts, seed, "pilot", shown(protocol))


def allocation(protocol: Protocol, qualifying: Sequence[str]) -> dict[str, int]:
    """S5: every stratum keeps a few items, and the qualifying ones share the rest evenly."""
    strata, keep = fixtures.capacity("arithmetic"), protocol["pilot"]["keep"]
    rest = protocol["items"]["dev"] - keep * len(strata)
    shares = fixtures.apportion(rest, dict.fromkeys(qualifying, 1))
    return {stratum: keep + shares.get(stratum, 0) for stratum in strata}


def draw(
    protocol: Protocol,
    frozen: Mapping[str, int],
    name: str,
    size: int,
    seed: int | str,
    avoid: Collection[str],
) -> Partition:
    """A support set, then `size` items a task, with arithmetic in the `frozen` proportions."""

    def take(count: int, partition: str, avoid: Collection[str]) -> list[Item]:
        mixes = {task: fixtures.mix(task, count) for task in TASKS}
        mixes["arithmetic"] = fixtures.apportion(count, frozen)
        return [item for t in TASKS for item in fixtures.draw(t, mixes[t], seed, partition, avoid)]

    support = take(protocol["history"]["support"], f"{name}-support", avoid)
    return Partition(support, take(size, name, hashes(support).union(avoid)))


def public(protocol: Protocol, frozen: Mapping[str, int]) -> Public:
    sizes, rehearsed = protocol["items"], protocol["rehearsal"]
    used = shown(protocol) | hashes(pilot(protocol))
    dev = draw(protocol, frozen, "dev", sizes["dev"], sizes["dev_seed"], used)
    used |= hashes(dev.support + dev.items)
    rehearsal = draw(protocol, frozen, "rehearsal", rehearsed["items"], rehearsed["seed"], used)
    return Public(dev, rehearsal, frozenset(used | hashes(rehearsal.support + rehearsal.items)))
