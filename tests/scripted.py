"""A study at the registered size with no model: each test scripts what the rows say."""

from dataclasses import asdict

from qwen_lesion.fixtures import TASKS
from qwen_lesion.prereg.decide.study import Study
from qwen_lesion.prereg.design import items, protocol
from qwen_lesion.prereg.measure.source import RowSource
from qwen_lesion.qwen3 import Config
from qwen_lesion.runner.journal import RowStore

CONFIG = Config(4, 64, 40, 8, 16, 1000, 300, 1e-6, 1e6, tied=True, qk_norm=True)


def study(right=None, labels=None, loss=None, a_or_b=1.0, **changes):
    """`right(ask, item)`, `labels(ask, item)` and `loss(ask)` stand in for the model."""
    rules = protocol.resolve(
        {"bootstrap.draws": 100} | {k.replace("__", "."): v for k, v in changes.items()}
    )
    ranking = {
        "heads": {"components": list(range(128))},
        "neurons": {"components": list(range(2048))},
    }
    results = {
        "register": {"model": {"config": asdict(CONFIG), "fingerprint": "healthy"}},
        "pilot": {"allocation": items.allocation(rules, ["addition-3"])},
        "r1": {"chosen": 2},
        "rank": {"splits": [ranking] * len(rules["splits"]["seeds"])},
    }

    def row(ask, text):
        if ask.branch == "parameters":
            return {"fingerprint": "healthy"}
        if ask.branch == "fluency":
            return {"loss": 100 * (loss(ask) if loss else 1.0), "tokens": 100}
        item = known[text.split("\n")[0]]
        if ask.branch == "confidence":
            return {"labels": labels(ask, item) if labels else [0.2] * 5, "reply": "A"}
        reply = item.accepted[0] if right is None or right(ask, item) else "no idea"
        return {"reply": reply, "finished": True, "a_or_b": a_or_b}

    def measure(ask, texts):
        found.calls.append((ask, texts))
        yield {index: row(ask, text) for index, text in enumerate(texts)}

    found = Study(RowSource(rules, RowStore(), measure), results)
    found.calls = []
    parts = (found.dev, found.public.rehearsal)
    every = items.pilot(rules) + [item for part in parts for item in part.support + part.items]
    known = {item.problem: item for item in every}
    # An item's place within its task, by which scripts make an exact count of items wrong.
    found.place = {i: n for task in TASKS for n, i in enumerate(found.dev.of(task))}
    return found
