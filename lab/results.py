"""A published result: its held-out rows as a table, and its lesions as cuts, with no model."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from qwen_lesion import stats
from qwen_lesion.lab import effects, readouts
from qwen_lesion.lab.cuts import Values
from qwen_lesion.lab.loading import Options
from qwen_lesion.lab.runs import open_run
from qwen_lesion.lab.studies import Recorded
from qwen_lesion.lab.table import Cell, Estimate, Table
from qwen_lesion.migrate import revealed as format_2
from qwen_lesion.migrate import studies as earlier
from qwen_lesion.prereg import FORMAT, Record, Refusal, answer
from qwen_lesion.prereg.rows import RowTable
from qwen_lesion.prereg.sample import Rows
from qwen_lesion.prereg.source import RowSource, RowStore
from qwen_lesion.prereg.stored import parse, sha256
from qwen_lesion.prereg.study import Study
from qwen_lesion.runner import archive, bundle, console, printable, published, ranking
from qwen_lesion.runner.bundle import Bundle

COLUMNS = (
    *("task", "item", "stratum", "question", "accepted", "condition", "role", "reply", "finished"),
    *("right", "confidence", "confidence_mass", "lean", "expert_lean", "confidence_format"),
)
HIDDEN = ("item", "stratum", "role", "finished", "confidence_mass", "confidence_format")

Asked = dict[str, Record]  # one item's rows under one condition, by their `ask`


@dataclass(eq=False, repr=False)
class Result(Recorded):
    frozen: Bundle
    results: Record  # results.json
    revealed: Path

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{printable(self.results['headline'])}"

    @property
    def dev_rows(self) -> RowTable:
        return self.study.source.store.rows

    @property
    def code(self) -> dict[str, str]:
        return self.frozen.code

    @property
    def execution(self) -> Record:
        """A sealed result describes the verifier's device, but it did not measure dev."""
        found = self.results["execution"]
        last = found.get("measured_on", {}).get("probe", {})  # it has the rows of every lesion
        return dict(found | found["registered_on"] | last)

    def listed_problems(self) -> frozenset[str]:
        return frozenset(self.frozen.part("dev_hashes")["problems"])

    @property
    def has_lesions(self) -> bool:
        """Only the bundle of a study that went through every phase holds their means."""
        return self.study.complete

    @cached_property
    def stored_means(self) -> Tensor:
        return ranking.unpack_means(self.study, self.frozen.files[bundle.MEANS])

    def lesion_means(self, split: int) -> Values:
        return Values(self.owner, self.stored_means[split])

    def means(self, split: int) -> Values:
        """A bundle holds no others than its lesions', so they are measured again."""
        sets = list(self.dev.values()) if split == -1 else self.ranked_on(split)
        return self.model.survey(sets)[0]

    @cached_property
    def held_out(self) -> tuple[dict[str, Record], dict[str, dict[str, Asked]]]:
        """The items by id, and the rows by condition and item."""
        if not self.revealed.exists():
            raise Refusal(f"there is no {self.revealed}, so this result has no items to show")
        files = archive.unpack(archive.read(self.revealed), self.revealed, any_format=True)
        with bundle.blaming(self.revealed):
            audit, older = self.results["audit"] or {}, self.version < FORMAT
            stored = files.get("rows.json" if older else "rows.jsonl", b"")
            if sha256(stored) != audit.get("rows_sha256"):
                raise Refusal(f"{self.revealed} holds the rows of another result")
            if older:
                items, rows = format_2.explained(self.study, files, audit["items_sha256"])
            else:
                names = ("items.jsonl", "rows.jsonl")
                items, rows = (list(map(parse, files[name].splitlines())) for name in names)
        found: dict[str, dict[str, Asked]] = defaultdict(lambda: defaultdict(dict))
        for row in rows:
            if row["ask"] in ("answer", "confidence", "expert"):
                found[row["condition"]][row["item"]][row["ask"]] = row
        return {item["id"]: item for item in items if item["id"] in found["healthy"]}, found

    @cached_property
    def items(self) -> Table:
        """Every held-out item under every condition, healthy first. A rehearsal gives its own."""
        items, conditions = self.held_out
        number = self.study.format
        format = readouts.registered(self.study.protocol, number).format
        rows = [
            [*self.cells(item, own[name]), format]
            for name, item in items.items()
            for own in conditions.values()
            if name in own
        ]
        return Table(COLUMNS, rows, (), HIDDEN, [readouts.format_note(readouts.REGISTERED, format)])

    def cells(self, item: Record, asked: Asked) -> list[Cell]:
        protocol, given = self.study.protocol, asked["answer"]
        values = protocol["confidence"]["midpoints"]
        labels = asked["confidence"]["label_probabilities"]
        instruction = self.study.plan.tasks[item["task"]].question("")
        row: list[Cell] = [item["task"], item["id"], item["stratum"]]
        row += [item["question"].removesuffix(instruction), " | ".join(item["accepted"])]
        row += [given[key] for key in ("condition", "role", "reply", "finished", "right")]
        marked = sum(labels) < protocol["r1"]["min_mass"]
        row += [Estimate(stats.confidence(labels, values), marked=marked), Estimate(sum(labels))]
        expert = asked.get("expert")
        expert_lean = stats.lean(expert["label_probabilities"], values) if expert else np.nan
        return [*row, Estimate(stats.lean(labels, values)), Estimate(expert_lean)]

    def reanalysis(self) -> Record:
        """The `answer` that today's rules give on its rows, whatever rules it was run under."""
        study, (items, conditions) = self.study, self.held_out

        def arrays(names: list[str], ask: str) -> Rows:
            table = [[own for own in conditions[name].values() if ask in own] for name in names]
            right = [[own["answer"]["right"] for own in member] for member in table]
            labels = [[own[ask]["label_probabilities"] for own in member] for member in table]
            return Rows(
                np.array(right), np.array(labels), study.protocol["confidence"]["midpoints"]
            )

        def family(names: list[str], overlap: float) -> Record:
            own, expert = (
                (arrays(["healthy"], ask), arrays(names, ask)) for ask in ("confidence", "expert")
            )
            asked = expert if expert[0].labels.size else None
            return effects.family(study.protocol, list(items.values()), own, asked, overlap)

        families: Record = {"primary": family([cut.title for cut in self.lesions], 0.0)}
        families["second"] = None
        for cut in self.second_family:
            used = {component for own in self.lesions for component in own.components}
            overlap = len(used.intersection(cut.components)) / len(cut.components)
            families["second"] = family([cut.title], overlap)
        return answer.decide(families, study.protocol, next(iter(study.failed), None))


