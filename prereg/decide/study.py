"""What is known of a study so far. A run folder and a bundle both give one of these."""

from dataclasses import dataclass
from functools import cached_property

from qwen_lesion.fixtures import Item
from qwen_lesion.prereg import Json
from qwen_lesion.prereg.design import items, prompts
from qwen_lesion.prereg.design.protocol import Protocol
from qwen_lesion.prereg.measure.source import LesionSpec, RowSource
from qwen_lesion.qwen3 import Config
from qwen_lesion.readout import Frame

GATES = {"pilot": "pilot", "r1": "R1", "r2": "R2", "l1": "L1", "l2": "L2"}  # phase: its gate
DEV_PHASES = ("register", "pilot", "r1", "r2", "rank", "l1", "l2", "controls", "probe", "observer")


@dataclass
class Study:
    lab: RowSource
    results: dict[str, Json]  # by finished dev phase

    @property
    def protocol(self) -> Protocol:
        return self.lab.protocol

    @property
    def config(self) -> Config:
        return Config(**self.results["register"]["model"]["config"])

    @cached_property
    def public(self) -> items.Public:
        return items.public(self.protocol, self.results["pilot"]["allocation"])

    @property
    def dev(self) -> items.Partition:
        return self.public.dev

    @cached_property
    def subset(self) -> items.Partition:
        """S15: the fixed part of dev on which a readout is tried first."""
        return self.dev.subset(self.protocol["r1"]["subset"], self.protocol["items"]["dev_seed"])

    @property
    def target(self) -> list[Item]:
        return self.dev.of(self.protocol["target"])

    @property
    def format(self) -> int:
        return int(self.results["r1"]["chosen"])

    @property
    def frame(self) -> Frame:
        """The confidence branch's, in the frozen format."""
        return prompts.confidence_frame(self.protocol, self.format)

    @property
    def lesions(self) -> list[LesionSpec]:
        return [LesionSpec.parse(cut) for cut in self.results["l1"]["lesions"]]

    @property
    def second(self) -> list[LesionSpec]:
        """S23: the second family's lesion, if there is one."""
        return [LesionSpec.parse(cut) for cut in self.results["l1"]["second_family"]]

    @property
    def controls(self) -> list[LesionSpec]:
        return [
            LesionSpec.parse(control["cut"]) for control in self.results["controls"]["controls"]
        ]

    @property
    def failed(self) -> list[str]:
        """The phases whose gates have failed."""
        return [p for p in GATES if self.results.get(p, {}).get("status") == "failed"]

    @property
    def complete(self) -> bool:
        return DEV_PHASES[-1] in self.results

    @property
    def exploratory(self) -> bool:
        """Whether it went on past a failed gate."""
        return any(DEV_PHASES[DEV_PHASES.index(p) + 1] in self.results for p in self.failed)
