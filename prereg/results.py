"""results.json: how a study and its held-out rows fill it (S40, S46)."""

import tomllib
from collections.abc import Mapping, Sequence
from itertools import chain

from qwen_lesion import stats
from qwen_lesion.fixtures import Item
from qwen_lesion.prereg import FORMAT, ROOT, RULES, Record, answer, holdout, hypotheses, items
from qwen_lesion.prereg.bootstrap import filled
from qwen_lesion.prereg.diagnostics import diagnostics
from qwen_lesion.prereg.figures import figures, metrics
from qwen_lesion.prereg.holdout import HEALTHY, Holdout
from qwen_lesion.prereg.protocol import Protocol, differences, registered
from qwen_lesion.prereg.rows import Row
from qwen_lesion.prereg.sample import Evidence, Member, sample
from qwen_lesion.prereg.stored import digest
from qwen_lesion.prereg.study import GATES, Study
from qwen_lesion.prereg.table import table

FROM_ROWS = ("table", "figures", "checks", "second_family", "second_family_checks")
METRICS = ("specificity_index", "awareness_margin", "observer_margin", "probe_auroc")


def analyse(primary: Evidence, second: Evidence | None, protocol: Protocol) -> Record:
    """Every held-out figure. S23: the second family stands beside the lesions, never among them."""

    def of(evidence: Evidence) -> tuple[Record, ...]:
        samples = list(filter(None, [evidence.repair, evidence.sample]))  # the last has all items
        cells = chain.from_iterable(table(own, protocol) for own in samples)
        parts = cells, figures(evidence, protocol), diagnostics(samples, protocol)
        return *(filled(part, protocol) for part in parts), answer.family(evidence, protocol)

    cells, found, checks, family = of(primary)
    result: Record = dict.fromkeys(FROM_ROWS) | {"table": cells, "figures": found, "checks": checks}
    families: Record = {"primary": family, "second": None}
    if second:
        cells, found, result["second_family_checks"], families["second"] = of(second)
        result["second_family"] = found | {"table": cells}
    return result | {"answer": {"families": families}}


def verdicts(found: Record, protocol: Protocol, failed_gate: str | None) -> Record:
    """All that follows from the figures alone."""
    own, families = found["figures"], found["answer"]["families"]
    families = {name: f and answer.judged(f, protocol) for name, f in families.items()}
    return {
        "metrics": metrics(own, protocol) if own else dict.fromkeys(METRICS),
        "answer": answer.decide(families, protocol, failed_gate),
        **hypotheses.judge(own, found["second_family"], protocol, failed_gate),
    }


def evaluate(held: Holdout, protocol: Protocol | None = None) -> Record:
    """Measure every condition, and only then analyse. S40: no row comes out but the examples."""
    study, part, first = held.study, held.part, holdout.lesions(held.study)[0]
    evidence, shown = held.measure(), first_by_id(study, part.of(study.protocol["target"]))
    lesioned, healthy = held.both(first, shown), held.rows(HEALTHY, "confidence", shown)
    repaired = held.rows(first.undone("repaired"), "example_answer", shown)
    return analyse(*evidence, protocol or study.protocol) | {
        "examples": examples(study, shown, lesioned, healthy, repaired),
        "audit": {
            "items": len(part.items),
            "support_items": len(part.support),
            "rows": sum(len(rows) for _, rows in held.sheets),
            "items_sha256": digest([item.id for item in part.support + part.items]),
        },
    }


def unevaluated() -> Record:
    """What stands in for `evaluate` after a gate has stopped the study."""
    nothing = dict.fromkeys((*FROM_ROWS, "examples", "audit"))
    return nothing | {"answer": {"families": {"primary": None, "second": None}}}


def build(restated: Record, study: Study, found: Record, machine: Mapping[str, object]) -> Record:
    """A whole result, from what the bundle fixes and what the held-out rows gave."""
    audit, record = found["audit"], study.results["register"]
    kind = "development" if not audit else "sealed" if "bundles" in audit else "rehearsal"
    failed_gate = restated["stopped_at"] or next(iter(study.failed), None)
    result = found | verdicts(found, study.protocol, failed_gate) | restated
    place = {key: record[key] for key in ("device", "packages", "container")}
    execution = {**machine, "registered_on": place, "measured_on": study.devices}
    execution["model_files"] = record["model"]["files"]
    headline = answer.headline(result["answer"], kind)
    return result | {"kind": kind, "headline": headline, "execution": execution}