def open_result(
    folder: str | Path,
    *,
    model: str | Path | None = None,
    device: str | None = None,
    dtype: str | None = None,
    batch_size: int | None = None,
) -> Result:
    """A folder of results.json, bundle.tar and revealed.tar, or a finished run's.

    The three must belong together. Whether the figures follow is for `verify.py --check` to say.
    """
    path = console.path(str(folder))
    beside = path / "report" if (path / "state.json").exists() else path
    for needed in (beside / "results.json", path / "bundle.tar"):
        if not needed.is_file():
            raise Refusal(f"there is no {needed}: name the folder of a result and its bundle")
    results, frozen = published.read(beside / "results.json"), earlier.bundle(path / "bundle.tar")
    if results["provenance"]["bundle_sha256"] != frozen.sha256:
        raise Refusal(f"{beside / 'results.json'} belongs to another bundle than the one in {path}")
    with bundle.blaming(path):
        if (version := results["format"]) not in (2, FORMAT):
            raise Refusal(f"{path} has format {version!r:.20}, and only 2 and {FORMAT} hold rows")
        plan = earlier.plan(frozen.part("protocol"), version, lambda n: frozen.files[f"study/{n}"])
        study = Study(RowSource(plan, RowStore(frozen.part("rows"))), frozen.part("phases"))
    name, copy = plan.protocol["model"]["id"], str(model) if model else None
    options, revealed = Options(device, dtype, batch_size), beside / "revealed.tar"
    return Result(path, version, study, name, copy, options, frozen, results, revealed)


def open_either(folder: Path, **options: Any) -> Recorded:
    """For commands: a run's folder as a run, and any other that has a result as a result."""
    is_result = (folder / "results.json").exists() and not (folder / "state.json").exists()
    return (open_result if is_result else open_run)(folder, **options)
