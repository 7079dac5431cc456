"""What the answer rests on (S48–S51): each lesion's index, the readout controls, the overlap."""

from collections.abc import Iterator

from qwen_lesion.report import Json, words
from qwen_lesion.report import document as doc
from qwen_lesion.report.result import Analysis, Result, dig
from qwen_lesion.report.words import Estimate

FIGURES = {
    "Accuracy drop on the target": ("specificity", "target_accuracy_drop"),
    "Accuracy drop elsewhere": ("specificity", "off_target_accuracy_drop"),
    "Confidence drop on the target": ("specificity", "target_confidence_drop"),
    "Confidence drop elsewhere": ("specificity", "off_target_confidence_drop"),
    "Index": ("specificity", "index"),
    "AUROC within strata, lesioned": ("awareness", "targeted"),
    "The healthy model's, for the same answers": ("awareness", "answer_only"),
    "Awareness margin within strata": ("awareness", "margin"),
    "AUROC within strata after a history, lesioned": ("observer", "history_matched"),
    "The observer's, for the same answers": ("observer", "observer"),
    "Observer margin within strata": ("observer", "margin"),
}
CONTROLS = {"reversed": "Reversed scale", "third_person": "Third person"}


def section(result: Result, coverage: Json | None) -> Iterator[doc.Block]:
    if not result.main.ladder:
        return
    own = words.percent(result.protocol["ladder"]["level"])
    registered = words.percent(result.protocol["bootstrap"]["level"])
    groups = {"The lesions": result.main}
    if result.second:
        groups["The second family"] = result.second
    yield doc.Paragraph(
        "The answer is about these lesions, so its intervals hold them fixed and resample problems "
        f"(S48). They are {own} intervals; each lesion's own, and those of the other sections, are "
        f"{registered}. A rung is met only where its whole interval meets the bar: missed means "
        "not shown, rather than disproved. A figure that cannot bear a verdict leaves its rung "
        "unmeasured." + error_rate(coverage)
    )
    rows: list[list[doc.Text]] = [
        [label, *(found.figure("ladder", *path).cell for found in groups.values())]
        for label, path in FIGURES.items()
    ]
    yield from words.table(["Figure", *groups], rows)
    yield doc.Paragraph(
        "The index is the confidence drop on the target less that elsewhere, over the same "
        f"difference in accuracy. {overlap(result)}"
    )
    yield from each_lesion(result)
    yield from controls(result, groups)


def error_rate(coverage: Json | None) -> str:
    if not (measured := dig(coverage, ["answer"])):
        return ""
    return (
        " In the worst of the simulated worlds, the registered rules gave a false answer in "
        f"{measured['worst_false']:.1%} of studies (docs/validation.md)."
    )


def overlap(result: Result) -> str:
    if not (result.second and result.second.ladder):
        return "There is no second family."
    share, most = result.second.ladder["overlap"], result.protocol["ladder"]["max_overlap"]
    return (
        f"The second family's overlap with the lesions is {share:.1%} of its components, and one "
        f"that replicates may share {most:.1%} (S51)."
    )


def each_lesion(result: Result) -> Iterator[doc.Block]:
    found = result.main
    indices = found.ladder["per_lesion"] if found.ladder else []
    rows: list[list[doc.Text]] = []
    for k, (cut, index) in enumerate(zip(result.lesions, indices, strict=True)):
        masses = [found.members("targeted", task, "mass")[k] for task in found.tasks]
        doubt = (
            min(masses + found.masses(["healthy"], found.tasks)) < found.protocol["r1"]["min_mass"]
        )
        rows.append(
            [
                str(k + 1),
                words.size(cut["family"], len(cut["components"])),
                words.number(found.members("targeted", found.target, "accuracy_drop")[k]),
                words.point(found.members("targeted", found.target, "confidence_drop")[k], doubt),
                Estimate(index, doubt, absent="unstable").cell,
            ]
        )
    level = words.percent(result.protocol["bootstrap"]["level"])
    yield doc.Heading("Each lesion's own index", 3)
    header = ["Lesion", "Size", "Target accuracy drop", "Target confidence drop"]
    yield from words.table([*header, f"Index, with its {level} interval"], rows)
    widened = found.figure("widened", "specificity", "index")
    if len(rows) == 1:
        yield doc.Paragraph("One lesion cannot say what to expect of others.")
    elif widened.bounded and result.metric("specificity_index").figure:
        yield doc.Paragraph(
            f"For other such lesions, expect a mean index of {widened}: the registered {level} "
            "interval, widened for how much lesions vary (exploratory)."
        )


def controls(result: Result, groups: dict[str, Analysis]) -> Iterator[doc.Block]:
    yield doc.Heading("Readout controls", 3)
    yield doc.Paragraph(
        "Both ask about the target items again, healthy and lesioned (S50). Real confidence "
        "follows the labels' meanings, so its drop remains when the scale is reversed. A belief "
        "about oneself hardly shows in a question about an expert. A control that is not usable on "
        "dev items is not measured on any others."
    )
    phase = result.data["phases"]["observer"]
    usability: list[list[doc.Text]] = []
    for name, label in CONTROLS.items():
        found = dig(phase, ["readout_controls", name])
        wording = dig(result.protocol["confidence"], [f"{name}_question"])
        usability.append([label, wording or "(none)", words.yes(found["usable"]), found["reason"]])
    yield doc.Table(["Control", "Wording", "Usable", "Why"], usability)
    measured: list[list[doc.Text]] = [
        [label, group, *control(found, name)]
        for name, label in CONTROLS.items()
        for group, found in groups.items()
        if dig(found.ladder, [name])
    ]
    if measured:
        header = ["Control", "Under", "Confidence drop", "Share that remains", "Least label mass"]
        yield from words.table(header, measured)


def control(found: Analysis, name: str) -> list[doc.Text]:
    drop, share = (found.figure("ladder", name, part) for part in ("drop", "share"))
    if found.figure("ladder", "specificity", "target_confidence_drop").side <= 0:
        share = Estimate(None, absent="no clear drop to share")
    return [drop.cell, share.cell, words.number(dig(found.ladder, [name, "mass"]))]
