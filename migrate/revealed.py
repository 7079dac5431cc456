"""Format 2's revealed.tar, whose rows are keyed by hashes of prompts, in the words of format 3.

The items are drawn again from the secret, and each prompt is looked up. The rows after a history
are left out, as histories are now worded otherwise, and so are those of the reversed question.
"""

from dataclasses import replace

from qwen_lesion.prereg import Record, Refusal, check, holdout
from qwen_lesion.prereg.holdout import HEALTHY, Condition, Holdout
from qwen_lesion.prereg.rows import LesionSpec
from qwen_lesion.prereg.source import RowSource, RowStore
from qwen_lesion.prereg.stored import digest, parse
from qwen_lesion.prereg.study import Study


def explained(
    study: Study, files: dict[str, bytes], items_sha256: str
) -> tuple[list[Record], list[Record]]:
    """The lines of format 3's items.jsonl and rows.jsonl. The result gives `items_sha256`."""
    part = holdout.drawn(study, files["secret"].decode() if "secret" in files else None)
    if digest([item.id for item in part.support + part.items]) != items_sha256:
        raise Refusal("the items drawn now are not this result's: use the version that made it")
    source = RowSource(study.plan, RowStore(parse(files["rows.json"])))
    held = Holdout(replace(study, source=source), part, lambda sheet: source.rows(*sheet.request))

    target, few = part.of(study.protocol["target"]), holdout.undone_items(study.protocol, part)
    lesions = holdout.lesions(study)
    lesions += [Condition("second family", "second_family", cut) for cut in study.second]
    for who in [HEALTHY, *lesions]:
        held.both(who, part.items)
        if study.results["observer"]["readout_controls"]["third_person"]["usable"]:
            held.rows(who, "expert", target)
    for who in lesions:
        held.both(who.undone("sham"), few)
        held.both(who.undone("repaired"), few)
    for control in study.results["controls"]["controls"]:
        cut = LesionSpec.parse(control["cut"])
        held.both(Condition(f"random {cut.family} {control['seed']}", "random", cut), part.items)
    items = [{key: vars(item)[key] for key in check.ITEM_KEYS} for item in part.items]
    return items, list(check.lines(held))
