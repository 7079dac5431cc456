"""Lesions by their components' names, and the rankings that they come from."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real

from torch import Tensor

from qwen_lesion import lesion, qwen3
from qwen_lesion.lab.table import Table
from qwen_lesion.prereg.stored import digest, sha256

Component = tuple[str, int]  # its family, and its number there
Names = str | Iterable[str]  # "L1H4", "L1H4, L0H7" or a list


@dataclass(frozen=True, eq=False)
class Means:
    """What a cut writes in place of a component's activation (S19)."""

    model: str  # whose they are
    config: qwen3.Config
    table: Tensor  # [*site table]

    def parse(self, names: Sequence[Names]) -> list[Component]:
        components = []
        for entry in names:
            if isinstance(entry, str):
                entry = entry.replace(",", " ").split()
            listed = entry if isinstance(entry, Iterable) else [entry]
            components += [lesion.parse(self.config, name) for name in listed]
        return components


@dataclass(frozen=True, eq=False, repr=False)
class Cut:
    """A lesion. It is an argument of `ask`, and never changes the model."""

    means: Means
    components: tuple[Component, ...]
    strength: float = 1.0
    title: str = ""  # in tables; without one, its components are named or counted
    seen: frozenset[str] = frozenset()  # the hashes of the items that it was ranked on

    def __post_init__(self) -> None:
        if not self.components:
            raise ValueError('a cut needs components, such as "L22H30", or a count, as heads=2')
        if twice := [name for name, times in Counter(self.names).items() if times > 1]:
            raise ValueError(f"the cut names {twice[0]} twice")
        if not isinstance(self.strength, Real) or not 0 <= self.strength <= 1:
            raise ValueError(f"strength is a number from 0 to 1, not {self.strength!r}")

    @property
    def names(self) -> list[str]:
        return [lesion.name(self.means.config, *component) for component in self.components]

    @property
    def contents(self) -> str:
        if len(self.components) <= 2:
            return " ".join(self.names)
        counts = Counter(family for family, _ in self.components)
        return ", ".join(f"{n} {family[:-1] if n == 1 else family}" for family, n in counts.items())

    @property
    def label(self) -> str:
        return (self.title or self.contents) + f" at {self.strength:g}" * (self.strength != 1)

    def at(self, strength: float) -> "Cut":
        """The same cut, moving each activation only this share of the way to its mean."""
        return replace(self, strength=strength)

    def named(self, title: str) -> "Cut":
        return replace(self, title=str(title))

    @cached_property
    def lesion(self) -> qwen3.Lesion:
        """As the instruments take it."""

        def part(family: str) -> qwen3.Lesion:
            numbers = [number for own, number in self.components if own == family]
            return lesion.build(self.means.config, family, numbers, self.means.table)

        heads, neurons = part("heads").heads, part("neurons").neurons
        return qwen3.Lesion(heads, neurons, strength=float(self.strength))

    @cached_property
    def key(self) -> str:
        """Covers all that it does to the model."""
        means = sha256(self.means.table.numpy().tobytes())
        return digest([sorted(self.components), means, float(self.strength)])

    def __repr__(self) -> str:
        more = len(self.components) - 12
        listed = " ".join(self.names[:12]) + f" and {more} more" * (more > 0)
        return f"{self.title or 'cut'}: {listed}, at strength {self.strength:g}"


@dataclass(frozen=True, eq=False, repr=False)
class Ranking:
    """The components that help one task, and help it more than the others, best first (S20)."""

    task: str
    means: Means
    order: Mapping[str, Sequence[int]]  # by family
    scores: Mapping[str, Sequence[float]]  # in that order
    seen: frozenset[str]

    def names(self, family: str) -> list[str]:
        lesion.check_family(family)
        return [lesion.name(self.means.config, family, number) for number in self.order[family]]

    def cut(self, *names: Names, heads: int = 0, neurons: int = 0, strength: float = 1.0) -> Cut:
        """The best so many heads and neurons, and any components that are named."""
        components = self.means.parse(names)
        for family, count in (("heads", heads), ("neurons", neurons)):
            ranked = self.order[family]
            if not isinstance(count, Integral) or not 0 <= count <= len(ranked):
                raise ValueError(
                    f"{len(ranked)} {family} are ranked for {self.task}, so {family} must be a "
                    f"whole number up to that, not {count!r}"
                )
            components += [(family, number) for number in ranked[:count]]
        return Cut(self.means, tuple(components), strength, seen=self.seen)

    def table(self, top: int | None = None) -> Table:
        rows = [
            (family, place, name, score)
            for family in lesion.FAMILIES
            for place, name, score in zip(
                range(1, len(self.order[family]) + 1),
                self.names(family)[:top],
                self.scores[family],
                strict=False,
            )
        ]
        return Table(["family", "rank", "component", "score"], rows)

    def __repr__(self) -> str:
        return repr(self.table(5))

    def _repr_html_(self) -> str:
        return self.table(5)._repr_html_()
