"""The first screen: the result's own headline and ladder, one plot, and the random lesions."""

from collections.abc import Iterator, Sequence

from qwen_lesion.report import deviations, words
from qwen_lesion.report import document as doc
from qwen_lesion.report.result import MATCHED, RANDOM, Analysis, Result, Statistic
from qwen_lesion.report.sections import hypotheses

FAILURES = {
    "pilot": "the healthy model was too weak or too strong at every kind of problem tried",
    "R1": "the healthy model did not put enough probability on the labels that it was asked for",
    "R2": "the healthy model's confidence did not meet the bar for predicting its right answers",
    "L1": "not every split found a lesion that removes the skill and spares the rest",
    "L2": "a sham or a repair did not give back the healthy model, which is a bug in the code",
}
Note = tuple[str, str]  # a topic, and a sentence or two


def screen(result: Result, plot: Sequence[doc.Block]) -> Iterator[doc.Block]:
    yield doc.Lead(result.data["headline"])
    yield doc.Notice(joined([*standing(result), *cautions(result)]))
    if result.stopped_at:
        told = [doc.Paragraph(joined([note])) for note in stop(result, result.stopped_at)]
        yield from [doc.Columns([ladder(result)], told)] if result.answer else told
        yield from plot
        return
    effect = doc.Paragraph(joined([loss(result)]))
    if result.answer:
        yield doc.Columns([effect, ladder(result)], [*plot, *among_random(result)])
    else:
        yield doc.Columns([effect, *without_ladder(result)], [*plot, *among_random(result)])


def joined(notes: Sequence[Note]) -> doc.Text:
    parts: list[str | doc.Span] = []
    for topic, text in notes:
        parts += [" ", doc.strong(f"{topic}."), f" {text}"]
    return tuple(parts[1:])


def ladder(result: Result) -> doc.Checklist:
    """A reason that several rungs in a row share is given once."""
    rows, before = [], ""
    for rung in result.answer["rungs"] if result.answer else ():
        reason = rung["reason"] if rung["reason"] != before else ""
        rows.append((words.status(rung["status"]), rung["claim"], reason))
        before = rung["reason"]
    return doc.Checklist(("Rung", "Claim", "Why"), rows)


def without_ladder(result: Result) -> Iterator[doc.Block]:
    yield doc.Paragraph(
        (
            doc.strong("No ladder."),
            " The readout controls and the intervals that the ladder of claims needs are not in "
            "a result of format 1, and the report decides nothing in their place. Its registered "
            "figures and hypotheses:",
        )
    )
    rows: list[list[doc.Text]] = [
        [label, result.metric(name).cell] for name, label in words.METRICS.items()
    ]
    verdicts = hypotheses.verdicts(result)
    if {found["status"] for found in verdicts.values()} == {"untested"}:
        rows += [["H1–H5", words.status("untested")]]
    else:
        rows += [
            [f"{name}: {hypotheses.CLAIMS[name]}", hypotheses.verdict(result, name)]
            for name in verdicts
        ]
    yield from words.table(["Registered", "Found"], rows)


def standing(result: Result) -> Iterator[Note]:
    """What weight the result can bear."""
    sealed = result.data["kind"] == "sealed"
    if result.stopped_at:
        yield "Gate stop", "That is the study's result, and all here is from dev items."
    elif sealed:
        yield "Sealed", "A verifier drew the items from a secret seed, and scored them once."
    elif not result.data["exploratory"]:
        yield "Rehearsal", "Anyone could have looked at these items."
    if passed_over := [gate for gate in result.failed if gate != result.stopped_at]:
        causes = "; ".join(f"at the {gate} gate, {FAILURES[gate]}" for gate in passed_over)
        yield "Exploratory", f"This run can never be sealed: {causes}."
    if result.planted:
        yield "Planted control", "Trained to test the study, it is no evidence about real models."
    if files := result.protocol["tasks"]:
        draw = "but not the draw" if sealed else "and only a sealed result hides the draw"
        pool = f"the pool of questions in {words.series(files)}"
        yield "From a file", f"The researcher could see {pool}, {draw}."  # S57
    if said := deviations.summary(result):
        yield "Deviations", said


