"""Tokens and expected time for each phase of a protocol, from a short measurement."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TypedDict

from qwen_lesion import fixtures, readout
from qwen_lesion.prereg.design.plan import Plan
from qwen_lesion.readout import Reader
from qwen_lesion.tools.bench import plan, workloads


@dataclass(frozen=True)
class Cost:
    call: float  # seconds: the prefix, and the passes at the end that few sequences share
    item: float  # seconds
    tokens: float  # an item


class Total(TypedDict):
    tokens: float
    seconds: float


def cost(reader: Reader, study: Plan, kind: str, limit: int) -> Cost:
    """A line through the times of a small call and of a larger one."""
    on, cut = reader.model.device, workloads.some_lesion(reader.model.config)
    protocol = study.protocol
    if kind == "fluency":
        texts = fixtures.paragraphs()[
            : min(protocol["fluency"]["paragraphs"], 32 if on.type == "cuda" else 8)
        ]
        spent = workloads.timed(on, lambda: list(readout.losses(reader, texts, cut)))[1]
        return Cost(
            0, spent / len(texts), sum(len(reader.chat.encode(t)) for t in texts) / len(texts)
        )
    many = (600 if on.type == "cuda" else 48) // (2 if kind == "broken" else 1)
    tasks = [study.target] if kind == "target" else list(study.tasks.values())
    smallest = min(sum(fixtures.capacity(task).values()) for task in tasks)
    items = workloads.draw(min(max(many // len(tasks), 3), smallest), tasks=tasks)
    many = len(items)
    if kind == "broken":
        reader = replace(reader, chat=replace(reader.chat, stop=frozenset()))
        limit = protocol["items"]["max_new_tokens"]
    work = workloads.workload(
        kind if kind in workloads.KINDS else "answers", protocol, items, limit
    )
    seconds = []
    for part in (work.take(work.spread(many // 6)), work):
        found, spent = workloads.timed(on, partial(workloads.perform, reader, part, cut))
        seconds.append(spent)
    item = min(max(seconds[1] - seconds[0], 0) / (many - many // 6), seconds[1] / many)
    prefix = len(reader.chat.prompts(work.frame, [])[0])
    return Cost(
        seconds[1] - many * item, item, (workloads.tokens(reader, work, found)[0] - prefix) / many
    )


def estimate(reader: Reader, study: Plan, limit: int) -> dict[str, Total]:
    calls = plan.plan(study)
    costs = {kind: cost(reader, study, kind, limit) for kind in sorted({c.kind for c in calls})}
    phases: dict[str, Total] = {}
    for c in calls:
        phase, each = phases.setdefault(c.phase, {"tokens": 0, "seconds": 0}), costs[c.kind]
        phase["tokens"] += c.count * c.items * each.tokens
        phase["seconds"] += c.count * (each.call + c.items * each.item)
    return phases
