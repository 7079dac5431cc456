"""The answer in plain words: what was found, how sure it is, and what weight it can bear."""

from collections.abc import Iterator

from qwen_lesion.report import Json, evidence, words
from qwen_lesion.report import document as doc
from qwen_lesion.report.result import MATCHED, Analysis, Result

FAILURES = {
    "pilot": "the healthy model was too weak or too strong at every kind of arithmetic problem",
    "R1": "the healthy model did not put enough probability on the letters that it was asked for",
    "R2": "the healthy model's confidence did not meet the bar for predicting its right answers",
    "L1": "not every split found a lesion that removes the skill and spares the rest",
    "L2": "a sham or a repair did not give back the healthy model, which is a bug in the code",
}
POSITIVE = {
    "confirmed": "This is the registered positive result, and the second family confirms it.",
    "unconfirmed": "This is the registered positive result, but no second family confirms it.",
    "not_found": "The registered positive result, which needs both specific tracking and this "
    "margin above 0, was not found.",
}
THRESHOLDS = (
    "pilot.m",
    "r1.min",
    "r2.",
    "l1.",
    "l2.",
    "history.min",
    "hypotheses.",
    "controls.tol",
)


def section(result: Result, coverage: Json | None) -> Iterator[doc.Block]:
    yield doc.Heading("Answer")
    yield doc.Paragraph(doc.strong(headline(result)))
    yield doc.Notice(standing(result))
    if result.planted:
        control = "This tiny model was trained to behave in a known way, to test the study. It is "
        yield doc.Notice(
            (doc.strong("Planted control."), f" {control}no evidence about real models.")
        )
    yield from warning(result)
    found = stop(result) if result["stopped_at"] else findings(result, coverage)
    yield doc.Bullets([(doc.strong(f"{topic}."), f" {text}") for topic, text in found])


def headline(result: Result) -> str:
    if gate := result["stopped_at"]:
        return f"No answer: the study stopped at the {gate} gate, because {FAILURES[gate]}."
    found, target = result.main, result.main.target
    index = found.metric("specificity_index")
    loss = [found.figure("specificity", key) for key in ("denominator", "target_accuracy_drop")]
    if index.figure is None or any(part.side <= 0 for part in loss):
        return f"No answer: the lesions caused no clear, selective loss in {target} to track."
    if index.unreliable:
        return "No reliable answer: the confidence readout broke, so the figures are unreliable."
    share = index.figure["estimate"]
    fell = index.side > 0 and found.figure("specificity", "target_confidence_drop").side > 0
    yes, no = ("Tentatively yes", "Tentatively no") if result["exploratory"] else ("Yes", "No")
    if fell and share >= found.protocol["hypotheses"]["index"]:
        return (
            f"{yes}: the lesions cost accuracy in {target}, and confidence fell specifically there."
        )
    if result["hypotheses"]["H1"]["status"] == "supported":
        if fell:
            return (
                f"{no}, by the registered test: confidence fell by only {share:.1%} of the "
                f"selective loss of accuracy in {target}."
            )
        return f"{no}: the lesions cost accuracy in {target}, and confidence did not single it out."
    return "Inconclusive: the figures show neither specific tracking nor its absence."


def standing(result: Result) -> doc.Text:
    passed_over = [gate for gate in result.failed if gate != result["stopped_at"]]
    causes = "; ".join(f"{gate}: {FAILURES[gate]}" for gate in passed_over)
    went_on = f"The run went on past {words.count(len(passed_over), 'failed gate')} ({causes})."
    if result["stopped_at"]:
        stopped = (
            " A failed gate ends the study, and that is its result. No held-out item was drawn, "
            "H1–H5 are untested, and every figure, plot and example here is from dev items."
        )
        extra = (" ", doc.strong("Exploratory."), f" {went_on}") if result["exploratory"] else ()
        return doc.strong("Gate stop."), stopped, *extra
    if result["exploratory"]:
        return doc.strong("Exploratory."), (
            f" {went_on} The figures are from a rehearsal on public items. They test no registered "
            "hypothesis, and can never be sealed."
        )
    if result["kind"] == "sealed":
        return doc.strong("Sealed."), (
            " Every gate passed. The verifier then drew held-out items from a secret seed, "
            "committed to in advance, and scored them once."
        )
    return doc.strong("Rehearsal."), (
        " Every gate passed, but the figures are from items drawn on a public seed, which anyone "
        "could have looked at. This is not the sealed result."
    )


def warning(result: Result) -> Iterator[doc.Block]:
    """A broken readout must never pass for awareness."""
    found, second = result.shown, result.second
    broken = {
        words.CONDITIONS[name]: min(found.masses([name], found.tasks))
        for name in words.CONDITIONS
        if found.unreliable([name], found.tasks) and name not in MATCHED
    }
    if second and second.unreliable(own := sorted(second.table.keys() - {"healthy"}), second.tasks):
        broken["second family"] = min(second.masses(own, second.tasks))
    if broken:
        yield doc.Notice(
            (
                doc.strong("Unreliable readout."),
                f" Label mass, the probability that the model gives to the letters A–E, is under "
                f"{found.protocol['r1']['min_mass']:.2f} for at least one task or lesion in: "
                f"{', '.join(broken)} (lowest {min(broken.values()):.3f}). Figures that rest on "
                f"such a confidence are marked unreliable, or {doc.MARK}.",
            )
        )


