"""The results table (S32), its finer cuts, meta-d′ (S33), and the examples."""

from collections.abc import Iterator, Sequence

from qwen_lesion.report import Json, words
from qwen_lesion.report import document as doc
from qwen_lesion.report.result import MATCHED, Analysis, Result
from qwen_lesion.report.words import CONDITIONS, NOT_EVALUATED, Estimate, number

COLUMNS = {
    "accuracy": "Accuracy",
    "confidence": "Confidence",
    "mass": "Label mass",
    "auroc": "AUROC",
    "brier": "Brier score",
}
HEADER = ["Condition", "N", *COLUMNS.values()]
LEGEND = (
    "N is items × lesions or controls. Sham writes a lesion's sites back with their own values, "
    "targeted is the lesion, and repaired is a fresh pass after it. Answer-only (the healthy "
    "confidence), observer (the same after reading the lesion's earlier answers) and the history "
    "rows (the lesioned, sham and repaired model after that same history) are all scored against "
    "the lesioned answers. An AUROC is the mean over the lesions that left both right and wrong "
    "answers."
)


def section(result: Result) -> Iterator[doc.Block]:
    found, dev = result.main, result.dev
    yield doc.Heading("Results")
    yield doc.Paragraph(counts(result))
    if result["stopped_at"]:
        yield doc.Heading("Held-out items, in every task", 3)
        planned = [label for name, label in CONDITIONS.items() if name not in MATCHED]
        yield doc.Table(
            HEADER, [[label, "0", *[NOT_EVALUATED] * len(COLUMNS)] for label in planned]
        )
        if dev.table:
            yield doc.Heading("Dev items", 3)
            yield from whole(dev)
    else:
        yield doc.Paragraph(LEGEND)
        for task in found.tasks:
            yield doc.Heading(f"{task.capitalize()}, on {found.items}", 3)
            yield from words.table(HEADER, [row(found, name, task) for name in present(found)])
        yield doc.Details("Each lesion", list(each_lesion(found)))
        if result.second:
            yield doc.Details("The second family", list(whole(result.second)))
        yield doc.Details("Dev items, with problems alone resampled", list(whole(dev)))
    if (shown := result.shown).table:
        yield doc.Details(f"Accuracy by stratum, on {shown.items}", [strata(shown)])
        yield doc.Details(f"Facts clustered by fact, on {shown.items}", list(by_fact(shown)))
        yield doc.Details(f"meta-d′/d′, on {shown.items}", list(meta_d(shown)))


def counts(result: Result) -> str:
    dev = f"Dev measured {words.count(result['development']['rows'], 'row')}"
    row = "A row is one text in one branch under one condition."
    if result["stopped_at"]:
        return f"{dev}, and no held-out row exists. {row}"
    audit = result["audit"]
    return (
        f"{dev}. The evaluation measured {audit['rows']:,}, from {audit['items']:,} scored items "
        f"and {audit['support_items']} support items. {row}"
    )


def present(found: Analysis) -> list[str]:
    return [name for name in CONDITIONS if name in found.table]


def row(found: Analysis, condition: str, task: str) -> list[doc.Text]:
    own = found.table[condition][task]
    cells: dict[str, doc.Text] = {key: found.cell(condition, task, key).cell for key in COLUMNS}
    if 0 < own["auroc_members"] < own["members"]:
        cells["auroc"] = (
            *doc.spans(cells["auroc"]),
            f" ({own['auroc_members']} of {own['members']})",
        )
    n = str(own["n"]) if condition == "healthy" else f"{own['n']} × {own['members']}"
    return [CONDITIONS[condition], n, *cells.values()]


def whole(found: Analysis) -> Iterator[doc.Block]:
    rows = [[task, *row(found, name, task)] for task in found.tasks for name in present(found)]
    yield from words.table(["Task", *HEADER], rows)


