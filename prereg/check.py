"""Published files -> every decision, figure and verdict again, by the code that made them.

It also gives the files of revealed.tar, whose rows say what they are (S55).
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from qwen_lesion.prereg import Record, Refusal, controls, gates, holdout, lesions, observer, results
from qwen_lesion.prereg.holdout import Holdout, Sheet
from qwen_lesion.prereg.rows import Row
from qwen_lesion.prereg.source import RowSource
from qwen_lesion.prereg.stored import canonical, difference, parse, pretty, sha256
from qwen_lesion.prereg.study import Study

# What follows from dev rows alone. Rankings and the probe need weights, gradients or states.
GATES = (gates.pilot, gates.r1, gates.r2, lesions.l1, gates.l2)
DECISIONS = (*GATES, controls.controls, observer.observer)
ITEM_KEYS = ("id", "task", "stratum", "cluster", "problem", "question", "accepted")


def decisions(study: Study) -> None:
    """Make the finished phases' decisions again. Rows that none of them needs do no harm."""
    for decide in (own for own in DECISIONS if own.__name__ in study.results):
        name = decide.__name__
        if place := difference(decide(study.during(name)), study.results[name]):
            raise Refusal(f"the rows do not give the result of phase {name}, at {place:.80}")


def lines(held: Holdout) -> Iterator[Record]:
    """rows.jsonl: each row, with its condition, its item and what was asked."""
    for sheet, rows in held.sheets:
        common = {"condition": sheet.who.name, "role": sheet.who.role, "ask": sheet.ask}
        common |= {"history": sheet.after.name} if sheet.after else {}
        for item, row in zip(sheet.items, rows, strict=True):
            line: Record = {**common, "task": item.task, "item": item.id, "reply": row["reply"]}
            if sheet.request.asked.branch == "answer":
                line["right"] = held.study.source.correct(item, row)
                line["finished"], extra = bool(row["finished"]), "quoted"
            else:
                line["label_probabilities"], extra = row["labels"], "probe"
            yield line | {extra: row[extra]} if extra in row else line


def legend(held: Holdout, secret: str | None, bundles: list[str], bits: str) -> dict[str, bytes]:
    """All files but the rows. `bits` tells the kind of device that measured them."""
    protocol, conditions = held.study.protocol, [sheet.who for sheet, _ in held.sheets]
    about = {
        "target": protocol["target"],
        "labels": protocol["confidence"]["labels"],
        "values": protocol["confidence"]["midpoints"],
        "dtype": protocol["model"]["dtype"],
        "bits": bits,
        "conditions": {own.name: own.cut and own.cut.stored() for own in conditions},
    }
    items = ({k: vars(item)[k] for k in ITEM_KEYS} for item in held.part.items + held.part.support)
    files = {"study.json": pretty(about), "bundles.json": canonical(bundles)}
    files["items.jsonl"] = b"".join(canonical(item) + b"\n" for item in items)
    return files if secret is None else files | {"secret": secret.encode()}


def audited(found: Record, files: dict[str, bytes]) -> Record:
    """S40: a sealed result names all the bundles that its secret was used for."""
    audit = found["audit"] | {"rows_sha256": sha256(files["rows.jsonl"])}
    audit["bits"] = parse(files["study.json"])["bits"]
    sealed = {"bundles": parse(files["bundles.json"])} if "secret" in files else {}
    return found | {"audit": audit | sealed}


def measure(
    study: Study, source: RowSource, secret: str | None, bundles: list[str], bits: str
) -> tuple[Record, dict[str, bytes]]:
    """The evaluation of the secret's items, or else of the rehearsal's, and its revealed files."""
    part = holdout.drawn(study, secret)
    held = Holdout(replace(study, source=source), part, lambda sheet: source.rows(*sheet.request))
    found, files = results.evaluate(held), legend(held, secret, bundles, bits)
    files["rows.jsonl"] = b"".join(canonical(line) + b"\n" for line in lines(held))
    return audited(found, files), files


def recompute(study: Study, files: dict[str, bytes]) -> tuple[Record, Holdout]:
    """Draw the items again, score the replies again, and analyse them, with no model."""
    secret = files["secret"].decode() if "secret" in files else None
    given = parse(b"[%b]" % files["rows.jsonl"].rstrip().replace(b"\n", b","))
    unread = iter(given)

    def fill(sheet: Sheet) -> list[Row]:
        own = islice(unread, len(sheet.items))
        return [line | {"labels": line.get("label_probabilities")} for line in own]

    found = results.evaluate(held := Holdout(study, holdout.drawn(study, secret), fill))
    again = legend(held, secret, parse(files["bundles.json"]), parse(files["study.json"])["bits"])
    if list(lines(held)) != given or again | {"rows.jsonl": files["rows.jsonl"]} != files:
        raise Refusal("the revealed rows are not those of this study's items and conditions")
    return audited(found, files), held
