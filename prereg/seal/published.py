"""Checks of a results.json: against its bundle, against itself, and against the revealed rows."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qwen_lesion.prereg import Refusal
from qwen_lesion.prereg.conclude import analysis, holdout, results
from qwen_lesion.prereg.conclude.records import Figures
from qwen_lesion.prereg.conclude.results import Restated, Results
from qwen_lesion.prereg.decide.study import Study
from qwen_lesion.prereg.design.prompts import CONTROLS
from qwen_lesion.prereg.measure.requests import FAMILIES
from qwen_lesion.prereg.seal import reveal
from qwen_lesion.prereg.seal.audit import MALFORMED, Checked
from qwen_lesion.prereg.seal.reveal import Revealed
from qwen_lesion.prereg.stored import difference, misfit

MAX_BYTES = 64 << 20


def read(path: Path) -> Results:
    """A file that says which bundle it is of. Nothing else is known of it yet."""
    if path.stat().st_size > MAX_BYTES:
        raise Refusal(f"{path} is no results.json: it is larger than {MAX_BYTES >> 20} MiB")
    try:
        result: Results = json.loads(path.read_bytes(), parse_constant=int)  # which refuses NaN
        result["provenance"]["bundle_sha256"].lower()
    except MALFORMED:
        raise Refusal(f"{path} is no results.json: it is not JSON, or names no bundle") from None
    return result


def check(path: Path, checked: Checked, revealed: Revealed | None) -> Results:
    """The result at `path`, if all of it follows that the bundle and any revealed file can show."""
    result, study = read(path), checked.study
    require_own(path, result, checked.restated, results.items_sha256(study.public.rehearsal))
    if fault := misfit(result, Results, "it"):
        raise Refusal(f"{path} is not a whole result: {fault:.200}")
    require(path, result["execution"], results.recorded(study), "the bundle's record")

    if revealed:
        kind = "rehearsal" if revealed.secret is None else "sealed"
        require(path, result, {"kind": kind}, "the revealed file")
        require(path, result, reveal.recompute(checked, revealed), "the revealed rows")
    elif not study.complete:
        require(path, result, results.unevaluated(study.failed[-1]), "the bundle")
    else:
        for claim, holds in claims(result, study):
            if not holds:
                raise Refusal(f"{path} does not follow from the bundle: it differs in {claim}")
        verdicts = analysis.verdicts(result, study.protocol, next(iter(study.failed), None))
        require(path, result, verdicts, "its figures")
    headline = analysis.headline(result["answer"], result["kind"], result["exploratory"])
    require(path, result, {"headline": headline}, "its answer")
    return result


def require_own(path: Path, result: Results, restated: Restated, rehearsed: str) -> None:
    """It restates this bundle truly, and is of the kind that it says.

    `rehearsed` is the hash of the rehearsal's items, which no sealed result can have.
    """
    named, own = result["provenance"]["bundle_sha256"], restated["provenance"]["bundle_sha256"]
    if named != own:
        raise Refusal(f"{path} belongs to bundle {named!r:.66}, not to this one ({own})")
    expected = {key: value for key, value in restated.items() if key in Restated.__required_keys__}
    require(path, result, expected, "the bundle")

    audit: Any = result.get("audit")
    if restated["stopped_at"] or not isinstance(audit, dict):
        kind = "development" if restated["stopped_at"] else None
    elif audit.get("items_sha256") == rehearsed:
        kind = None if "bundles" in audit else "rehearsal"
    else:
        passed = all(gate["status"] == "passed" for gate in restated["gates"].values())
        held = isinstance(audit.get("bundles"), list) and audit["bundles"][-1:] == [own]
        kind = "sealed" if passed and held and restated["provenance"]["commitment"] else None
    if kind is None or result.get("kind") != kind:
        raise Refusal(
            f"{path} is not the {result.get('kind')!r:.20} kind of result that it claims to be"
        )


def claims(result: Results, study: Study) -> Iterator[tuple[str, bool]]:
    """What the bundle fixes about an evaluation, whatever its rows were."""
    figures, second, table, audit = (
        result["figures"],
        result["second_family"],
        result["table"],
        result["audit"],
    )
    yield (
        "its sections",
        bool(figures and table and audit and result["checks"] and result["examples"]),
    )
    assert figures and table and audit
    protocol, tasks, observer = study.protocol, study.plan.tasks, study.results["observer"]
    size = (
        protocol["items"]["holdout"]
        if result["kind"] == "sealed"
        else protocol["rehearsal"]["items"]
    )
    shown = {task: cell["n"] for task, cell in table.get("healthy", {}).items() if task != "pool"}
    yield (
        "its count of items",
        shown == dict.fromkeys(tasks, size) and audit["items"] == size * len(tasks),
    )
    yield "its support items", audit["support_items"] == protocol["history"]["support"] * len(tasks)
    yield "its lesions", fits(figures, study, len(study.lesions), observer["valid"], 0.0)
    yield (
        "its second family",
        bool(second) == bool(result["second_family_checks"]) == bool(study.second),
    )
    if second:
        valid = observer["second_family_valid"]
        yield "its second family", fits(second, study, 1, valid, holdout.overlap(study))
    for family in FAMILIES:
        own = [
            c["matched"]
            for c in study.results["controls"]["controls"]
            if c["cut"]["family"] == family
        ]
        found = figures["random"].get(f"random_{family}")
        counts = found and (found["all"]["controls"], found["matched"]["controls"])
        yield f"its random {family}, or how many are matched", counts == (len(own), sum(own))


def fits(
    figures: Figures, study: Study, lesions: int, observer_valid: bool, overlap: float
) -> bool:
    ladder = figures["ladder"]
    return (
        figures["lesions"] == len(ladder["per_lesion"]) == lesions
        and figures["observer_valid"] == observer_valid
        and [control for control in CONTROLS if ladder[control]] == study.readout_controls
        and difference(ladder["overlap"], overlap) is None
        and figures["awareness"].keys() == figures["observer"].keys() == study.plan.tasks.keys()
        and figures["repair"].keys() == study.plan.tasks.keys()
    )


def require(
    path: Path, result: Mapping[str, object], expected: Mapping[str, object], source: str
) -> None:
    found = {key: result[key] for key in expected if key in result}
    if place := difference(found, dict(expected)):
        raise Refusal(f"{path} does not follow from {source}: it differs at {place!r:.120}")


def unchecked(result: Results, revealed: bool) -> str:
    """One line on what a check that has passed could not see."""
    parts = ["that the rows, rankings and probe are the model's own", "`execution`"]
    if result["kind"] != "development" and not revealed:
        held_out = "the evaluation's table, figures, checks, examples and audit, and so its kind"
        parts.insert(0, f"{held_out} (give --revealed)")
    return f"Not checked: {'; '.join(parts)}."
