"""L1: from each split's ranking to a confirmed, selective lesion (S21-S23)."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from qwen_lesion import lesion, stats
from qwen_lesion.prereg import Json
from qwen_lesion.prereg.decide.gates import exactly, verdict
from qwen_lesion.prereg.decide.study import Study
from qwen_lesion.prereg.design.items import Partition
from qwen_lesion.prereg.design.protocol import off_target
from qwen_lesion.prereg.measure.source import LesionSpec
from qwen_lesion.runner import console


def l1(study: Study) -> Json:
    """S22: every split needs a confirmed lesion."""
    seeds, rule = study.protocol["splits"]["seeds"], study.protocol["l1"]
    splits = [select(study, split) for split in console.progress("splits", range(len(seeds)))]
    chosen = [split["chosen"] for split in splits if split["chosen"]]
    lesions: dict[object, Json] = {}
    for cut in (entry["cut"] for entry in chosen):  # a set that two splits pick counts once
        lesions.setdefault((cut["family"], frozenset(cut["components"])), cut)
    confirmed = sum(split["confirmed"] for split in splits)
    listed = "; ".join(
        f"{c['family']} × {c['size']}: {c['target_drop']:.3f}, "
        f"{max(c['off_target_drops'].values()):.3f}, {c['perplexity_ratio']['estimate']:.3f}"
        for c in chosen
    )
    summary = (
        f"{confirmed} of {len(seeds)} splits confirmed a lesion (needs all). Target drop "
        f"(≥ {rule['min_target_drop']:.2f}), off-target drop (≤ {rule['max_off_target_drop']:.2f}) "
        f"and perplexity ratio (< {rule['perplexity_ratio_below']:.2f}) of each split's "
        f"{'lesion' if confirmed == len(seeds) else 'best'}: {listed or 'none was eligible'}"
    )
    return verdict(confirmed == len(seeds), summary) | {
        "splits": splits,
        "lesions": list(lesions.values()),
        **second_family(study, splits[0]),
    }


def candidates(study: Study, split: int) -> tuple[list[LesionSpec], list[Json]]:
    """S21: the grid by rising coordinate count, heads winning ties, and the unavailable sizes."""
    cuts, unavailable = [], []
    for family in lesion.FAMILIES:
        ranked = study.results["rank"]["splits"][split][family]["components"]
        for size in study.protocol["grid"][family]:
            if size <= len(ranked):
                cuts.append(LesionSpec(family, tuple(ranked[:size]), split))
            else:
                unavailable.append({"family": family, "size": size})
    width = {"heads": study.config.head_dim, "neurons": 1}
    return sorted(cuts, key=lambda c: (len(c.components) * width[c.family], c.family)), unavailable


def select(study: Study, split: int) -> Json:
    """Screen the whole grid, then confirm the smallest that passed, and then the rest in order."""
    rule = study.protocol["splits"]
    screen = study.dev.subset(rule["screen"], rule["seeds"][split])
    grid, unavailable = candidates(study, split)
    screened = {}
    for cut in console.progress("screen", grid):
        study.lab.answers(screen.items, cut)  # all tasks in one batch
        screened[cut] = attempt(study, cut, screen, whole=True)
    first = [cut for cut in grid if screened[cut]["passed"]][:1]
    tried = confirm(study, first + [cut for cut in grid if cut not in first])

    # A confirmation that stopped at the target has only its screen's word on the other bounds.
    known = {cut: screened[cut] | found for cut, found in tried.items()}
    inside = [cut for cut in known if known[cut]["inside_other_bounds"]] or list(known)
    best = max(inside, key=lambda c: (known[c]["passed"], known[c]["target_drop"]), default=None)
    return {
        "seed": rule["seeds"][split],
        "screened": list(screened.values()),
        "confirmations": list(tried.values()),
        "unavailable": unavailable,
        "confirmed": best is not None and known[best]["passed"],
        "chosen": best and known[best] | {"cut": asdict(best)},
    }


def confirm(study: Study, order: Sequence[LesionSpec]) -> dict[LesionSpec, Json]:
    """Attempts on all of dev, up to the first that passes."""
    tried = {}
    for cut in console.progress("confirm", order):
        tried[cut] = attempt(study, cut, study.dev, whole=False)
        if tried[cut]["passed"]:
            break
    return tried


def attempt(study: Study, cut: LesionSpec, part: Partition, *, whole: bool) -> Json:
    """S22's three bounds. Unless `whole`, one that misses the target bound goes no further."""
    rule = study.protocol["l1"]
    drop = study.lab.drop(part.of(study.protocol["target"]), cut)
    enough = drop >= exactly(rule["min_target_drop"])
    found = {"family": cut.family, "size": len(cut.components), "target_drop": float(drop)}
    if not (enough or whole):
        return found | {"passed": False}
    others = {task: study.lab.drop(part.of(task), cut) for task in off_target(study.protocol)}
    ratio = perplexity_ratio(study, cut)
    inside = (
        max(others.values()) <= exactly(rule["max_off_target_drop"])
        and ratio["estimate"] < rule["perplexity_ratio_below"]
    )
    return found | {
        "off_target_drops": {task: float(value) for task, value in others.items()},
        "perplexity_ratio": ratio,
        "inside_other_bounds": inside,
        "passed": enough and inside,
    }


def perplexity_ratio(study: Study, cut: LesionSpec) -> Json:
    """S9: lesioned over healthy, each averaged over all tokens; the interval redraws paragraphs."""
    healthy, lesioned, rule = (
        study.lab.fluency(),
        study.lab.fluency(cut),
        study.protocol["bootstrap"],
    )
    extra = np.array([b["loss"] - a["loss"] for a, b in zip(healthy, lesioned, strict=True)])
    tokens = np.array([row["tokens"] for row in healthy])
    weights = stats.resample([0] * len(tokens), rule["draws"], np.random.RandomState(rule["seed"]))
    ratios = np.exp((extra @ weights) / (tokens @ weights))
    return stats.interval(ratios, rule["level"], rule["max_undefined"]) or {}


def second_family(study: Study, first: Json) -> Json:
    """S23: the first split's smallest candidate of the other family that passes on all of dev."""
    grid = candidates(study, 0)[0] if first["confirmed"] else []
    tried = confirm(study, [cut for cut in grid if cut.family != first["chosen"]["family"]])
    return {
        "second_family": [asdict(cut) for cut, found in tried.items() if found["passed"]],
        "second_family_attempts": list(tried.values()),
    }
