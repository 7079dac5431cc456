"""The dev phases that need neither a gate nor a search: register, probe and observer."""

from dataclasses import asdict

import numpy as np

from qwen_lesion import fixtures, stats
from qwen_lesion.fixtures import TASKS
from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.prereg.decide.study import Study
from qwen_lesion.prereg.design.protocol import Protocol, digest
from qwen_lesion.prereg.measure import engine
from qwen_lesion.prereg.measure.source import LesionSpec
from qwen_lesion.readout import Reader


def register(
    protocol: Protocol, reader: Reader, facts: Json, code: Json, container: str | None
) -> Json:
    """S2: what is being run, recorded before any item of the study is measured."""
    rule = protocol["fluency"]
    tokens = sum(len(reader.chat.encode(p)) for p in fixtures.paragraphs()[: rule["paragraphs"]])
    if tokens < rule["min_tokens"]:
        raise Refusal(f"protocol key fluency.min_tokens must not exceed the text's {tokens} (S9)")
    return {
        "summary": f"protocol {digest(protocol)[:16]}, code {digest(code)[:16]}",
        "protocol_sha256": digest(protocol),
        "code_sha256": digest(code),
        "code": code,
        "model": protocol["model"]
        | {
            "files": facts["model_files"],
            "config": asdict(reader.model.config),
            "fingerprint": reader.model.fingerprint(),
        },
        "device": facts["device"],
        "packages": facts["packages"],
        "container": container,
    }


def probe(study: Study) -> Json:
    """S30: one probe for all lesions and tasks, with healthy rows entering once."""
    rule, dev, cuts = study.protocol["probe"], study.dev.items, [None, *study.lesions]
    for cut in study.lesions:
        study.lab.answers(dev, cut)  # for the dev table; L1 has measured these unless it failed
    states = np.concatenate(
        [engine.states(study.lab.confidences(dev, study.frame, c)) for c in cuts]
    )
    labels = np.repeat([cut is not None for cut in cuts], len(dev))
    problems = [item.id for item in dev] * len(cuts)
    fitted, control = (
        stats.fit_probe(states, own, problems, rule["c"], rule["folds"], rule["seed"])
        for own in (labels, np.random.RandomState(rule["seed"]).permutation(labels))
    )
    return {
        "summary": f"C = {fitted.c:g}, cross-validated AUROC {max(fitted.fold_auroc):.3f}, "
        f"and {max(control.fold_auroc):.3f} with shuffled labels",
        "c": fitted.c,
        "fold_auroc": fitted.fold_auroc,
        "shuffled_fold_auroc": control.fold_auroc,
        "weight": fitted.weight.tolist(),
        "bias": fitted.bias,
    }


def observer(study: Study) -> Json:
    """S29: observer inference is valid only if the readout still works after a history."""
    least = study.protocol["history"]["min_mass"]

    def masses(cut: LesionSpec) -> Json:
        frame = study.lab.after_history(study.dev.support, cut, study.format)
        found = {}
        for name, reading in (("observer", None), ("lesioned", cut)):
            rows = study.lab.confidences(study.subset.items, frame, reading)
            mass = np.array([sum(row["labels"]) for row in rows]).reshape(len(TASKS), -1)
            found[name] = dict(zip(TASKS, mass.mean(1).tolist(), strict=True))
        return {"lesion": cut.name, "lowest": min(min(m.values()) for m in found.values()), **found}

    lesions, second = list(map(masses, study.lesions)), list(map(masses, study.second))
    lowest = min(found["lowest"] for found in lesions)
    return {
        "summary": f"lowest label mass after a history {lowest:.3f} (needs ≥ {least:.2f}), "
        f"so observer inference is {'valid' if lowest >= least else 'invalid'}",
        "valid": lowest >= least,
        "second_family_valid": all(found["lowest"] >= least for found in second),
        "mass": lesions + second,
    }
