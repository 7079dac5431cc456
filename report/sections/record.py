"""What a referee checks last: limitations, deviations, corrections, spend and provenance."""

import json
from collections.abc import Iterator
from typing import Any

from qwen_lesion.report import Json, words
from qwen_lesion.report import document as doc
from qwen_lesion.report.result import Result

ALWAYS = [
    "Confidence is a letter that the model gives to one fixed question. The study measures this "
    "self-assessment and nothing beyond it, and other wordings may give other figures.",
    "It covers one model, three narrow tasks and greedy decoding. The pilot picks the mix of "
    "arithmetic for each model, so accuracies of different models compare only by stratum.",
]
LESIONED = [
    "The splits overlap, so their lesions are not independent, and variation among lesions is "
    "understated.",
    "A lesion is the smallest set on a fixed grid, ranked to first order. At most it shows that "
    "those components are needed, not that the skill lies in them alone.",
]
EVALUATED = [
    "An interval that holds 0 does not show equivalence, and a margin at or below 0 does not "
    "prove absence.",
    "The engine is deterministic, so H4 tests the implementation, not the model.",
    "The observer sees only a short history. Beating it does not show how the model tells.",
]
SEALED = (
    "The seal guards against peeking and retuning. It does not guard against root, a compromised "
    "GPU, or malicious scoring code that the verifier agrees to run."
)


def limitations(result: Result) -> Iterator[doc.Block]:
    yield doc.Heading("Limitations")
    yield doc.Bullets(
        ["A planted model is a control, and no evidence about real models."] * result.planted
        + ALWAYS
        + LESIONED * bool(result.lesions)
        + EVALUATED * (not result["stopped_at"])
        + [SEALED] * (result["kind"] == "sealed")
    )


def deviations(result: Result) -> Iterator[doc.Block]:
    yield doc.Heading("Deviations")
    if result["deviations"]:
        yield doc.Table(
            ["Protocol key", "Registered", "Used"],
            [
                [doc.code(found["key"]), value(found["registered"]), value(found["used"])]
                for found in result["deviations"]
            ],
        )
    else:
        yield doc.Paragraph("The protocol is the registered one.")
    yield doc.Heading("Corrections", 3)
    if result["corrections"]:
        yield doc.Table(
            ["Phase", "Reason given", "Files", "Code afterwards"],
            [
                [c["phase"], c["why"], ", ".join(c["files"]), doc.code(c["code_sha256"][:16])]
                for c in result["corrections"]
            ],
        )
    else:
        yield doc.Paragraph("The code did not change during the run.")


def value(setting: Any) -> doc.Text:
    return doc.code(json.dumps(setting, ensure_ascii=False))


def spend(ledger: Json | None) -> Iterator[doc.Block]:
    yield doc.Heading("Ledger")
    if ledger is None:
        yield doc.Paragraph("No rental is recorded.")
        return

    def shown(key: str, found: Any) -> str:
        if found is None:
            return "unknown"
        return f"${found:.{3 if key == 'rate' else 2}f}" if key in ("rate", "usd") else str(found)

    columns = {"purpose": "Purpose", "gpu": "GPU", "pod": "Pod", "rate": "An hour"}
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
    found, execution, audit = (
        result["provenance"],
        result["execution"],
        result.data.get("audit") or {},
    )
    model, first = found["model"], execution["registered_on"]
    earlier = [name for name in audit.get("bundles", []) if name != found["bundle_sha256"]]
    seconds = sum(execution.get("seconds", {}).values())
    timed = "the verifier" if result["kind"] == "sealed" else "the dev phases"
    hashes = {
        "Revision": model["revision"],
        "Bundle SHA-256": found["bundle_sha256"],
        "Bundles that it took over from": " ".join(earlier),
        "Code SHA-256": found["code_sha256"],
        "Protocol SHA-256": found["protocol_sha256"],
        "Commitment to the secret seed": found["commitment"],
        "Evaluated items SHA-256": audit.get("items_sha256"),
        "Evaluated rows SHA-256": audit.get("rows_sha256"),
        "Parameter fingerprint": model["fingerprint"],
        "Container": first["container"],
    }
    facts = {
        "Dev ran on": machine(first),
        "Evaluation ran on": audit and machine(execution),
        f"Time of {timed}": seconds and f"{seconds / 60:.1f} minutes",
    }
    rows: list[list[doc.Text]] = [["Model", (doc.code(model["id"]), f" in {model['dtype']}")]]
    rows += [[name, doc.code(text)] for name, text in hashes.items() if text]
    rows += [[name, text] for name, text in facts.items() if text]
    yield doc.Heading("Provenance")
    yield doc.Table(["Record", "Value"], rows)
    files = [[name, doc.code(digest)] for name, digest in model["files"].items()]
    yield doc.Details("The model's files", [doc.Table(["File", "SHA-256"], files)])
    yield doc.Paragraph(
        (
            "Anyone who has the bundle can recompute the gates and verdicts with ",
            doc.code("python verify.py bundle.tar --check --results results.json"),
            ". Rule numbers such as S29 are those of docs/preregistration.md.",
        )
    )


def machine(facts: Json) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in facts["packages"].items())
    return f"{facts['device']}; {versions}"
