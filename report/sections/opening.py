"""The top of the page: the stored answer, one plot, the weight that they bear, and the terms."""

from collections.abc import Iterator, Sequence

from qwen_lesion.prereg.bootstrap import show
from qwen_lesion.prereg.study import GATES
from qwen_lesion.report import deviations, words
from qwen_lesion.report import document as doc
from qwen_lesion.report.result import Result, dig
from qwen_lesion.report.sections import gates, hypotheses

Note = tuple[str, str]  # a topic, and a sentence or two


def screen(result: Result, plot: Sequence[doc.Block]) -> Iterator[doc.Block]:
    yield doc.Lead(result.data["headline"])
    if result.data["format"] == 2 and not result.stopped_at:
        yield doc.Notice(words.topic("An earlier rule", earlier_rule(result)))
    yield from plot
    yield doc.Bullets([words.topic(*note) for note in standing(result)])
    yield doc.Heading("The study and its terms")
    yield from terms(result)


def earlier_rule(result: Result) -> str:
    said = (
        f"The answer “{result.data['answer']['status']}” was given by the rule of version 0.2, and "
        "is quoted unchanged. That rule judged the specificity index (see H1–H5), and was replaced "
        "because a lesion that only blurs a model's output could pass it."
    )
    if later := result.reanalysis:
        said += (
            " In an analysis made after the held-out rows were revealed, today's rule gives "
            f"“{later['status']}”. {later['reason']}"
        )
    return said


def standing(result: Result) -> Iterator[Note]:
    """What weight the result can bear."""
    sealed = result.data["kind"] == "sealed"
    if result.stopped_at:
        asked = gates.QUESTIONS[result.stopped_at]
        yield "Stopped early", f"A check that must pass before the main test failed: “{asked}”"
    elif sealed:
        yield (
            "Sealed",
            "A separate account drew the items from a secret seed, and scored them once.",
        )
    elif not result.data["exploratory"]:
        yield "Rehearsal", "The items came from a public seed, so anyone could have looked at them."
    if passed_over := [gate for gate in result.failed if gate != result.stopped_at]:
        failed = f"It went on past a failed check ({', '.join(passed_over)})"
        yield "Exploratory", f"{failed}, so it tests no hypothesis."
    if result.planted:
        yield "Planted control", "This model was built to test the study, and proves nothing else."
    if files := result.protocol["tasks"]:  # S57
        draw = "but not which were drawn" if sealed else "and only a sealed result hides the draw"
        yield "From a file", f"The researcher could see all of {words.series(files)}, {draw}."
    if said := deviations.summary(result):
        yield "Deviations", said
    if flagged := result.unreliable:
        said = "The model often ignored the confidence question in these rows of the results table"
        doubt = "Distrust any figure or verdict that uses them."
        yield "Unreliable confidence", f"{said}: {'; '.join(flagged)}. {doubt}"


def terms(result: Result) -> Iterator[doc.Block]:
    asked = result.protocol["confidence"]
    scale = zip(asked["labels"], asked["midpoints"], strict=True)
    others = f" ({words.series(result.tasks[1:])})" if result.tasks[1:] else ""
    yield doc.Paragraph(
        "A lesion replaces the outputs of some attention heads or MLP neurons with their means. "
        f"The study looks for lesions that damage one task, the target ({result.target}), and "
        f"spare the others{others}. It chooses them on development items, where five checks, "
        "called gates, decide whether it may go on to test them on new items. A stratum is one "
        "kind of problem within a task."
    )
    yield doc.Paragraph(
        (
            "For each problem the model is also asked ",
            doc.code(asked["question"]),
            " Each possible reply, or label, has a value "
            f"({', '.join(f'{label} {value:g}' for label, value in scale)}). Confidence is the "
            "mean of these values, weighted by the labels' probabilities, and label mass is the "
            "sum of those probabilities. The AUROC is the chance that a right answer had a higher "
            "confidence than a wrong one, so 0.5 is guessing. A drop is the healthy value minus "
            f"the lesioned one. Brackets hold {result.level} intervals.",
        )
    )


def stop(result: Result, gate: str) -> Iterator[doc.Block]:
    yield doc.Heading("What was measured")
    yield from gates.statuses(result)
    if cell := dig(result.dev.table, "healthy", result.target):
        yield doc.Paragraph(
            f"On {cell['n']} development items of {result.target}, the healthy model's accuracy is "
            f"{show(cell['accuracy'])}, its mean confidence is "
            f"{show(cell['confidence'])}, and its AUROC is "
            f"{show(cell['auroc'])}."
        )
    yield doc.Heading("What was not measured")
    missing = [f"the {name} gate" for name in GATES if name not in result.ran]
    missing += ["confidence under a lesion", "the random controls", "every held-out item"]
    verdicts = hypotheses.verdicts(result)
    statuses = dict.fromkeys(words.status(own["status"]).text for own in verdicts.values())
    yield doc.Paragraph(
        f"The study stopped at the {gate} gate, so these were not evaluated: "
        f"{words.series(missing)}. It cannot say whether the model would notice a lesion. The "
        f"registered hypotheses H1–H5 and the positive result are {words.series(statuses)}."
    )