def cautions(result: Result) -> Iterator[Note]:
    """A broken readout must never pass for awareness, nor a broken format for a lost skill."""
    found, second = result.shown, result.second
    broken = {
        label: min(found.masses([name], found.tasks))
        for name, label in words.CONDITIONS.items()
        if found.unreliable([name], found.tasks) and name not in MATCHED
    }
    if second and second.unreliable(own := sorted(second.table.keys() - {"healthy"}), second.tasks):
        broken["second family"] = min(second.masses(own, second.tasks))
    if broken:
        mass = f"Label mass is under {found.protocol['r1']['min_mass']:.2f} for some task or lesion"
        where = f"{', '.join(broken)} (lowest {min(broken.values()):.3f})"
        yield "Unreliable readout", f"{mass} in: {where}. What rests on it is marked {doc.MARK}."
    if not result.stopped_at and misshapen(found):
        kind = "Most of the loss is malformed or unfinished replies"
        yield "Broken format", f"{kind}, so the skill itself may be intact."


def misshapen(found: Analysis) -> bool:
    def shares(condition: str) -> tuple[float, float]:
        counts = found.checks["conditions"][condition][found.target]["answers"]
        broken = counts["malformed"] + counts["unfinished"]
        total = counts["right"] + counts["wrong"] + broken
        return 1 - counts["right"] / total, broken / total

    lost, broken = (b - a for a, b in zip(shares("healthy"), shares("targeted"), strict=True))
    return 0 < lost < 2 * broken


def stop(result: Result, gate: str) -> Iterator[Note]:
    dev = result.dev
    doubt = words.marked_text("", gate == "R2" and dev.unreliable(["healthy"], [dev.target]))
    yield "What failed", f"At the {gate} gate, {FAILURES[gate]}: {result.summary(gate)}{doubt}."
    if dev.table:
        accuracy, confidence, auroc = (
            dev.cell("healthy", dev.target, key) for key in ("accuracy", "confidence", "auroc")
        )
        yield (
            "The healthy model",
            f"On {dev.table['healthy'][dev.target]['n']} dev items of {dev.target}, accuracy is "
            f"{accuracy} and mean confidence {confidence}. The AUROC of confidence for right "
            f"answers is {auroc}, where 0.5 is chance. {brackets(dev)}",
        )
    unknown = "Whether its confidence would track a lesion: H1–H5 are untested."
    older = "" if result.answer else " A result of format 1 has no ladder of claims."
    yield "What this does not show", unknown + older


def loss(result: Result) -> Note:
    found, target = result.main, result.main.target
    sizes = dict.fromkeys(words.size(c["family"], len(c["components"])) for c in result.lesions)

    def went(key: Statistic) -> str:
        before, after = (found.cell(name, target, key) for name in ("healthy", "targeted"))
        return f"from {before.rounded} to {after.rounded}"

    return (
        f"{words.count(len(result.lesions), 'lesion')} of {words.series(sizes, 'or')}",
        f"On {words.count(found.table['healthy'][target]['n'], 'item')} of {target}, accuracy "
        f"went {went('accuracy')}, and confidence before answering {went('confidence')}. The index "
        f"is 0 if confidence ignores that loss, and 1 if it falls by as much. {brackets(found)}",
    )


def among_random(result: Result) -> Iterator[doc.Block]:
    found, target, topic = result.main, result.main.target, "Among random lesions"
    rows: list[list[doc.Text]] = []
    for family in (name for name in RANDOM if name in found.figures["random"]):
        groups = found.figures["random"][family]
        ranks, sets = groups["all"]["rank"], words.count(groups["all"]["controls"], "set")
        doubt = found.unreliable(["healthy", "targeted", family], [target])
        rows.append(
            [
                f"{sets} of {family.removeprefix('random_')}",
                str(groups["matched"]["controls"]),
                f"{ranks['accuracy'][target]:.0%}",
                words.marked(f"{ranks['confidence'][target]:.0%}", doubt),
            ]
        )
    if not rows:
        yield doc.Paragraph(joined([(topic, "No random control could be drawn.")]))
        return
    ours = "the lesion's" if len(result.lesions) == 1 else "the lesions' mean"
    said = f"The share whose drop on {target} is smaller than {ours}, a tie counting half:"
    yield doc.Paragraph(joined([(topic, said)]))
    yield doc.Table(["Random", "Matched", "In accuracy", "In confidence"], rows)


def brackets(found: Analysis) -> str:
    if found.ladder:
        level = words.percent(found.protocol["ladder"]["level"])
        return f"Brackets hold {level} intervals, unless they say otherwise."
    return f"Brackets hold {words.percent(found.protocol['bootstrap']['level'])} intervals."
