"""transformers as a careful user runs it: the prefix computed once, and batches of like length."""

from copy import deepcopy
from typing import Any

import torch
import transformers

from qwen_lesion import qwen3
from qwen_lesion.readout import Chat
from qwen_lesion.tools import reference
from qwen_lesion.tools.bench.workloads import Workload


def baseline(
    other: Any, chat: Chat, work: Workload, cut: qwen3.Lesion, batch_size: int
) -> list[Any]:
    """Replies or label probabilities, in the questions' order."""
    prefix, rests = chat.prompts(work.frame, work.questions)
    order, found = sorted(range(len(rests)), key=lambda i: len(rests[i])), dict[int, Any]()
    with reference.lesioned(other, cut), torch.inference_mode():
        shared = transformers.DynamicCache()
        if prefix:
            other(**reference.padded(other, [prefix]), past_key_values=shared, logits_to_keep=1)
        for start in range(0, len(order), batch_size):
            members, cache = order[start : start + batch_size], deepcopy(shared)
            cache.batch_repeat_interleave(len(members))
            # The padding lies between the prefix and the rest, where the mask hides it.
            heads = reference.padded(other, [prefix] * len(members))
            tails = reference.padded(other, [rests[i] for i in members])
            batch = {key: torch.cat([heads[key].long(), tails[key]], dim=1) for key in tails}
            found |= zip(members, read(other, chat, work, batch, cache), strict=True)
    return [found[index] for index in range(len(rests))]


def read(
    other: Any, chat: Chat, work: Workload, batch: dict[str, torch.Tensor], cache: Any
) -> list[Any]:
    if work.kind == "answers":
        replies = reference.complete(other, batch, sorted(chat.stop), work.limit, cache)
        return list(map(chat.decode, replies))
    mask, new = batch["attention_mask"], slice(cache.get_seq_length(), None)
    logits = other(
        input_ids=batch["input_ids"][:, new],
        attention_mask=mask,
        position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, new],
        past_key_values=cache,
        logits_to_keep=1,
    ).logits
    return list(logits[:, 0].float().softmax(-1)[:, chat.labels()].tolist())
