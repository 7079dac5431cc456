"""What a referee checks last: limitations, deviations, corrections, spend and provenance."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from qwen_lesion.report import Json, words
from qwen_lesion.report import document as doc
from qwen_lesion.report.deviations import is_file
from qwen_lesion.report.result import Result

ALWAYS = [
    "Confidence is read from the labels of one fixed question. The study measures this "
    "self-assessment and nothing beyond it, and other wordings may give other figures.",
    "It covers one model, a few narrow tasks and greedy decoding. The pilot picks the mix of "
    "problems for each model, so accuracies of different models compare only by stratum.",
]
LESIONED = [
    "The splits overlap, so their lesions are not independent, and variation among lesions is "
    "understated.",
    "A lesion has a size from a fixed grid, and is ranked to first order. At most it shows that "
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
FROM_FILE = (
    "The researcher could see every question of a task from a file, and could have chosen them "
    "with the model in mind. The secret seed hides only which of them are drawn (S57)."
)


def limitations(result: Result) -> Iterator[doc.Block]:
    yield doc.Bullets(
        ["A planted model is a control, and no evidence about real models."] * result.planted
        + ALWAYS
        + LESIONED * bool(result.lesions)
        + EVALUATED * (not result.stopped_at)
        + [FROM_FILE] * bool(result.protocol["tasks"])
        + [SEALED] * (result.data["kind"] == "sealed")
    )


def deviations(result: Result) -> Iterator[doc.Block]:
    values: list[list[doc.Text]] = []
    files: list[list[doc.Text]] = []
    for found in result.data["deviations"]:
        row: list[doc.Text] = [
            doc.code(found["key"]),
            value(found["registered"]),
            value(found["used"]),
        ]
        (files if is_file(found["key"]) else values).append(row)
    if values:
        yield doc.Table(["Protocol key", "Registered", "Used"], values)
    else:
        yield doc.Paragraph("The protocol is the registered one.")
    if files:
        yield doc.Table(["Data file", "Registered SHA-256", "Used"], files)
    elif result.answer:
        yield doc.Paragraph("The built-in data files are the registered ones.")
    else:
        yield doc.Paragraph("Format 1 does not say whether the data files are the registered ones.")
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


def spend(ledger: Json | None) -> Iterator[doc.Block]:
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
    seconds = sum(execution.get("seconds", {}).values())
    timed = "the verifier" if result.data["kind"] == "sealed" else "the dev phases"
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
    for name, task in result.protocol["tasks"].items():
        hashes[f"SHA-256 of {task['file']}, the task {name}"] = task["sha256"]
    facts = {
        "Dev ran on": machine(first),
        "Evaluation ran on": machine(execution) if audit else "",
        f"Time of {timed}": f"{seconds / 60:.1f} minutes" if seconds else "",
    }
    rows: list[list[doc.Text]] = [["Model", (doc.code(model["id"]), f" in {model['dtype']}")]]
    rows += [[name, doc.code(text)] for name, text in hashes.items() if text]
    rows += [[name, text] for name, text in facts.items() if text]
    yield doc.Table(["Record", "Value"], rows)
    files: list[list[doc.Text]] = [
        [name, doc.code(digest)] for name, digest in model["files"].items()
    ]
    yield doc.Details("The model's files", [doc.Table(["File", "SHA-256"], files)])
    check = "python verify.py bundle.tar --check --results results.json"
    if not result.answer:
        how = "the gates and the stored verdicts, by running the code inside it as "
    elif audit:
        how = "the gates and verdicts, and with the revealed rows every figure (S55): "
        check += " --revealed revealed.tar"
    else:
        how = "every figure: "
    rules = ". Rule numbers such as S29 are those of prereg/README.md."
    yield doc.Paragraph((f"Anyone who has the bundle can recompute {how}", doc.code(check), rules))


def machine(facts: Json) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in facts["packages"].items())
    return f"{facts['device']}; {versions}"
