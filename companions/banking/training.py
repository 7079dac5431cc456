"""Training an adapter on an arm."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_lesion import readout
from qwen_lesion.companions.banking.lora import Adapter
from qwen_lesion.companions.banking.network import Cache, Network
from qwen_lesion.runner import console

RATE, WARM_UP, ACCUMULATION, LONGEST = 2e-4, 0.03, 8, 2048


class Example(NamedTuple):
    prompt: list[int]
    target: list[int]

    def cut(self) -> "Example":
        return Example(self.prompt, self.target[: LONGEST - len(self.prompt)])


def loss(network: Network, example: Example, cache: Cache | None = None) -> Tensor:
    """Summed over the target's tokens, which alone get logits."""
    ids = torch.tensor([example.prompt + example.target], device=network.device)
    states = network(ids[:, :-1], cache)[0, len(example.prompt) - 1 :]
    return F.cross_entropy(network.logits(states), ids[0, len(example.prompt) :], reduction="sum")


@torch.no_grad()
def mean_loss(network: Network, examples: Sequence[Example]) -> float:
    """Over all the examples' target tokens."""
    cut = [example.cut() for example in examples]
    return sum(loss(network, each).item() for each in cut) / sum(len(each.target) for each in cut)


@torch.inference_mode()
def losses_after(network: Network, examples: Sequence[Example]) -> list[float]:
    """The summed loss of each example. They have one prompt, which is read once."""
    cache, (*start, last) = Cache(), examples[0].prompt
    network(torch.tensor([start], device=network.device), cache)
    return [
        loss(network, Example([last], each.target), replace(cache, own=dict(cache.own))).item()
        for each in examples
    ]


def rate(step: int, steps: int) -> float:
    """The warm-up starts at 0, so a run of one step has none: it would learn nothing."""
    if step < (rising := min(math.ceil(WARM_UP * steps), steps - 1)):
        return RATE * step / rising
    return RATE * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def batches(examples: Sequence[Example], epochs: int, seed: int) -> list[list[Example]]:
    chance, cut = random.Random(seed), [example.cut() for example in examples]
    orders = (chance.sample(cut, len(cut)) for _ in range(epochs))
    return [o[i : i + ACCUMULATION] for o in orders for i in range(0, len(o), ACCUMULATION)]


def train(
    base: Network, examples: Sequence[Example], epochs: int, seed: int
) -> tuple[Adapter, list[float]]:
    """The adapter, and each step's loss, which is the mean over its target tokens."""
    torch.manual_seed(seed)
    adapter = Adapter.start(base.weights)
    network, steps, losses = replace(base, adapter=adapter), batches(examples, epochs, seed), []
    optimiser = torch.optim.AdamW(adapter.tensors.values(), weight_decay=0.0)
    for step, batch in enumerate(console.progress("training", steps)):
        tokens, total = sum(len(example.target) for example in batch), 0.0
        for example in batch:
            torch.autograd.backward(part := loss(network, example) / tokens)
            total += part.item()
        readout.require_finite(torch.nn.utils.clip_grad_norm_(adapter.tensors.values(), 1.0))
        optimiser.param_groups[0]["lr"] = rate(step, len(steps))
        optimiser.step()
        optimiser.zero_grad()
        losses.append(total)
    return replace(adapter, dropout=0.0), losses
