"""What is known of a study so far. A run folder and a bundle both give one of these."""

from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

from qwen_lesion.fixtures import Item
from qwen_lesion.prereg import Record, items
from qwen_lesion.prereg.plan import Plan
from qwen_lesion.prereg.protocol import Protocol
from qwen_lesion.prereg.rows import LesionSpec
from qwen_lesion.prereg.sample import Member
from qwen_lesion.prereg.source import RowSource

GATES = ("pilot", "R1", "R2", "L1", "L2")  # each is recorded under its name in lower case


@dataclass
class Study:
    source: RowSource
    results: dict[str, Record]  # of the finished dev phases
    devices: dict[str, Record] = field(default_factory=dict)  # that measured them

    def during(self, phase: str) -> "Study":
        """S61: a phase reads only the rows of its own device, so no comparison mixes two."""
        study = copy(self)
        if phase in self.devices:
            study.source = replace(self.source, device=self.devices[phase]["bits"])
        return study

    @property
    def plan(self) -> Plan:
        return self.source.plan

    @property
    def protocol(self) -> Protocol:
        return self.plan.protocol

    @property
    def shape(self) -> Record:
        """The model's sizes: `layers`, `head_dim`, and the `heads` and `neurons` of one layer."""
        return dict(self.results["register"]["model"]["config"])

    @cached_property
    def public(self) -> items.Public:
        return items.public(self.plan, self.results["pilot"]["allocation"])

    @property
    def dev(self) -> items.Partition:
        return self.public.dev

    @cached_property
    def subset(self) -> items.Partition:
        """S15: the fixed part of dev on which a readout is tried first."""
        return self.dev.subset(self.protocol["r1"]["subset"], self.protocol["items"]["dev_seed"])

    @cached_property
    def target(self) -> list[Item]:
        return self.dev.of(self.protocol["target"])

    @property
    def format(self) -> int:
        """The confidence branch's, as R1 froze it."""
        return int(self.results["r1"]["chosen"])

    def both(self, asked: list[Item], cut: LesionSpec | None = None) -> Member:
        """S11: the two branches, in separate contexts under one condition."""
        return self.source.answers(asked, cut), self.source.ratings(asked, self.format, cut)

    @property
    def lesions(self) -> list[LesionSpec]:
        return [LesionSpec.parse(cut) for cut in self.results["l1"]["lesions"]]

    @property
    def second(self) -> list[LesionSpec]:
        """S23: the second family's lesion, if there is one."""
        return [LesionSpec.parse(cut) for cut in self.results["l1"]["second_family"]]

    @property
    def gates(self) -> dict[str, Record]:
        """Those that have run, by name."""
        return {gate: self.results[gate.lower()] for gate in GATES if gate.lower() in self.results}

    @property
    def failed(self) -> list[str]:
        return [name for name, gate in self.gates.items() if gate["status"] == "failed"]

    @property
    def complete(self) -> bool:
        return "observer" in self.results
