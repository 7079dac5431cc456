"""Checks that take nothing on trust: decisions are made again, and rows are measured again."""

import json
import math
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.prereg.decide import controls, gates, phases, selection
from qwen_lesion.prereg.decide.study import DEV_PHASES, Study
from qwen_lesion.prereg.design import protocol
from qwen_lesion.prereg.design.protocol import canonical, digest
from qwen_lesion.prereg.measure.source import Measure, RowSource
from qwen_lesion.prereg.seal import bundle
from qwen_lesion.prereg.seal.bundle import Bundle
from qwen_lesion.runner.journal import RowStore

# The phases that are pure functions of rows. The others need weights, gradients or states.
DECISIONS: dict[str, Callable[[Study], Json]] = {
    "pilot": gates.pilot,
    "r1": gates.r1,
    "r2": gates.r2,
    "l1": selection.l1,
    "l2": gates.l2,
    "controls": controls.controls,
    "observer": phases.observer,
}


def check(path: Path) -> tuple[Bundle, Study]:
    """A bundle and its study, if its code is this code and its evidence bears out its decisions."""
    found = bundle.read(path)
    if changed := bundle.differing(found.code, bundle.hashes(bundle.audited())):
        raise Refusal(
            f"the bundle differs from this copy in {changed}. {bundle.own_verifier(path)}"
        )
    try:
        study, corrections = found.study(), found.json("seal")["corrections"]
        record = study.results["register"]
        for claim, holds in {
            "protocol": protocol.resolve(study.protocol) == study.protocol,
            "protocol hash": record["protocol_sha256"] == digest(study.protocol),
            "code hash": [record, *corrections][-1]["code_sha256"] == digest(found.code),
            "count of corrections": all(
                count <= study.protocol["corrections"]["per_phase"]
                for count in Counter(correction["phase"] for correction in corrections).values()
            ),
            "order of phases": study.results.keys() == set(DEV_PHASES[: len(study.results)]),
            "end": study.complete or study.failed[-1:] == [DEV_PHASES[len(study.results) - 1]],
            "dev hashes": found.json("dev_hashes")["problems"] == sorted(study.public.hashes),
            "ranking": all(map(ranked, rankings(study))),
        }.items():
            if not holds:
                raise Refusal(f"the bundle's {claim} does not agree with the rest of it")
        decide_again(study)
        if study.complete:
            found.means(study)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise Refusal(f"the bundle's evidence is malformed ({error!r}): freeze it again") from None
    return found, study


def rankings(study: Study) -> list[Json]:
    splits = study.results.get("rank", {}).get("splits", [])
    return [ranking for split in splits for ranking in split.values()]


def ranked(ranking: Json) -> bool:
    """S20: best first, and all eligible."""
    scores = ranking["scores"]
    return scores == sorted(scores, reverse=True) and all(x > 0 for x in scores + ranking["target"])


def decide_again(study: Study) -> None:
    """Run the finished phases on their stored rows. Each must come to its recorded result."""
    for name, decide in DECISIONS.items():
        if name in study.results and not same(
            json.loads(canonical(decide(study))), study.results[name]
        ):
            raise Refusal(f"the rows do not give the recorded result of phase {name}")


def same(first: Any, second: Any) -> bool:
    """Equal JSON, but for the last digits of floats, which differ among builds of numpy."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-9)
    return bool(first == second)


def replay_exactly(study: Study, measure: Measure) -> None:
    """S25: corrected code must give the kept phases' decisions, and a sample of their rows."""
    decide_again(study)
    asked, fresh = list(study.lab.asked.items()), RowSource(study.protocol, RowStore(), measure)
    for ask, texts in asked[:8] + asked[8 :: len(asked) // 24 + 1]:
        some = dict(islice(texts.items(), 0, None, len(texts) // 6 + 1))
        if fresh.rows(ask, some) != study.lab.rows(ask, some):
            raise Refusal(f"the rows of {ask.name} come out differently")


def replay_closely(study: Study, measure: Measure) -> Json:
    """Measure some dev rows again, healthy and lesioned. Another device may round differently."""
    rule, dev = study.protocol["verifier"], study.dev.items
    items = dev[:: max(1, len(dev) // rule["replay_items"])][: rule["replay_items"]]
    labs, agreement, difference = (
        (study.lab, RowSource(study.protocol, RowStore(), measure)),
        1.0,
        0.0,
    )
    for cut in [None, *study.lesions]:
        members = [lab.both(items, study.frame, cut) for lab in labs]
        old, new = study.lab.condition(items, members).correct
        agreement = min(agreement, float(np.mean(old == new)))
        old, new = np.array([[row["labels"] for row in ratings] for _, ratings in members])
        difference = max(difference, float(np.abs(old - new).mean()))
    if agreement < rule["replay_min_agreement"] or difference > rule["replay_tolerance"]:
        raise Refusal(
            f"this device does not reproduce the dev rows: {agreement:.2f} of the answers score "
            f"alike (needs ≥ {rule['replay_min_agreement']}), and the probabilities differ by "
            f"{difference:.4f} (needs ≤ {rule['replay_tolerance']})"
        )
    return {"agreement": agreement, "difference": difference}
