"""Lesions to train under: random ones, and noisy copies of those that the study would pick."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_lesion import fixtures, lesion
from qwen_lesion.planted.corpus import IGNORE, Items
from qwen_lesion.planted.network import Cuts, Network
from qwen_lesion.qwen3 import Config

HEALTHY, RANDOM = 0.25, 0.15  # shares of the rows; the others lose the top of a ranking
# Sizes are log-uniform between these bounds.
RANKED_SIZES = {"heads": (1, 9), "neurons": (8, 160)}
RANDOM_SIZES = {"heads": (1, 17), "neurons": (16, 600)}
MAX_NOISE = 0.6  # the spread of the log-normal factor on a score is uniform up to this


class Survey(NamedTuple):
    means: Tensor  # [*site table]
    scores: dict[str, Tensor]  # [components] by family; 0 where a component is not eligible


def reply_positions(items: Items) -> Tensor:
    """The positions that predict the reply's tokens: [items, reply width]."""
    offsets = torch.arange(items.taught.shape[1], device=items.start.device)
    return (items.start[:, None] + offsets).clamp(max=items.answer.shape[1] - 1)


def survey(network: Network, items: Items) -> Survey:
    """The study's means and ranking (S19, S20), from one padded batch."""
    c, sites = network.config, list[Tensor]()
    logits = network(items.answer, reply_positions(items), sites=sites)
    scored = F.pad(items.truth[:, 1:] != IGNORE, (0, 1))  # all of the reply but its stop token
    loss = F.cross_entropy(logits.transpose(1, 2), items.truth, reduction="none")
    gradients = torch.autograd.grad(-(loss * scored / scored.sum(1, keepdim=True)).sum(), sites)
    activation, gradient = (  # [items, positions, *site table]
        torch.cat(tuple(parts), dim=2).detach().view(*items.answer.shape, c.layers, -1)
        for parts in (sites, gradients)
    )
    positions = torch.arange(items.answer.shape[1], device=items.start.device)
    prompt, reply = positions <= items.start[:, None], positions >= items.start[:, None]
    tasks = F.one_hot(items.task, len(fixtures.TASKS)).T.float()  # [tasks, items]

    def total(table: Tensor, where: Tensor) -> Tensor:
        return torch.einsum("ti,ip,ipls->tls", tasks, where.float(), table)

    tokens = tasks @ prompt.sum(1).float()
    means = (total(activation, prompt) / tokens[:, None, None]).mean(0)
    table = total(gradient * (activation - means), reply) / tasks.sum(1)[:, None, None]
    scores = {}
    for family in lesion.FAMILIES:
        target, *others = lesion.coordinates(c, table, family).sum(-1)
        scores[family] = (target - torch.stack(others).mean(0)).clamp(min=0) * (target > 0)
    return Survey(means, scores)


def draw(config: Config, found: Survey, rows: int) -> tuple[Cuts, Tensor]:
    """A lesion of heads or of neurons for each row, or none; and which rows' are random."""
    device = found.means.device
    kind, size, noise, coin = torch.rand(4, rows, 1, device=device)
    is_random, masks = kind > 1 - RANDOM, []
    for family, chosen in zip(lesion.FAMILIES, (coin < 0.5, coin >= 0.5), strict=True):
        jitter = torch.randn(rows, len(found.scores[family]), device=device)
        noisy = found.scores[family] * (jitter * noise * MAX_NOISE).exp()
        place = torch.where(is_random, jitter, noisy).argsort(descending=True).argsort()
        count = torch.where(
            is_random, between(RANDOM_SIZES[family], size), between(RANKED_SIZES[family], size)
        )
        mask = (place < count) & chosen & (kind >= HEALTHY) & (is_random | (noisy > 0))
        width = config.head_dim if family == "heads" else 1
        masks.append(mask.view(rows, config.layers, -1).repeat_interleave(width, dim=2))
    return Cuts(torch.cat(masks, dim=2), found.means), is_random[:, 0]


def between(bounds: tuple[int, int], uniform: Tensor) -> Tensor:
    low, high = map(math.log, bounds)
    return (low + uniform * (high - low)).exp().floor()