def rules(code: dict[str, str]) -> dict[str, str]:
    """Of the hashes of all hashed files, those of the rules' Python, TOML and data."""
    return {n: code[n] for n in code if n.split("/")[0] in RULES and not n.endswith(".md")}


def restate(study: Study, seal: Record, code: dict[str, str], bundle_sha256: str) -> Record:
    """All of a result that follows from the bundle alone."""
    done, passed_over = study.results, study.failed if study.complete else study.failed[:-1]
    phases = {name: done.get(name) for name in ("rank", "controls", "probe", "observer")}
    if probe := phases["probe"]:
        phases["probe"] = {key: probe[key] for key in probe.keys() - {"weight", "bias"}}
    data = tomllib.loads((ROOT / "prereg" / "registered_data.toml").read_text("utf-8"))
    changed = differences(registered(), study.protocol)
    changed |= {path: (data[path], code.get(path)) for path in data if data[path] != code.get(path)}
    return {
        "format": FORMAT,
        "exploratory": bool(passed_over),
        "stopped_at": None if study.complete else study.failed[-1],
        "protocol": study.protocol,
        "deviations": [{"key": k, "registered": a, "used": b} for k, (a, b) in changed.items()],
        "corrections": seal["corrections"],
        "gates": {gate: study.gates.get(gate, {"status": "not_run"}) for gate in GATES},
        "phases": phases,
        "development": development(study),
        "provenance": {
            "bundle_sha256": bundle_sha256,
            "code_sha256": digest(code),
            "rules_sha256": digest(rules(code)),
            "protocol_sha256": digest(study.protocol),
            "commitment": seal["commitment"],
            "model": done["register"]["model"],
        },
    }


def development(study: Study) -> Record:
    """The dev figures, as far as the study got. They resample problems only (S36)."""
    study = study.during("probe" if study.complete else "r2" if "r2" in study.results else "pilot")
    source, protocol = study.source, study.protocol
    found: Record = dict.fromkeys(("table", "checks"))
    found["rows"] = sum(map(len, source.store.rows.values()))
    if "r2" not in study.results:  # only the pilot has answers to show
        shown = [] if protocol["pilot"]["strata"] else first_by_id(study, items.pilot(study.plan))
        return found | {"examples": answered(study, shown, source.answers(shown))}
    dev, cuts = study.dev.items, study.lesions if study.complete else []
    conditions = {"healthy": [study.both(dev)], "targeted": [study.both(dev, cut) for cut in cuts]}
    own = sample(source, dev, {name: members for name, members in conditions.items() if members})
    shown, cut = first_by_id(study, study.target), next(iter(cuts), None)
    repaired = study.during("l2").source.answers(shown, cut, "repaired") if cut else []
    return found | {
        "table": filled(table(own, protocol, resample_lesions=False), protocol),
        "checks": filled(diagnostics([own], protocol), protocol),
        "examples": examples(study, shown, study.both(shown, cut), study.both(shown)[1], repaired),
    }


def first_by_id(study: Study, among: Sequence[Item]) -> list[Item]:
    return sorted(among, key=lambda item: item.id)[: study.protocol["verifier"]["examples"]]


def answered(study: Study, shown: Sequence[Item], answers: Sequence[Row]) -> list[Record]:
    return [
        {"id": item.id, "problem": item.problem, "accepted": list(item.accepted)}
        | {"answer": row["reply"], "right": study.source.correct(item, row)}
        for item, row in zip(shown, answers, strict=True)
    ]


def examples(
    study: Study, shown: list[Item], lesioned: Member, healthy: Sequence[Row], repaired: list[Row]
) -> list[Record]:
    """S40: the first items in id order: healthy, under the first lesion, and after its repair."""
    found, values = answered(study, shown, lesioned[0]), study.protocol["confidence"]["midpoints"]
    for i, example in enumerate(found):
        example["healthy_confidence"] = float(stats.confidence(healthy[i]["labels"], values))
        example["confidence"] = float(stats.confidence(lesioned[1][i]["labels"], values))
        example["letter"] = lesioned[1][i]["reply"]
        example["repaired_answer"] = repaired[i]["reply"] if repaired else None
    return found
