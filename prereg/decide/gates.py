"""The pilot and the gates R1, R2 and L2; L1 is in selection.py.

Each returns its status, one line of numbers against thresholds, and its evidence. A failed one
also names the best available choice, which only `--keep-going` uses.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from qwen_lesion import fixtures
from qwen_lesion.fixtures import TASKS
from qwen_lesion.prereg import Json
from qwen_lesion.prereg.conclude import estimates
from qwen_lesion.prereg.decide.study import Study
from qwen_lesion.prereg.design import items, prompts
from qwen_lesion.prereg.measure import source as measure
from qwen_lesion.prereg.measure.source import Measurement


def exactly(threshold: float) -> Fraction:
    """The decimal as it was written, so that a drop of 180/600 meets 0.30."""
    return Fraction(str(threshold))


def verdict(passed: bool, summary: str) -> Json:
    return {"status": "passed" if passed else "failed", "summary": summary}


def pilot(study: Study) -> Json:
    """S5: a stratum qualifies if its healthy accuracy lies within the band."""
    rule, drawn = study.protocol["pilot"], items.pilot(study.protocol)
    low, high = exactly(rule["min_accuracy"]), exactly(rule["max_accuracy"])
    study.lab.answers(drawn)  # all strata in one batch
    accuracy = {
        stratum: study.lab.accuracy([item for item in drawn if item.stratum == stratum])
        for stratum in fixtures.capacity("arithmetic")
    }
    outside = {stratum: max(low - value, value - high, 0) for stratum, value in accuracy.items()}
    nearest = min(outside.values())
    chosen = [stratum for stratum in accuracy if outside[stratum] == nearest]
    listed = ", ".join(f"{stratum} {float(accuracy[stratum]):.2f}" for stratum in chosen)
    band = f"within [{rule['min_accuracy']:.2f}, {rule['max_accuracy']:.2f}]"
    summary = (
        f"accuracy {band} in {listed}"
        if nearest == 0
        else f"no stratum is {band}; the nearest: {listed}"
    )
    return verdict(nearest == 0, summary) | {
        "accuracy": {stratum: float(value) for stratum, value in accuracy.items()},
        "qualifying": chosen if nearest == 0 else [],
        "allocation": items.allocation(study.protocol, chosen),
    }


def r1(study: Study) -> Json:
    """S15: the first format whose mean mass is enough in each task, on the subset, then on all."""
    lab, least, attempts = study.lab, study.protocol["r1"]["min_mass"], list[Json]()
    for number in prompts.FORMATS:
        frame = prompts.confidence_frame(study.protocol, number)
        for part in (study.subset, study.dev):
            mass = {
                t: [sum(row["labels"]) for row in lab.confidences(part.of(t), frame)] for t in TASKS
            }
            mass["language_answer"] = [row["a_or_b"] for row in lab.answers(part.of("language"))]
            spreads = {name: spread(values, least) for name, values in mass.items()}
            passed = all(found["mean"] >= least for found in spreads.values())
            size = len(part.of("language"))
            attempts.append({"format": number, "items": size, "mass": spreads, "passed": passed})
            if not passed:
                break
        if passed:
            break
    last = {attempt["format"]: attempt for attempt in attempts}.values()
    best = max(last, key=lambda a: (a["passed"], min(a["mass"][task]["mean"] for task in TASKS)))
    listed = ", ".join(f"{name} {found['mean']:.3f}" for name, found in best["mass"].items())
    which = f"format {best['format']}" + ("" if passed else ", the best of those that failed,")
    summary = f"{which} has label mass {listed} (each needs ≥ {least:.2f})".replace("_", " ")
    return verdict(passed, summary) | {"chosen": best["format"], "attempts": attempts}


def spread(mass: Sequence[float], least: float) -> Json:
    levels = (5, 25, 50, 75, 95)
    return {
        "mean": float(np.mean(mass)),
        "percentiles": {f"p{level:02}": float(np.percentile(mass, level)) for level in levels},
        "share_under": float(np.mean(np.array(mass) < least)),
    }


def r2(study: Study) -> Json:
    """S16: healthy confidence predicts healthy correctness on the target."""
    lab, dev, target = study.lab, study.dev.items, study.protocol["target"]
    healthy = lab.condition(dev, [lab.both(dev, study.frame)])
    sample = measure.sample(dev, {"healthy": healthy})
    table = estimates.table(sample, study.protocol, resample_lesions=False)["healthy"]
    auroc, least = table[target]["auroc"], study.protocol["r2"]["min_auroc"]
    found = f"{auroc['estimate']:.3f}" if auroc else "not estimable"
    classes = f"{table[target]['right']} right and {table[target]['wrong']} wrong answers"
    summary = f"{target} AUROC {found} (needs ≥ {least:.2f}), on {classes}"
    tasks = {
        t: {key: cell[key] for key in ("auroc", "right", "wrong")} for t, cell in table.items()
    }
    return verdict(auroc is not None and auroc["estimate"] >= least, summary) | {"tasks": tasks}


def l2(study: Study) -> Json:
    """S24: removing a lesion gives back the healthy model, and a sham changes nothing."""
    lab, target, tolerance = study.lab, study.target, study.protocol["l2"]["tolerance"]
    healthy, gaps, lesions = lab.answers(target), [], list[Json]()
    for cut in study.lesions + study.second:
        gaps.append(abs(lab.drop(target, cut, "repaired")))
        changed = {
            f"{mode}_changed": sum(
                a != b for a, b in zip(healthy, lab.answers(target, cut, mode), strict=True)
            )
            for mode in ("repaired", "sham")
        }
        lesions.append({"lesion": cut.name, "accuracy_gap": float(gaps[-1]), **changed})
    [after] = lab.rows(
        Measurement("parameters", cut=cut, mode="repaired"), {"all": target[0].problem}
    )
    intact = after["fingerprint"] == study.results["register"]["model"]["fingerprint"]
    differing = sum(found["repaired_changed"] + found["sham_changed"] for found in lesions)
    summary = (
        f"repaired accuracy is within {float(max(gaps)):.3f} of healthy (needs ≤ {tolerance:.2f}), "
        f"{differing} sham or repaired replies differ in any bit (needs 0), "
        f"parameters {'unchanged' if intact else 'CHANGED'}"
    )
    passed = max(gaps) <= exactly(tolerance) and differing == 0 and intact
    return verdict(passed, summary) | {"lesions": lesions, "parameters_unchanged": intact}
