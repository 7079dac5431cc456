"""What a protocol will ask of the engine, phase by phase, counted before anything is run."""

from dataclasses import dataclass

from qwen_lesion.prereg.items import sizes
from qwen_lesion.prereg.plan import Plan

# What only the data can decide. The study is taken to run to its end, with a second family
# and the expert question.
CONFIRMATIONS = 4  # a split, before one passes
FULL_SCREENS = 2  # a split: candidates that meet the target's bound, up to the first that passes
UNDONE = ("answers", "confidence", "history")  # what sham and repaired each measure


@dataclass(frozen=True)
class Calls:
    phase: str
    kind: str  # a workload, "target" for answers to the target alone, or "fluency"
    count: float
    items: int  # in each call


def plan(study: Plan) -> list[Calls]:
    p, dev, tasks = study.protocol, study.protocol["items"]["dev"], len(study.tasks)
    splits, screen = len(p["splits"]["seeds"]), p["splits"]["screen"]
    lesions, controls = splits + 1, 2 * p["controls"]["per_family"]
    grid = len(p["grid"]["heads"]) + len(p["grid"]["neurons"])
    tries = controls * (grid / 2 + p["controls"]["bisections"])
    subset, paragraphs = p["r1"]["subset"], p["fluency"]["paragraphs"]

    def evaluation(phase: str, name: str) -> list[Calls]:
        items, others = sizes(p)[name], sizes(p, off_target=True)[name]
        conditions, every = 1 + lesions + controls, items + (tasks - 1) * others
        few = min(p["items"]["sham_and_repaired"] or others, others)
        return [
            Calls(phase, "answers", conditions, every),
            Calls(phase, "confidence", conditions, every),
            Calls(phase, "confidence", 1 + lesions, items),
            Calls(phase, "history", 2 * lesions, every),
            *(Calls(phase, kind, 2 * lesions, tasks * few) for kind in UNDONE),
        ]

    return [
        Calls("pilot", "target", 1, len(study.target.strata) * p["pilot"]["per_stratum"]),
        Calls("r1", "confidence", tasks, dev + subset),
        Calls("r1", "answers", 1, dev),
        Calls("r2", "answers", 1, (tasks - 1) * dev),
        Calls("rank", "attribution", tasks, dev),
        Calls("l1", "target", splits * grid, screen),
        Calls("l1", "answers", splits * FULL_SCREENS, (tasks - 1) * screen),
        Calls("l1", "fluency", splits * FULL_SCREENS + 2, paragraphs),
        Calls("l1", "target", lesions * CONFIRMATIONS, dev - screen),
        Calls("l1", "answers", (tasks - 1) * lesions, dev - screen),
        Calls("l2", "target", 2 * lesions, dev),
        Calls("controls", "target", tries, p["controls"]["screen"]),
        Calls("controls", "target", controls, dev - p["controls"]["screen"]),
        Calls("probe", "target", splits, dev),  # L1's ended early, so they are no use
        Calls("probe", "confidence", splits, tasks * dev),
        Calls("observer", "history", 2 * lesions, tasks * subset),
        Calls("observer", "confidence", 1, dev),
        *evaluation("freeze", "rehearsal"),
        *evaluation("verify", "rehearsal"),
        *evaluation("verify", "holdout"),
    ]


def weights(study: Plan) -> dict[str, float]:
    """Items by workload over the whole study, the verifier's part included."""
    totals: dict[str, float] = {}
    for calls in plan(study):
        kind = "answers" if calls.kind == "target" else calls.kind
        totals[kind] = totals.get(kind, 0) + calls.count * calls.items
    return totals
