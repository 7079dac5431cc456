"""results.json: what a bundle and its evaluation come to. Only `execution` varies among runs."""

import json
from pathlib import Path

from qwen_lesion.prereg import FORMAT, Json, Refusal
from qwen_lesion.prereg.conclude import estimates, exploratory, holdout, hypotheses
from qwen_lesion.prereg.decide.study import GATES, Study
from qwen_lesion.prereg.design import items
from qwen_lesion.prereg.design.protocol import differences, digest, registered
from qwen_lesion.prereg.measure import source as measure
from qwen_lesion.prereg.seal.audit import same
from qwen_lesion.prereg.seal.bundle import Bundle

MAX_BYTES = 64 << 20
RESTATED = ("exploratory", "protocol", "deviations", "corrections", "gates", "phases", "provenance")


def build(found: Bundle, study: Study, kind: str, evaluation: Json | None, execution: Json) -> Json:
    record = study.results["register"]
    researcher = {key: record[key] for key in ("device", "packages", "container")}
    return {
        "format": FORMAT,
        "kind": kind,
        **from_bundle(found, study),
        "development": development(study),
        **(evaluation or hypotheses.untested()),
        "execution": execution | {"registered_on": researcher},
    }


def from_bundle(found: Bundle, study: Study) -> Json:
    """The part that restates the bundle."""
    changed, seal = differences(registered(), study.protocol), found.json("seal")
    phases = {name: study.results.get(name) for name in ("rank", "controls", "probe", "observer")}
    if phases["probe"]:
        phases["probe"] = {k: v for k, v in phases["probe"].items() if k not in ("weight", "bias")}
    return {
        "exploratory": study.exploratory,
        "stopped_at": None if study.complete else GATES[study.failed[-1]],
        "protocol": study.protocol,
        "deviations": [{"key": k, "registered": a, "used": b} for k, (a, b) in changed.items()],
        "corrections": seal["corrections"],
        "gates": {gate: study.results.get(p, {"status": "not_run"}) for p, gate in GATES.items()},
        "phases": phases,
        "provenance": {
            "bundle_sha256": found.sha256,
            "code_sha256": digest(found.code),
            "protocol_sha256": digest(study.protocol),
            "commitment": seal["commitment"],
            "model": study.results["register"]["model"],
        },
    }


def development(study: Study) -> Json:
    """The dev figures, as far as the study got. They resample problems only (S36)."""
    lab, protocol = study.lab, study.protocol
    found: Json = {"rows": sum(map(len, lab.store.rows.values())), "table": None, "checks": None}
    if "r2" not in study.results:  # only the pilot has answers to show
        first = sorted(items.pilot(protocol), key=lambda i: i.id)[
            : protocol["verifier"]["examples"]
        ]
        return found | {
            "examples": [
                holdout.example(item, answer)
                for item, answer in zip(first, lab.answers(first), strict=True)
            ]
        }
    dev, groups = (
        study.dev.items,
        {"healthy": [None]} | ({"targeted": study.lesions} if study.complete else {}),
    )
    conditions = {
        name: lab.condition(dev, [lab.both(dev, study.frame, cut) for cut in cuts])
        for name, cuts in groups.items()
    }
    sample = measure.sample(dev, conditions)
    return found | {
        "table": estimates.table(sample, protocol, resample_lesions=False),
        "checks": exploratory.analyse(sample, protocol),
        "examples": holdout.examples(
            study, lab, study.target, study.lesions[0] if study.complete else None
        ),
    }


def read(path: Path, bundle_sha256: str) -> Json:
    """A result, if it names this bundle and its verdicts follow from its figures."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        result: Json = json.loads(path.read_bytes())
        if result["format"] != FORMAT:
            raise ValueError(f"its format is {result['format']!r}")
        if (named := result["provenance"]["bundle_sha256"]) != bundle_sha256:
            raise Refusal(f"{path} belongs to bundle {named!r}, not to this one ({bundle_sha256})")
        derived = hypotheses.verdicts(result, result["protocol"])
        derived["metrics"] = hypotheses.metrics(result["figures"], result["protocol"]["target"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Refusal(f"{path} is not a results.json of this version ({error!r})") from None
    require(path, result, derived, "its figures")
    return result


def require(path: Path, result: Json, expected: Json, source: str) -> None:
    if wrong := [key for key in expected if not same(expected[key], result.get(key))]:
        raise Refusal(f"{path} does not follow from {source}: it differs in {', '.join(wrong)}")


def lines(result: Json) -> list[str]:
    """For the terminal."""
    kind = result["kind"] + (", exploratory" if result["exploratory"] else "")
    verdicts = result["hypotheses"] | {"Positive result": result["positive_result"]}
    return [
        f"{name} {verdict['status'].replace('_', ' ')} ({kind}): {verdict['reason']}"
        for name, verdict in verdicts.items()
    ]
