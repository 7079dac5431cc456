"""Topic vectors, and what later layers make of them."""

from pathlib import Path

import torch
from torch import Tensor

from qwen_lesion.companions.patching import files, measures, stream
from qwen_lesion.companions.patching.means import Means
from qwen_lesion.companions.patching.measures import Record
from qwen_lesion.companions.patching.plan import Plan, Row
from qwen_lesion.companions.patching.settings import STEERING_SCALES
from qwen_lesion.qwen3 import Model
from qwen_lesion.stats import Array

CONDITIONS = [f"{kind}_x{s:g}" for kind in ("steer", "random") for s in STEERING_SCALES]


def vectors(model: Model, means: Means, plan: Plan, path: Path, name: str) -> None:
    """A topic's vector is the mean offset of its documents' residuals from their tokens' means."""
    sources = plan.steering.sources

    def add(sums: Record, job: tuple[int, Array, Array]) -> None:
        topic, ids, at = job
        found = torch.stack([x[at] for x in stream.residuals(model, [ids.tolist()])])
        offset = (found - means.of(ids[at])).double()
        sums["vectors"][topic] += offset.sum(1).cpu()
        sums["spread"][topic] += measures.squared(offset).sum(1).cpu()

    shape = (len(sources), *means.global_mean.shape)
    zeros = {"vectors": torch.zeros(shape).double(), "spread": torch.zeros(shape[:2]).double()}
    jobs = [(topic, *source) for topic, own in enumerate(sources) for source in own]
    sums = files.fold(path, jobs, zeros, add)
    positions = [sum(len(at) for _, at in own) for own in sources]
    found = {
        "model": name,
        "topics": [topic.name for topic in plan.topics],
        "vectors": (sums["vectors"] / torch.tensor(positions)[:, None, None]).float(),
        "spread": (sums["spread"] / torch.tensor(positions)[:, None]).float(),
        "positions": positions,
        "docs": list(map(len, sources)),
        "min_mentions": plan.settings.min_mentions,
    }
    files.finish(path, found)


def run(
    model: Model, means: Means, plan: Plan, by_topic: Tensor, path: Path, about: dict[str, str]
) -> None:
    def first_token(word: str) -> int:
        return int(plan.tokenizer.encode(f" {word}", add_special_tokens=False).ids[0])

    # Words that begin with the same token count it once, or the sum would be no probability.
    readout = [sorted(set(map(first_token, topic.readout))) for topic in plan.topics]

    def add(records: list[Record], row: Row) -> None:
        v = by_topic[row.topic].to(model.device)
        random = measures.direction(v, 10 * (1000 * row.doc + row.T) + row.topic)
        added = torch.stack([s * vector for vector in (v, random) for s in STEERING_SCALES])
        ids = plan.steering.documents[row.doc][: row.T + 1].tolist()
        clean, patched = stream.patch(model, ids, added.new_ones(len(added)), added)
        found, mass, change = measures.effects(clean, patched, readout[row.topic])
        found |= {
            "clean_topic_logp": mass,
            "dtopic": change,
            "spread": measures.squared(clean.residual - means.of(row.token)),
            "concept": ((patched.residual - clean.residual) * v).sum(-1),
        }
        records.append(measures.stored(found))

    rows = plan.steering.rows
    arrays = measures.columns(files.fold(path, rows, [], add))
    places = {name: [getattr(row, name) for row in rows] for name in Row._fields}
    labels = {
        "vector_dot": by_topic @ by_topic.transpose(1, 2),
        "conditions": CONDITIONS,
        "scales": STEERING_SCALES,
        "topics": [topic.name for topic in plan.topics],
    }
    files.finish(path, {**arrays, **places, **labels, **about})
