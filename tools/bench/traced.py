"""nnsight as its users write it: padded batches, and the lesion assigned inside a trace.

Importing nnsight patches torch and every Python object, so only `--nnsight` imports this file.
"""

import warnings
from typing import Any

import nnsight
import torch

from qwen_lesion import qwen3
from qwen_lesion.readout import Chat
from qwen_lesion.tools import reference
from qwen_lesion.tools.bench.workloads import Workload

# That is how a loop over all of a generation's steps ends, as nnsight's own message says.
warnings.filterwarnings("ignore", ".* was never reached: the loop asked for a step")


def wrap(other: Any) -> Any:
    """It takes over the modules of `other`, which the other baselines must not share."""
    return nnsight.NNsight(other)


def baseline(
    model: Any, chat: Chat, work: Workload, cut: qwen3.Lesion, batch_size: int
) -> list[Any]:
    """Replies or label probabilities, in the questions' order."""
    edits, stop, found = reference.edits(model, cut), sorted(chat.stop), list[Any]()
    ids = [chat.encode(chat.text(work.frame, question)) for question in work.questions]
    for start in range(0, len(ids), batch_size):
        batch = reference.padded(model, ids[start : start + batch_size])
        if work.kind == "answers":
            rows = generate(model, batch, edits, reference.greedy(stop, work.limit))
            found += (chat.decode(reference.until(stop, row)) for row in rows.tolist())
        else:
            found += last_logits(model, batch, edits).softmax(-1)[:, chat.labels()].tolist()
    return found


def overwrite(model: Any, edits: reference.Edits) -> None:
    """A trace must meet the modules in the order in which they run."""
    for (index, family), (columns, values) in sorted(edits.items()):
        layer = model.model.layers[index]
        module = layer.self_attn.o_proj if family == "heads" else layer.mlp.down_proj
        module.input[..., columns] = values


def generate(model: Any, batch: dict[str, Any], edits: reference.Edits, settings: Any) -> Any:
    with model.trace(fn="generate") as tracer:
        with tracer.invoke(**batch, generation_config=settings):
            for _ in tracer.all():
                overwrite(model, edits)
        with tracer.invoke():  # of its own, as nothing after a loop over all steps is run
            rows = tracer.result.save()
    return rows[:, batch["input_ids"].shape[1] :]


@torch.no_grad()
def last_logits(model: Any, batch: dict[str, Any], edits: reference.Edits) -> Any:
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with model.trace(**batch, position_ids=positions, logits_to_keep=1, use_cache=False):
        overwrite(model, edits)
        logits = model.output.logits.save()
    return logits[:, 0].float()
