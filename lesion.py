"""Which components to cut: means, attribution, rankings and random orders.

A *site table* is [layers, heads × head_dim + neurons]: each layer's input to o_proj, then its
input to down_proj. A component of a family is numbered layer × (its count in a layer) + index.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qwen_lesion import readout
from qwen_lesion.qwen3 import Cache, Config, Lesion, Span

FAMILIES = ("heads", "neurons")
CHUNK = 32  # the most items in a pass
CHUNK_BYTES = 1 << 30  # the most keys and values that a pass keeps for its gradients


@dataclass(frozen=True)
class Sums:
    """Float64 sums over each group of items; enough for attribution against any means."""

    items: Tensor  # [groups]
    tokens: Tensor  # [groups]: prompt tokens
    activation: Tensor  # [groups, *site table]: Σ a over prompt tokens
    gradient: Tensor  # Σ ∂ℓ/∂a over the positions that predict the answer
    product: Tensor  # Σ ∂ℓ/∂a · a over the same positions


def survey(
    reader: readout.Reader,
    questions: Sequence[str],
    answers: Sequence[str],
    frame: readout.Frame,
    groups: Tensor,
    resume: tuple[int, Sums] | None = None,
) -> Iterator[tuple[int, Sums]]:
    """Add up the healthy model's Sums; `groups` [groups, items] is 1 where an item belongs.

    After each chunk it yields the number of items done and the running sums, which `resume` takes.
    ℓ is the answer's mean log-probability (S20). Only the positions that predict the answer are
    differentiated, and they cannot influence earlier ones, so the prompt needs no gradients.
    """
    model, c = reader.model, reader.model.config
    prefix, rests = reader.chat.prompts(frame, questions)
    targets = [reader.chat.continuation(answer) for answer in answers]
    groups = groups.to(model.device, torch.float64)
    shape = (len(groups), c.layers, width(c))
    zeros = [groups.new_zeros(size) for size in (shape[0], shape[0], shape, shape, shape)]
    done, sums = resume or (0, Sums(*zeros))

    def add(total: Tensor, weights: Tensor, sites: Sequence[Tensor]) -> None:
        """total += weights [groups, tokens] @ sites, which alternate between the families."""
        for layer in range(c.layers):
            both = torch.cat(tuple(sites[2 * layer : 2 * layer + 2]), dim=1)[: weights.shape[1]]
            total[:, layer] += weights @ both.detach().double()

    def by_token(members: Tensor, spans: Sequence[Span]) -> Tensor:
        return members[:, [span.lane for span in spans for _ in span.ids]]

    longest = max(len(rest) + len(target) for rest, target in zip(rests, targets, strict=True))
    lanes = chunk_size(c, len(prefix) + longest)
    cache = Cache(model, lanes, longest, len(prefix))
    shared: list[Tensor] = []
    with torch.no_grad():
        model.forward([Span(0, 0, prefix)], cache, {}, sites=shared)
    shared = [site[: len(prefix)].double().sum(0, keepdim=True) for site in shared]

    # Items of one shape attend together. The order depends on the whole list, not on a batch.
    order = sorted(range(len(rests)), key=lambda i: (len(rests[i]), len(targets[i])))
    for start in range(done, len(order), lanes):
        chunk = order[start : start + lanes]
        members = groups[:, chunk]
        prompts = [Span(lane, len(prefix), rests[i]) for lane, i in enumerate(chunk)]
        sites: list[Tensor] = []
        with torch.no_grad():
            model.forward(prompts, cache, {}, sites=sites)
        add(sums.activation, members.sum(1, keepdim=True), shared)
        add(sums.activation, by_token(members, prompts), sites)
        sums.tokens.add_(members.sum(1) * len(prefix) + by_token(members, prompts).sum(1))
        sums.items.add_(members.sum(1))

        tails = [  # the prompt's last token again, now with gradients, and the answer but its last
            Span(lane, len(prefix) + len(rests[i]) - 1, [rests[i][-1], *targets[i][:-1]])
            for lane, i in enumerate(chunk)
        ]
        wanted = torch.tensor([t for i in chunk for t in targets[i]], device=model.device)
        share = torch.tensor([1 / len(targets[i]) for i in chunk for _ in targets[i]])
        sites = []
        with torch.enable_grad():
            states = model.forward(tails, cache, {}, sites=sites)
            scores = readout.log_probabilities(model, states, wanted)
            gradients = torch.autograd.grad(scores @ share.to(model.device), sites)
        for stored in cache.keys + cache.values:
            stored.detach_()
        products = [g.float() * a.detach().float() for g, a in zip(gradients, sites, strict=True)]
        add(sums.gradient, by_token(members, tails), gradients)
        add(sums.product, by_token(members, tails), products)
        readout.require_finite(sums.product)
        yield start + len(chunk), sums


def chunk_size(config: Config, tokens: int) -> int:
    """Items a pass. Neither the batch size nor the machine has a say, so no sum depends on them.

    For the backward pass, each item keeps a float32 copy of its keys and values, prefix included.
    """
    return max(1, min(CHUNK, CHUNK_BYTES // config.cache_bytes(tokens, torch.float32)))


def means(sums: Mapping[str, Sums]) -> Tensor:
    """S19: pooled over a task's prompt tokens, tasks weighing the same: [groups, *site table]."""
    return torch.stack([s.activation / s.tokens[:, None, None] for s in sums.values()]).mean(0)


def contributions(config: Config, sums: Sums, means: Tensor) -> dict[str, Tensor]:
    """S20: the mean over items of Σ ∂ℓ/∂a · (a − mean), as [groups, components] by family."""
    table = (sums.product - sums.gradient * means) / sums.items[:, None, None]
    return {family: coordinates(config, table, family).sum(-1) for family in FAMILIES}


def coordinates(config: Config, table: Tensor, family: str) -> Tensor:
    """One family's part of [..., *site table], as [..., components, coordinates of one]."""
    heads, neurons = table[..., : -config.neurons], table[..., -config.neurons :]
    if family == "heads":
        return heads.reshape(*table.shape[:-2], -1, config.head_dim)
    return neurons.reshape(*table.shape[:-2], -1, 1)


def rank(target: Tensor, off_target: Sequence[Tensor]) -> tuple[list[int], Tensor]:
    """S20: the eligible components, best first and the lower number on a tie, and all scores."""
    scores = target - torch.stack(tuple(off_target)).mean(0)
    order = scores.argsort(descending=True, stable=True)
    return order[((target > 0) & (scores > 0))[order]].tolist(), scores


def width(config: Config) -> int:
    """Of a site table."""
    return config.heads * config.head_dim + config.neurons


def per_layer(config: Config, family: str) -> int:
    return config.heads if family == "heads" else config.neurons


def random_order(config: Config, family: str, seed: int) -> list[int]:
    """S26: all of a family's components, shuffled by a generator whose stream numpy has frozen."""
    count = config.layers * per_layer(config, family)
    order: list[int] = np.random.RandomState(seed).permutation(count).tolist()
    return order


def build(
    config: Config, family: str, components: Sequence[int], means: Tensor, sham: bool = False
) -> Lesion:
    """The lesion that overwrites these components with their values in the site table `means`."""
    values = coordinates(config, means, family)[list(components)]
    sites = {
        divmod(c, per_layer(config, family)): v for c, v in zip(components, values, strict=True)
    }
    return Lesion(heads=sites, sham=sham) if family == "heads" else Lesion(neurons=sites, sham=sham)
