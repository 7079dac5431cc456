"""A run folder: its state, its phases' results and rows, and the engine that adds to them.

state.json is the one commit point. A phase is finished once the state holds its result's hash.
    options        what the run remembers of its command lines
    protocol       as resolved, and `model_folder` if its model's id does not lead to the model
    phases         for each finished one, its result's `sha256`, its `seconds`, its `rows` and
                   the `device` that measured them
    code           each hashed file's SHA-256 as of `register`, or of the last of `corrections`
    execution      the facts of the model that was loaded last
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qwen_lesion.prereg import FORMAT, Record, Refusal
from qwen_lesion.prereg.plan import Plan, stored_paths
from qwen_lesion.prereg.results import rules
from qwen_lesion.prereg.rows import Measurement, Prompt, Row
from qwen_lesion.prereg.source import RowSource
from qwen_lesion.prereg.stored import digest, sha256
from qwen_lesion.prereg.study import Study
from qwen_lesion.runner import archive, bundle, journal, saving

if TYPE_CHECKING:  # torch takes seconds to import, and only measuring needs it
    from torch import Tensor

    from qwen_lesion.runner.machine import Loaded

OPTIONS = ("dtype", "device", "batch_size", "keep_going", "commitment", "container")
AFTER_DEV = ("freeze", "report")
TRACES = ("register", "report", "bundle.tar", "events.jsonl", "sealed.json", "stopped")  # of a run
FILES = {  # that phases write beside their results, by the result's key that holds their hash
    "means_sha256": "rank/means.safetensors",
    "bundle_sha256": "bundle.tar",
    "revealed_sha256": "freeze/revealed.tar",
}


class OtherDevice(Refusal):
    """Rows were asked for that this device cannot give."""


def named_folder(out: Path | None, protocol: str | None) -> Path:
    return out or Path("runs", Path(protocol or "registered").stem)


@dataclass
class RunFolder:
    folder: Path
    state: Record
    format: int = FORMAT  # a folder of an earlier one is left to the program `migrate`
    lost: dict[str, Path] = field(default_factory=dict)  # what `find_losses` found, by phase

    @classmethod
    def open(cls, folder: Path) -> "RunFolder | None":
        if (path := folder / "state.json").exists():
            return cls(folder, *journal.unstamp(path.read_bytes(), path))
        for name in (*TRACES, "superseded"):
            if (folder / name).exists():
                raise Refusal(f"{folder} has {name} but no state.json: restore it, or change --out")
        return None

    def save(self) -> None:
        journal.save(self.folder / "state.json", self.state, self.format)

    def done(self, phase: str) -> bool:
        return phase in self.state["phases"]

    @property
    def begun(self) -> bool:
        """From then on its study is fixed."""
        return self.done("register") or bool(self.state["corrections"])

    @property
    def model_name(self) -> str:
        return str(self.state["model_folder"] or self.state["protocol"]["model"]["id"])

    def log(self, phase: str) -> Path:
        return self.folder / phase / "rows.jsonl"

    def recorded(self, phase: str) -> Any:
        """A phase's result, or None if it is unfinished or its file is not whole."""
        try:
            result = journal.load(self.folder / phase / "result.json")
            return result if digest(result) == self.state["phases"][phase]["sha256"] else None
        except (Refusal, FileNotFoundError, KeyError):
            return None

    def result(self, phase: str) -> Any:
        if (result := self.recorded(phase)) is None:
            raise journal.damaged(self.folder / phase / "result.json")
        return result

    def finish(self, phase: str, result: Record, seconds: float) -> None:
        journal.save(self.folder / phase / "result.json", result, self.format)
        rows = 0 if phase == "report" else self.store.counts[self.log(phase)]
        entry = {"sha256": digest(result), "seconds": seconds, "rows": rows}
        if phase not in AFTER_DEV:
            entry["device"] = self.study.devices[phase]
        self.state["phases"][phase] = entry
        self.save()
        journal.event(self.folder, "finished", phase=phase, summary=result["summary"])

    def lost_file(self, phase: str) -> Path | None:
        """One of a finished phase that is missing, damaged or cut short."""
        if (result := self.recorded(phase)) is None:
            return self.folder / phase / "result.json"
        for key in FILES.keys() & result.keys():
            path = self.folder / FILES[key]
            if not path.exists() or sha256(path.read_bytes()) != result[key]:
                return path
        rows = self.state["phases"][phase].get("rows")
        return self.log(phase) if rows and self.store.counts[self.log(phase)] < rows else None

    def find_losses(self, refreezing: bool = False) -> None:
        """Rows and means count only while a bundle has yet to be made of them."""
        finished = self.state["phases"].keys() - {"report"}
        frozen = self.done("freeze") and not self.lost_file("freeze") and not refreezing
        if not (frozen and all(map(self.recorded, finished))):
            self.lost = {phase: path for phase in finished if (path := self.lost_file(phase))}

    def changed_files(self) -> list[str]:
        """The hashed files that have changed since `register`, or since the last correction."""
        return archive.differing(self.state["code"], bundle.own_code()) if self.begun else []

    def same_rules(self) -> bool:
        return rules(self.state["code"]) == rules(bundle.own_code())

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
        files = {path: (self.folder / path).read_bytes() for path in paths}
        return Plan(self.state["protocol"], files)

    @cached_property
    def store(self) -> saving.RowLog:
        return saving.RowLog(*map(self.log, self.state["phases"]))

    def results(self) -> dict[str, Record]:
        whole = self.state["phases"].keys() - self.lost.keys() - set(AFTER_DEV)
        return {phase: self.result(phase) for phase in whole}

    def devices(self) -> dict[str, Record]:
        return {
            name: own["device"] for name, own in self.state["phases"].items() if "device" in own
        }

    @cached_property
    def study(self) -> Study:
        """As the dev phases left it, measuring whatever else it is asked for."""
        source = RowSource(self.plan, self.store, saving.watched(self.measure))
        return Study(source, self.results(), self.devices()).during("register")

    @cached_property
    def started(self) -> "Loaded":
        """The model is loaded only once something has to be measured."""
        from qwen_lesion.runner import location, machine

        model = location.recorded(self.state["protocol"]["model"], self.state["model_folder"])
        options, before = self.state["options"], self.state.get("execution")
        place = machine.Placement(model, options["device"], options["batch_size"])
        return machine.start(self.plan, place, before["model_files"] if before else None)

    @cached_property
    def loaded(self) -> "Loaded":
        """The same, once the run has recorded it."""
        self.state["execution"] = self.started.facts
        self.save()
        journal.event(self.folder, "loaded", **self.started.facts)
        return self.started

    def on(self, bits: str) -> "Loaded":
        """S61: the model, if this device's arithmetic has that digest."""
        if (here := self.loaded.facts)["bits"] != bits:
            raise OtherDevice(
                f"{here['device']} with torch {here['packages']['torch']} gives other numbers than "
                "the device of a finished phase that lacks rows: go on there, or restore its files"
            )
        return self.loaded

    def means(self) -> "Tensor":
        from qwen_lesion.runner import tensors

        data = (path := self.folder / FILES["means_sha256"]).read_bytes()
        if sha256(data) != self.result("rank")["means_sha256"]:
            raise journal.damaged(path)
        return tensors.load(data, path)["means"]

    def measure(self, asked: Measurement, prompts: Sequence[Prompt]) -> Iterator[dict[int, Row]]:
        loaded = self.on(asked.device)
        if asked.cut and loaded.engine.means is None:
            loaded.engine = replace(loaded.engine, means=self.means())
        return loaded.measure(asked, prompts)
