"""Which components were lesioned, and how the random controls were matched to them."""

from collections import Counter
from collections.abc import Iterator

from qwen_lesion.report import Json, words
from qwen_lesion.report import document as doc
from qwen_lesion.report.result import RANDOM, Result
from qwen_lesion.report.words import number

LISTED = 16  # components of one lesion; results.json has them all


def section(result: Result) -> Iterator[doc.Block]:
    if result["gates"]["L1"]["status"] == "not_run":
        return
    yield doc.Heading("Lesions")
    if not result.lesions:
        yield doc.Paragraph("No component was eligible, so there is no lesion.")
        return
    failed = " L1 failed, so these are only the best candidates." * ("L1" in result.failed)
    yield doc.Paragraph(
        "A lesion overwrites its components with their frozen means. L3H5 is head 5 of layer 3 and "
        "L3N5 its neuron 5, counting from 0; the highest score comes first. A set that two splits "
        f"pick counts once.{failed}"
    )
    named = [(str(k), cut) for k, cut in enumerate(result.lesions, 1)]
    named += [("second family", cut) for cut in result.second_lesions]
    yield doc.Table(
        ["Lesion", "Size", "Components"],
        [
            [name, words.size(cut["family"], len(cut["components"])), components(result, cut)]
            for name, cut in named
        ],
    )


def components(result: Result, cut: Json) -> str:
    places = [result.place(cut["family"], component) for component in cut["components"]]
    kind = cut["family"][0].upper()
    listed = ", ".join(f"L{layer}{kind}{index}" for layer, index in places[:LISTED])
    if len(places) <= LISTED:
        return listed
    layer, most = Counter(layer for layer, _ in places).most_common(1)[0]
    return f"{listed} and {len(places) - LISTED} more; layer {layer} has the most, {most}"


def controls(result: Result) -> Iterator[doc.Block]:
    if not (phase := result["phases"]["controls"]):
        return
    yield doc.Heading("Random controls")
    yield doc.Paragraph(
        f"Each control is a random set, sized on dev to cost as much of {result.main.target} as "
        f"the lesions do: {phase['summary']}. Those are the matched ones. The contrast is the "
        "controls' confidence drop less the lesions' in the same task. A rank is the share of "
        "controls whose drop is below the lesions', ties counting a half."
    )
    header = ["Controls", "Task", "Their confidence drop", "Contrast", "Accuracy rank"]
    yield from words.table([*header, "Confidence rank", "Resolution"], contrasts(result))
    matching = doc.Table(
        ["Seed", "Size", "Target drop on dev", "Matched", "Coincides with another"],
        [
            [
                str(found["seed"]),
                words.size(found["cut"]["family"], len(found["cut"]["components"])),
                number(found["target_drop"]),
                words.yes(found["matched"]),
                words.yes(found["coincides"]),
            ]
            for found in phase["controls"]
        ],
    )
    yield doc.Details("Every control", [matching])


def contrasts(result: Result) -> Iterator[list[doc.Text]]:
    found = result.main
    for family in (name for name in RANDOM if name in found.figures["random"]):
        for group in ("all", "matched"):
            own = found.figures["random"][family][group]
            for task in found.tasks if own["controls"] else ():
                path = ("random", family, group, "by_task", task)
                contrast = found.figure(*path, "contrast")
                yield [
                    f"{family.removeprefix('random_')}, {group} ({own['controls']})",
                    task,
                    found.figure(*path, "confidence_drop").cell,
                    contrast.cell,
                    number(own["rank"]["accuracy"][task]),
                    words.point(own["rank"]["confidence"][task], contrast.unreliable),
                    number(own["rank_resolution"]),
                ]
