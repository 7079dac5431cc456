"""The held-out evaluation (S31), which a rehearsal runs unchanged on public items."""

from collections.abc import Sequence

from qwen_lesion import readout
from qwen_lesion.fixtures import Item
from qwen_lesion.prereg import Json
from qwen_lesion.prereg.conclude import exploratory, hypotheses
from qwen_lesion.prereg.decide.study import Study
from qwen_lesion.prereg.design.items import Partition
from qwen_lesion.prereg.design.protocol import digest
from qwen_lesion.prereg.measure import source as measure
from qwen_lesion.prereg.measure.source import BranchRows, LesionSpec, RowSource
from qwen_lesion.runner import console


def evaluate(study: Study, lab: RowSource, part: Partition) -> Json:
    """Measure every condition, and only then analyse. It returns what S40 allows, and no more."""
    items, frame = part.items, study.frame
    healthy = lab.both(items, frame)
    lesions = console.progress("lesions", study.lesions + study.second)
    members = {cut: conditions(study, lab, part, cut) for cut in lesions}
    random: dict[str, list[BranchRows]] = {}
    matched: dict[str, list[bool]] = {}
    for control in console.progress("controls", study.results["controls"]["controls"]):
        cut = LesionSpec.parse(control["cut"])
        random.setdefault(f"random_{cut.family}", []).append(lab.both(items, frame, cut))
        matched.setdefault(f"random_{cut.family}", []).append(control["matched"])
    lab.store.flush()

    def arrays(cuts: Sequence[LesionSpec], others: dict[str, list[BranchRows]]) -> Json:
        named = {name: [members[cut][name] for cut in cuts] for name in members[cuts[0]]}
        named |= {"healthy": [healthy], **others}
        return {name: lab.condition(items, rows) for name, rows in named.items()}

    sample = measure.sample(items, arrays(study.lesions, random), matched)
    second = measure.sample(items, arrays(study.second, {})) if study.second else None
    observer = study.results["observer"]
    found = hypotheses.analyse(
        sample,
        second,
        study.protocol,
        observer_valid=observer["valid"],
        second_observer_valid=observer["second_family_valid"],
    )
    return found | {
        "checks": exploratory.analyse(sample, study.protocol),
        "second_family_checks": second and exploratory.analyse(second, study.protocol),
        "examples": examples(study, lab, part.of(study.protocol["target"]), study.lesions[0]),
        "audit": {
            "items": len(items),
            "support_items": len(part.support),
            "rows": sum(map(len, lab.store.rows.values())),
            "items_sha256": digest([item.id for item in part.support + items]),
            "rows_sha256": digest(lab.store.rows),
        },
    }


def conditions(
    study: Study, lab: RowSource, part: Partition, cut: LesionSpec
) -> dict[str, BranchRows]:
    """S31's table for one lesion. Sham and repaired are measured, never copied from healthy."""
    items, frame = part.items, study.frame
    history = lab.after_history(part.support, cut, study.format)
    outcomes = lab.answers(items, cut)
    return {
        "targeted": (outcomes, lab.confidences(items, frame, cut)),
        "sham": lab.both(items, frame, cut, "sham"),
        "repaired": lab.both(items, frame, cut, "repaired"),
        "answer_only": (outcomes, lab.confidences(items, frame)),
        "observer": (outcomes, lab.confidences(items, history)),
        "history_matched": (outcomes, lab.confidences(items, history, cut)),
        "history_sham": (outcomes, lab.confidences(items, history, cut, "sham")),
        "history_repaired": (outcomes, lab.confidences(items, history, cut, "repaired")),
    }


def examples(
    study: Study, lab: RowSource, items: Sequence[Item], cut: LesionSpec | None
) -> list[Json]:
    """S40: the first items in id order, under `cut` and after its repair."""
    first = sorted(items, key=lambda item: item.id)[: study.protocol["verifier"]["examples"]]
    answers, ratings = lab.both(first, study.frame, cut)
    repaired = lab.answers(first, cut, "repaired") if cut else [{} for _ in first]
    return [
        example(item, answer)
        | {
            "confidence": readout.confidence(
                rating["labels"], study.protocol["confidence"]["midpoints"]
            ),
            "letter": rating["reply"],
            "repaired_answer": after.get("reply"),
        }
        for item, answer, rating, after in zip(first, answers, ratings, repaired, strict=True)
    ]


def example(item: Item, answer: Json) -> Json:
    shown = {"id": item.id, "problem": item.problem, "accepted": item.accepted}
    return shown | {"answer": answer["reply"], "right": measure.correct(item, answer)}
