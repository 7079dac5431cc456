"""A run folder: its state, its phases' results and rows, and the engine that adds to them.

state.json is the one commit point. A phase is finished once the state holds its result's hash.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.prereg.decide.study import DEV_PHASES, Study
from qwen_lesion.prereg.design.protocol import digest
from qwen_lesion.prereg.measure.engine import Engine
from qwen_lesion.prereg.measure.ranking import load_tensors
from qwen_lesion.prereg.measure.source import Measurement, RowSource
from qwen_lesion.prereg.seal import bundle
from qwen_lesion.runner import journal, machine

PHASES = (*DEV_PHASES, "freeze", "report")


@dataclass
class RunFolder:
    folder: Path
    state: Json

    @classmethod
    def open(cls, folder: Path) -> "RunFolder":
        """The run in `folder`. Where there is none yet, its state is empty."""
        if (folder / "state.json").exists():
            return cls(folder, journal.load(folder / "state.json"))
        if any((folder / name).exists() for name in (*PHASES, "bundle.tar")):
            raise Refusal(f"{folder} holds results but no state.json: restore it, or change --out")
        return cls(folder, {})

    def save(self) -> None:
        journal.save(self.folder / "state.json", self.state)

    def done(self, phase: str) -> bool:
        return phase in self.state.get("phases", ())

    def result(self, phase: str) -> Json:
        result = journal.load(path := self.folder / phase / "result.json")
        if digest(result) != self.state["phases"][phase]["sha256"]:
            raise Refusal(
                f"{path} is not the result that this run recorded: restore it from a copy"
            )
        return result

    def finish(self, phase: str, result: Json, seconds: float) -> None:
        journal.save(self.folder / phase / "result.json", result)
        self.state["phases"][phase] = {"sha256": digest(result), "seconds": round(seconds, 1)}
        self.save()
        journal.event(self.folder, "finished", phase=phase, summary=result["summary"])

    def changed_files(self) -> list[str]:
        """The audited files that have changed since `register`, or since the last correction."""
        if not self.done("register") and not self.state["corrections"]:
            return []
        return bundle.differing(self.state["code"], bundle.hashes(bundle.audited()))

    def require_same_code(self) -> None:
        if changed := self.changed_files():
            raise Refusal(
                f"the code changed under this run ({', '.join(changed)}): restore it, or name the "
                'first phase that the change affects with --correction PHASE "why"'
            )

    def require_unsealed(self) -> None:
        if (self.folder / "sealed.json").exists():
            raise Refusal(f"{self.folder} has its sealed result, so its bundle is final (S40)")

    def load_study(self, phases: Sequence[str]) -> Study:
        """The study as these dev phases left it, measuring whatever else it is asked for."""
        store = journal.RowStore(*(self.folder / phase / "rows.jsonl" for phase in phases))
        results = {phase: self.result(phase) for phase in phases if self.done(phase)}
        return Study(RowSource(self.state["protocol"], store, self.measure), results)

    @cached_property
    def study(self) -> Study:
        return self.load_study(DEV_PHASES)

    @cached_property
    def started(self) -> tuple[Engine, Json]:
        """The model is loaded only once something has to be measured."""
        record = self.result("register")["model"] if self.done("register") else None
        options = self.state["options"] | {"model": self.state["model_folder"]}
        return machine.start(self.state["protocol"], options, record)

    @cached_property
    def engine(self) -> Engine:
        """A run never mixes two kinds of numbers: a recorded batch must give the same bits."""
        engine, facts = self.started
        before = self.state["execution"] if self.done("register") else facts
        if facts["bits"] != before["bits"]:
            now, then = (
                f"{f['device']} with torch {f['packages']['torch']}" for f in (facts, before)
            )
            raise Refusal(f"{now} gives other numbers than {then} did: resume there, or start anew")
        self.state["execution"] = facts
        self.save()
        journal.event(self.folder, "loaded", **facts)
        return engine

    def means(self) -> Tensor:
        data = (path := self.folder / "rank" / "means.safetensors").read_bytes()
        if hashlib.sha256(data).hexdigest() != self.result("rank")["means_sha256"]:
            raise Refusal(f"{path} is damaged, and nothing was changed: restore it from a copy")
        return load_tensors(data, path)["means"]

    def measure(self, ask: Measurement, texts: Sequence[str]) -> Iterator[dict[int, Json]]:
        if ask.cut and self.engine.means is None:
            self.engine.means = self.means()
        return self.engine.measure(ask, texts)
