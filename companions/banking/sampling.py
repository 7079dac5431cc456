"""Decoding a batch of prompts that begin alike. Each row has a random stream of its own."""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import NamedTuple

import torch

from qwen_lesion import readout
from qwen_lesion.companions.banking.network import Cache, Network

TOP_K = 20
PASS_TOKENS = 2048  # over all rows, while they are still reading


class Sampler(NamedTuple):
    temperature: float
    top_p: float

    def pick(self, logits: Sequence[float], chance: random.Random) -> int:
        """An index into the TOP_K best logits, which are sorted."""
        weights = list(accumulate(math.exp((x - logits[0]) / self.temperature) for x in logits))
        kept = 1 + sum(total < self.top_p * weights[-1] for total in weights)
        return chance.choices(range(kept), cum_weights=weights[:kept])[0]


THINK, NO_THINK = Sampler(0.6, 0.95), Sampler(0.7, 0.8)


@dataclass
class Row:
    prompt: list[int]
    chance: random.Random | None  # None is greedy
    tokens: list[int] = field(default_factory=list)  # the reply, with its stop token
    watched: list[float] = field(default_factory=list)  # these tokens' log-probabilities, first


@torch.inference_mode()
def decode(
    network: Network,
    rows: Sequence[Row],
    sampler: Sampler,
    limit: int,
    stop: Collection[int],
    watch: Sequence[int] = (),
) -> None:
    """Fill in the rows' replies.

    What the prompts share is read once. From there all rows stay at one position: a row with a
    longer prompt is still reading it while the others already sample.
    """
    if not rows:
        return
    cache, live = Cache(), list(rows)
    columns = zip(*(row.prompt[:-1] for row in rows), strict=False)
    if shared := [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, columns)]:
        network(torch.tensor([shared], device=network.device), cache)
        cache.fork(len(rows))
    while live:
        unread = [(row.prompt + row.tokens)[cache.position :] for row in live]
        count = min(*map(len, unread), max(1, PASS_TOKENS // len(live)))
        states = network(torch.tensor([u[:count] for u in unread], device=network.device), cache)
        if not (due := [index for index, ids in enumerate(unread) if len(ids) == count]):
            continue
        logits = network.logits(states[due, -1])
        best, ids = (part.cpu() for part in logits.topk(TOP_K))  # a NaN counts as the largest
        readout.require_finite(best)
        going = dict.fromkeys(range(len(live)))
        for place, index in enumerate(due):
            row = live[index]
            if watch and not row.tokens:
                row.watched = logits[place].double().log_softmax(0)[list(watch)].tolist()
            if limit:
                rank = sampler.pick(best[place].tolist(), row.chance) if row.chance else None
                row.tokens.append(int(logits[place].argmax() if rank is None else ids[place, rank]))
            if len(row.tokens) == limit or row.tokens[-1] in stop:
                del going[index]
        if len(going) < len(live):
            live = [live[index] for index in going]
            cache.keep(list(going))
