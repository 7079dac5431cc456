"""The one interface for asking a model: a Measurement and prompts go in, and rows come back.

A row is what one prompt gave under one condition. A reply's row has these keys:
    reply      the greedy text without its stop token; for confidence, the one greedy token
    labels     each label's probability as the first token
    bits       a hash of the last hidden state, and so of the last logits (S24)
    finished   for an answer: whether it stopped within the limit
    quoted     for an answer: the reply as a history shows it, where that differs
    state      for the probe: the last hidden state, or `probe`, its logit, once it is frozen
A paragraph's row has `loss` and `tokens`, and the parameters' row has `fingerprint`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from qwen_lesion.prereg import Record
from qwen_lesion.prereg.stored import digest

Family = Literal["heads", "neurons"]
FAMILIES: tuple[Family, ...] = ("heads", "neurons")
# "sham" writes the components' own values back, and "repaired" follows a real cut (S24).
Mode = Literal["cut", "sham", "repaired"]


@dataclass(frozen=True)
class Frame:
    """All that the prompts of one condition share, ahead of their question."""

    system: str = ""
    examples: tuple[tuple[str, str], ...] = ()  # (user turn, reply)
    preamble: str = ""  # opens the last user turn

    def __post_init__(self) -> None:
        if any(not isinstance(pair, tuple | list) or len(pair) != 2 for pair in self.examples):
            raise ValueError("each of a frame's examples is a pair: (user turn, reply)")
        texts = [self.system, self.preamble, *(text for pair in self.examples for text in pair)]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("a frame's system line, examples and preamble must be strings")

    def messages(self, question: str) -> list[tuple[str, str]]:
        turns = [("system", self.system)] if self.system else []
        for user, reply in self.examples:
            turns += [("user", user), ("assistant", reply)]
        return [*turns, ("user", self.preamble + question)]


@dataclass(frozen=True)
class LesionSpec:
    """A lesion, by its components' numbers and by whose means replace them."""

    family: Family
    components: tuple[int, ...]
    means: int  # a split's index, or the count of splits for the means over all of dev

    @classmethod
    def parse(cls, stored: Record) -> "LesionSpec":
        return cls(stored["family"], tuple(stored["components"]), stored["means"])

    def stored(self) -> Record:
        return {"family": self.family, "components": list(self.components), "means": self.means}

    @cached_property
    def name(self) -> str:
        return f"{len(self.components)}-{self.family}-{digest([self.means, *self.components])[:12]}"


@dataclass(frozen=True)
class Measurement:
    """How to get a row from a prompt. Its name and the prompt cover all that decides the row."""

    branch: Literal["answer", "confidence", "fluency", "parameters"]
    frame: Frame = field(default_factory=Frame)
    cut: Any = None  # a LesionSpec, or any lesion with a `name` that the engine can build
    mode: Mode = "cut"
    labels: tuple[str, ...] = ()  # whose probabilities as the first token are kept
    limit: int = 1  # of new tokens
    probed: bool = False  # whether the probe reads its last state (S30)
    device: str = ""  # a digest of its arithmetic, since devices round differently (S61)

    @cached_property
    def name(self) -> str:
        condition = f"{self.mode}-{self.cut.name}" if self.cut else "healthy"
        rest = digest([vars(self.frame), self.labels, self.limit, self.probed])
        return f"{self.branch}/{condition}/{rest[:12]}{self.device and '@'}{self.device[:12]}"


class Prompt(NamedTuple):
    text: str
    accepted: tuple[str, ...] = ()  # if given, the reply ends once it cannot be one of them (S10)


Row = Record
RowTable = dict[str, dict[str, Row]]  # by the measurement's name and a hash of the prompt
# After each forward pass, the rows that it finished, by their prompt's index.
Measure = Callable[[Measurement, Sequence[Prompt]], Iterator[dict[int, Row]]]