def each_lesion(found: Analysis) -> Iterator[doc.Block]:
    def cells(task: str, k: int) -> Sequence[doc.Text]:
        own = {key: v[k] for key, v in found.table["targeted"][task]["per_member"].items()}
        broken = own["mass"] < found.protocol["r1"]["min_mass"]
        return [
            number(own["accuracy_drop"]),
            words.point(own["confidence_drop"], broken or found.unreliable(["healthy"], [task])),
            number(own["mass"]),
            words.point(own["auroc"], broken),
            words.point(own["brier"], broken),
        ]

    yield from words.table(
        [
            "Task",
            "Lesion",
            "Accuracy drop",
            "Confidence drop",
            "Label mass",
            "AUROC",
            "Brier score",
        ],
        [
            [task, str(k + 1), *cells(task, k)]
            for task in found.tasks
            for k in range(found.figures["lesions"])
        ],
    )


def strata(found: Analysis) -> doc.Table:
    def accuracy(condition: str, task: str, stratum: str) -> str:
        if condition not in found.table:
            return NOT_EVALUATED
        return number(found.table[condition][task]["by_stratum"][stratum]["accuracy"])

    names = ("healthy", "targeted", "repaired", "random_heads", "random_neurons")
    return doc.Table(
        ["Task", "Stratum", "Items", *(CONDITIONS[name].capitalize() for name in names)],
        [
            [task, stratum, str(own["n"]), *(accuracy(name, task, stratum) for name in names)]
            for task in found.tasks
            for stratum, own in found.table["healthy"][task]["by_stratum"].items()
        ],
    )


def by_fact(found: Analysis) -> Iterator[doc.Block]:
    def cell(condition: str, key: str) -> doc.Text:
        unreliable = found.cell(condition, "facts", key).unreliable
        return Estimate(found.table[condition]["facts"].get("by_fact", {}).get(key), unreliable).cell

    yield doc.Paragraph("A fact is asked in several ways, so these intervals resample whole facts.")
    yield from words.table(
        ["Condition", *COLUMNS.values()],
        [[CONDITIONS[name], *(cell(name, key) for key in COLUMNS)] for name in present(found)],
    )


def meta_d(found: Analysis) -> Iterator[doc.Block]:
    fits = {name: found.table[name]["language"]["meta_d"] for name in present(found)}
    yield doc.Paragraph(
        "It is not estimable for arithmetic and facts, which are not two-choice tasks. For "
        f"language the fit assumes {fits['healthy']['assumptions']}."
    )
    yield from words.table(
        ["Condition", "Mean meta-d′/d′", "Fits that converged", "Why there is none"],
        [
            [
                CONDITIONS[name],
                words.point(fit["ratio"], found.unreliable([name], ["language"])),
                f"{fit['members']} of {len(fit['per_member'])}",
                fit["reason"] or "",
            ]
            for name, fit in fits.items()
        ],
    )


def examples(result: Result) -> Iterator[doc.Block]:
    found, stopped = result.shown, result["stopped_at"]
    listed = result["development"]["examples"] if stopped else result["examples"]
    kind = found.items if found.table else "pilot items, which count as dev"
    yield doc.Heading("Examples")
    yield doc.Paragraph(
        f"The first {len(listed)} by id of the {kind}, "
        + ("answered by the healthy model." if stopped else "under the first split's lesion.")
    )
    unreliable = found.unreliable(["healthy" if stopped else "targeted"], [found.target])

    def cells(item: Json) -> list[doc.Text]:
        confidence = item.get("confidence")
        return [
            item["problem"],
            item["accepted"][0],
            NOT_EVALUATED if confidence is None else words.point(confidence, unreliable),
            reply(item.get("letter")),
            reply(item["answer"]),
            words.yes(item["right"]),
            reply(item.get("repaired_answer")),
        ]

    header = ["Problem", "Accepted", "Confidence", "Letter", "Answer", "Right", "After repair"]
    yield from words.table(header, map(cells, listed))


def reply(text: str | None) -> doc.Text:
    if text is None:
        return NOT_EVALUATED
    return doc.code(text) if text else "(empty)"
