"""A run folder: its state, its phases' results and rows, and the engine that adds to them.

state.json is the one commit point. A phase is finished once the state holds its result's hash.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from torch import Tensor

from qwen_lesion.prereg import FORMAT, Refusal, tensors
from qwen_lesion.prereg.conclude.results import Correction
from qwen_lesion.prereg.decide.records import Phases
from qwen_lesion.prereg.decide.study import DEV_PHASES, Study
from qwen_lesion.prereg.design.plan import Plan, stored_paths
from qwen_lesion.prereg.design.schema import Protocol
from qwen_lesion.prereg.measure.requests import Measurement, Prompt, Row
from qwen_lesion.prereg.measure.source import RowSource
from qwen_lesion.prereg.seal import archive, bundle
from qwen_lesion.prereg.stored import digest, sha256
from qwen_lesion.runner import journal, location, machine, saving

PHASES = (*DEV_PHASES, "freeze", "report")


class Options(TypedDict):
    """What a run remembers of its command lines. None is not given."""

    dtype: Literal["auto", "bfloat16", "float32"] | None
    device: str | None
    batch_size: int | None
    keep_going: bool | None
    commitment: str | None
    container: str | None


class Finished(TypedDict):
    sha256: str  # of its result
    seconds: float
    rows: int  # in its log


class State(TypedDict):
    options: Options
    protocol: Protocol
    model_folder: str | None  # if it lies outside the project
    phases: dict[str, Finished]
    corrections: list[Correction]
    code: NotRequired[dict[str, str]]  # as of `register`, or of the last correction
    execution: NotRequired[machine.Facts]


@dataclass
class RunFolder:
    folder: Path
    state: State
    format: int = FORMAT  # an earlier one is kept until a correction, so its own code can go on

    @classmethod
    def open(cls, folder: Path) -> "RunFolder | None":
        if (path := folder / "state.json").exists():
            return cls(folder, *journal.unstamp(path.read_bytes(), path))
        if any((folder / name).exists() for name in (*PHASES, "bundle.tar")):
            raise Refusal(f"{folder} holds results but no state.json: restore it, or change --out")
        return None

    def save(self) -> None:
        journal.save(self.folder / "state.json", self.state, self.format)

    def done(self, phase: str) -> bool:
        return phase in self.state["phases"]

    def log(self, phase: str) -> Path:
        return self.folder / phase / "rows.jsonl"

    def result(self, phase: str) -> Any:
        result = journal.load(path := self.folder / phase / "result.json")
        if digest(result) != self.state["phases"][phase]["sha256"]:
            raise Refusal(
                f"{path} is not the result that this run recorded: restore it from a copy"
            )
        return result

    def finish(self, phase: str, result: Mapping[str, object], seconds: float, rows: int) -> None:
        journal.save(self.folder / phase / "result.json", result, self.format)
        self.state["phases"][phase] = Finished(
            sha256=digest(result), seconds=round(seconds, 1), rows=rows
        )
        self.save()
        journal.event(self.folder, "finished", phase=phase, summary=result["summary"])

    def changed_files(self) -> list[str]:
        """The hashed files that have changed since `register`, or since the last correction."""
        if not self.done("register") and not self.state["corrections"]:
            return []
        return archive.differing(self.state["code"], bundle.own_code())

    def require_same_code(self) -> None:
        if changed := self.changed_files():
            raise Refusal(
                f"the code changed under this run ({archive.listing(changed)}): restore it, or "
                'name the first phase that the change affects with --correction PHASE "why"'
            )

    def require_unsealed(self) -> None:
        if (self.folder / "sealed.json").exists():
            raise Refusal(f"{self.folder} has its sealed result, so its bundle is final (S40)")

    @cached_property
    def plan(self) -> Plan:
        paths = stored_paths(self.state["protocol"]).values()
        return Plan(
            self.state["protocol"], {path: (self.folder / path).read_bytes() for path in paths}
        )

    @property
    def placement(self) -> machine.Placement:
        model = location.recorded(self.state["protocol"]["model"], self.state["model_folder"])
        return machine.Placement(
            model, self.state["options"]["device"], self.state["options"]["batch_size"]
        )

    def load_study(self, phases: Sequence[str], store: saving.RowLog) -> Study:
        """The study as these dev phases left it, measuring whatever else it is asked for."""
        results = {phase: self.result(phase) for phase in phases if self.done(phase)}
        return Study(
            RowSource(self.plan, store, saving.watched(self.measure)), cast(Phases, results)
        )

    @cached_property
    def store(self) -> saving.RowLog:
        return saving.RowLog(*map(self.log, DEV_PHASES))

    @cached_property
    def study(self) -> Study:
        return self.load_study(DEV_PHASES, self.store)

    @cached_property
    def started(self) -> machine.Loaded:
        """The model is loaded only once something has to be measured."""
        files = self.result("register")["model"]["files"] if self.done("register") else None
        return machine.start(self.plan, self.placement, files)

    @cached_property
    def loaded(self) -> machine.Loaded:
        """A run never mixes two kinds of numbers: a recorded batch must give the same bits."""
        facts = self.started.facts
        before = self.state["execution"] if self.done("register") else facts
        if facts["bits"] != before["bits"]:
            now, then = (
                f"{f['device']} with torch {f['packages']['torch']}" for f in (facts, before)
            )
            raise Refusal(f"{now} gives other numbers than {then} did: resume there, or start anew")
        self.state["execution"] = facts
        self.save()
        journal.event(self.folder, "loaded", **facts)
        return self.started

    def means(self) -> Tensor:
        data = (path := self.folder / "rank" / "means.safetensors").read_bytes()
        if sha256(data) != self.result("rank")["means_sha256"]:
            raise Refusal(f"{path} is damaged, and nothing was changed: restore it from a copy")
        return tensors.load(data, path)["means"]

    def measure(self, asked: Measurement, prompts: Sequence[Prompt]) -> Iterator[dict[int, Row]]:
        if asked.cut and self.loaded.engine.means is None:
            self.loaded.engine = replace(self.loaded.engine, means=self.means())
        return self.loaded.measure(asked, prompts)
