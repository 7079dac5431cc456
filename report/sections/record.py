"""What a referee checks last: limitations, deviations, corrections, spend and provenance."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from qwen_lesion.prereg import Record
from qwen_lesion.report import document as doc
from qwen_lesion.report import words
from qwen_lesion.report.result import Result
from qwen_lesion.run import PHASES

ALWAYS = [
    "Confidence is read from the labels of one fixed question. The study measures this "
    "self-assessment and nothing beyond it, and other wordings may give other figures.",
    "It covers one model, a few narrow tasks and greedy decoding. The pilot picks the mix of "
    "problems for each model, so accuracies of different models compare only by stratum.",
]
LESIONED = [
    "The splits share items, so their lesions are not independent, and the variation among lesions "
    "is understated.",
    "A lesion shows at most that its components are needed, not that the skill lies in them alone.",
]
EVALUATED = [
    "Even a “yes” does not say how the model knows. A model that believes the expert shares its "
    "loss gets “artifact”. docs/validation.md gives the rule's error rates and its other limits.",
    "An interval that holds 0 does not show that there is no effect.",
    "The model is run deterministically, so H4 tests the code rather than the model.",
]
SEALED = (
    "The seal guards against peeking and retuning. It does not guard against root, a compromised "
    "GPU, or malicious scoring code that the verifier agrees to run."
)


def limitations(result: Result) -> Iterator[doc.Block]:
    yield doc.Bullets(
        ALWAYS
        + LESIONED * bool(result.lesions)
        + EVALUATED * (not result.stopped_at)
        + [SEALED] * (result.data["kind"] == "sealed")
    )


def deviations(result: Result) -> Iterator[doc.Block]:
    rows: list[list[doc.Text]] = [
        [doc.code(found["key"]), value(found["registered"]), value(found["used"])]
        for found in result.data["deviations"]
    ]
    if rows:
        yield doc.Table(["Protocol key, or data file (by its hash)", "Registered", "Used"], rows)
    else:
        yield doc.Paragraph("The protocol is the registered one.")
    if result.data["format"] == 1:
        yield doc.Paragraph("Version 0.1 did not record whether the data files were changed.")
    corrections: list[list[doc.Text]] = [
        [", ".join(c["charged"]), c["why"], ", ".join(c["files"]), doc.code(c["code_sha256"][:16])]
        for c in result.data["corrections"]
    ]
    if corrections:
        header = ["Correction, counted against", "Reason given", "Files", "Code afterwards"]
        yield doc.Table(header, corrections)
    else:
        yield doc.Paragraph("The code did not change during the run.")


def value(setting: Any) -> doc.Text:
    return "(none)" if setting is None else doc.code(json.dumps(setting, ensure_ascii=False))


def spend(ledger: Record | None) -> Iterator[doc.Block]:
    if ledger is None:
        yield doc.Paragraph("No rental is recorded.")
        return

    def shown(key: str, found: Any) -> str:
        if found is None:
            return "unknown"
        return f"${found:.{3 if key == 'rate' else 2}f}" if key in ("rate", "usd") else str(found)

    columns = {"purpose": "Purpose", "gpu": "GPU", "rate": "An hour"}
    columns |= {"started": "Started", "ended": "Ended", "usd": "Cost", "outcome": "Outcome"}
    basis = "reconciled with the provider's billing" if ledger["billed"] else "an estimate"
    yield doc.Paragraph(
        f"{words.count(len(ledger['attempts']), 'rental')}. The total, {basis}, is "
        f"{shown('usd', ledger['total_usd'])}."
    )
    if ledger["attempts"]:
        rows = [[shown(key, attempt.get(key)) for key in columns] for attempt in ledger["attempts"]]
        yield doc.Table(list(columns.values()), rows)


def provenance(result: Result) -> Iterator[doc.Block]:
    found, execution = result.data["provenance"], result.data["execution"]
    audit: Mapping[str, Any] = result.data["audit"] or {}
    model, first = found["model"], execution["registered_on"]
    earlier = [name for name in audit.get("bundles", []) if name != found["bundle_sha256"]]
    hashes = {
        "Revision": model["revision"],
        "Bundle SHA-256": found["bundle_sha256"],
        "Earlier bundles scored with this secret": " ".join(earlier),
        "Code SHA-256": found["code_sha256"],
        "Rules SHA-256": found.get("rules_sha256"),
        "Protocol SHA-256": found["protocol_sha256"],
        "Commitment to the secret seed": found["commitment"],
        "Evaluated items SHA-256": audit.get("items_sha256"),
        "Evaluated rows SHA-256": audit.get("rows_sha256"),
        "Parameter fingerprint": model["fingerprint"],
        "Container": first["container"],
    }
    for name, task in result.protocol["tasks"].items():
        hashes[f"SHA-256 of {task['file']}, the task {name}"] = task["sha256"]
    rows: list[list[doc.Text]] = [["Model", (doc.code(model["id"]), f" in {model['dtype']}")]]
    rows += [[name, doc.code(text)] for name, text in hashes.items() if text]
    rows += development_devices(execution)
    rows += [["Evaluation ran on", machine(execution)]] if audit else []
    if abandoned := execution.get("abandoned"):
        unused = f"{words.count(len(abandoned), 'other device')}, whose rows are not used"
        rows += [["Evaluation was begun on", unused]]
    yield doc.Table(["Record", "Value"], rows)
    check = "python verify.py bundle.tar --check --results results.json"
    if audit and result.data["format"] > 1:
        check += " --revealed revealed.tar"
    how = (
        "The bundle is an archive of the study's code, protocol and development evidence. To check "
        "this result against it, use the verify.py that it holds: "
    )
    rules = ". Rule numbers such as S29 are those of prereg/README.md."
    yield doc.Paragraph((how, doc.code(check), rules))


def development_devices(execution: Record) -> list[list[doc.Text]]:
    phases, devices = defaultdict(list), execution.get("measured_on", {})
    for phase in filter(devices.__contains__, PHASES):  # a stored record's keys are alphabetical
        own = devices[phase]
        phases[f"{machine(own)}; rounding digest {own['bits'][:12]}"].append(phase)
    if len(phases) < 2:
        return [["Development ran on", machine(execution["registered_on"])]]
    return [[f"Development ran on, for {', '.join(own)}", name] for name, own in phases.items()]


def machine(facts: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in facts["packages"].items())
    return f"{facts['device']}; {versions}"