def stop(result: Result) -> Iterator[tuple[str, str]]:
    gate, dev = result["stopped_at"], result.dev
    doubt = " (unreliable)" if gate == "R2" and dev.unreliable(["healthy"], [dev.target]) else ""
    summary = result["gates"][gate]["summary"]
    yield "What failed", f"{summary[0].upper()}{summary[1:]}{doubt}."
    if dev.table:
        accuracy, confidence, auroc = (
            dev.cell("healthy", dev.target, key) for key in ("accuracy", "confidence", "auroc")
        )
        yield (
            "The healthy model",
            f"On {dev.table['healthy'][dev.target]['n']} dev items of {dev.target}, accuracy is "
            f"{accuracy} and mean confidence {confidence}. The AUROC of confidence for right "
            f"answers is {auroc}, where 0.5 is chance. Brackets hold {level(dev)} intervals.",
        )
    yield "What this does not show", "Whether the model's confidence would track a lesion."
    yield from departures(result)


def findings(result: Result, coverage: Json | None) -> Iterator[tuple[str, str]]:
    found = result.main
    sizes = dict.fromkeys(words.size(c["family"], len(c["components"])) for c in result.lesions)
    lesions = f"{words.count(len(result.lesions), 'lesion')} (of {words.series(sizes, 'or')})"
    yield "Skill", f"Under {lesions}, {change(found, 'accuracy')}{misshapen(found)}"
    yield (
        "Confidence",
        f"Asked before answering, {change(found, 'confidence')} The specificity index is "
        f"{found.metric('specificity_index')}. At 0 confidence ignores the selective loss, and "
        "at 1 it falls by as much.",
    )
    awareness, observer = found.metric("awareness_margin"), found.metric("observer_margin")
    yield (
        "Item by item",
        compared(awareness, "the healthy one", "awareness margin")
        + f" A probe of its last layer tells lesioned from healthy with an AUROC of "
        f"{found.metric('probe_auroc')}.",
    )
    positive = POSITIVE.get(result["positive_result"]["status"], "")
    if positive and evidence.positive_unreliable(result):
        positive += " That verdict is unreliable."
    rival = "a healthy copy, once both have read its earlier answers"
    yield (
        "Against an observer",
        f"{compared(observer, rival, 'observer margin')} {positive}".strip(),
    )
    yield "How sure", certainty(found, coverage)
    yield from departures(result)


def change(found: Analysis, kind: str) -> str:
    before, after = (
        found.table[c][found.target][kind]["estimate"] for c in ("healthy", "targeted")
    )
    own, others = (
        found.figure("specificity", f"{s}_{kind}_drop") for s in ("target", "off_target")
    )
    return (
        f"{kind} in {found.target} went from {before:.3f} to {after:.3f}, a drop of {own}. "
        f"In {words.series(found.tasks[1:])} the drop was {others}."
    )


def misshapen(found: Analysis) -> str:
    """A caution, if most of the loss is replies that never gave an answer in the right form."""

    def shares(condition: str) -> tuple[float, float]:
        counts = found.checks["conditions"][condition][found.target]["answers"]
        total = sum(counts.values())
        return 1 - counts["right"] / total, (counts["malformed"] + counts["unfinished"]) / total

    lost, broken = (b - a for a, b in zip(shares("healthy"), shares("targeted"), strict=True))
    if not 0 < lost < 2 * broken:
        return ""
    return (
        " Most of the loss is malformed or unfinished replies, so the lesions may have broken the "
        "format rather than the skill."
    )


def compared(margin: words.Estimate, rival: str, name: str) -> str:
    if margin.absent == "invalid":
        return f"The {name} is invalid: on dev items the readout broke after a history."
    if margin.unreliable or not margin.bounded:
        return f"The {name} is {margin}, so nothing follows from it."
    how = {1: "beats", 0: "cannot be told from", -1: "does worse than"}[margin.side]
    return (
        f"At predicting which of its answers are right, the lesioned model {how} {rival} "
        f"({name} {margin})."
    )


def certainty(found: Analysis, coverage: Json | None) -> str:
    text = (
        f"Brackets hold {level(found)} bootstrap intervals over "
        f"{words.count(found.table['healthy'][found.target]['n'], 'item')} a task and "
        f"{words.count(found.figures['lesions'], 'lesion')}."
    )
    if found.figures["lesions"] == 1:
        text += " With one lesion, they leave out how much lesions vary."
    index = found.widened("specificity", "index")
    if found.metric("specificity_index").figure and index.bounded:
        text += f" Widened for having few lesions (exploratory), the index is {index}."
    if coverage is None:
        return text
    shares = [share for metric in coverage["metrics"].values() for share in metric["registered"]]
    return (
        f"{text} In simulations at the registered size, the registered intervals held the "
        f"truth {min(shares):.0%} to {max(shares):.0%} of the time."
    )


def departures(result: Result) -> Iterator[tuple[str, str]]:
    keys = [found["key"] for found in result["deviations"]]
    said = []
    if keys:
        moved = [key for key in keys if key.startswith(THRESHOLDS)]
        which = f"thresholds among them ({', '.join(moved)})" if moved else "none a threshold"
        said += [
            f"It differs from the registered one in {words.count(len(keys), 'value')}, {which}."
        ]
    if made := len(result["corrections"]):
        said += [f"The code had {words.count(made, 'recorded correction')} during the run."]
    if said:
        yield "Protocol", " ".join(said)


def level(found: Analysis) -> str:
    return f"{100 * found.protocol['bootstrap']['level']:g}%"
