"""The residual stream, read and patched by driving the layers of qwen3.py.

S sites: site 0 is the embedding, and block j reads site j and writes site j + 1. C conditions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qwen_lesion import qwen3
from qwen_lesion.qwen3 import Cache, Group, Model, Span, Step


@dataclass(frozen=True)
class Trace:
    """One token's way through the model. Leading axes, if any, are [C, patched site]."""

    residual: Tensor  # [..., S, hidden], after any patch
    attention: Tensor  # [..., blocks, hidden], as added to the residual
    mlp: Tensor
    logits: Tensor  # [..., vocabulary]


def residuals(model: Model, documents: Sequence[Sequence[int]]) -> Iterator[Tensor]:
    """Site by site, the residuals of the documents' tokens, end to end: [tokens, hidden]."""
    spans = [Span(lane, 0, ids) for lane, ids in enumerate(documents)]
    cache = Cache(model, len(spans), max(map(len, documents)))
    ids = model.known([token for span in spans for token in span.ids])
    step, x = cache.plan(spans, {}), qwen3.pad_rows(model.embed(ids))
    yield x[: len(ids)]
    for layer in model.layers:
        x = layer(x, cache, step)
        yield x[: len(ids)]


def last_residual(model: Model, ids: Sequence[int]) -> Tensor:
    """[S, hidden]."""
    return torch.stack([x[-1].clone() for x in residuals(model, [ids])]).float()


def patch(model: Model, ids: Sequence[int], keep: Tensor, add: Tensor) -> tuple[Trace, Trace]:
    """The last token clean, and with each site p alone set to keep[c] · clean + add[c, p].

    The earlier tokens are read once. All variants of the last then share one pass, which a row
    joins only at the site where it parts from the clean one: until there, it is the clean one.
    """
    conditions, sites, _ = add.shape
    cache = Cache(model, 1 + conditions * sites, 1, shared=len(ids) - 1)
    model.forward([Span(0, 0, ids[:-1])], cache, {}, last_only=True)
    alone = cache.plan([Span(0, len(ids) - 1, ids[-1:])], {})

    x, found = model.embed(model.known(ids[-1:])), [list[Tensor]() for _ in range(3)]
    for site in range(sites):
        x = torch.cat([x, (keep[:, None] * x[0] + add[:, site]).to(x.dtype)])
        found[0].append(x)
        if site < len(model.layers):
            layer = model.layers[site]
            attention = layer.attention_output(layer.attend(x, cache, fan(alone, cache, len(x))))
            mlp = layer.mlp_output(layer.activate(x + attention))
            x = x + attention + mlp
            found[1].append(attention)
            found[2].append(mlp)

    def whole(rows: Tensor) -> Tensor:
        return torch.cat([rows, rows[:1].expand(len(x) - len(rows), -1)])

    parts = [torch.stack(list(map(whole, part)), dim=1).float() for part in found]
    parts.append(model.unembed(model.final_norm(x)).float())
    return (
        Trace(*(part[0] for part in parts)),
        Trace(*(part[1:].unflatten(0, (sites, conditions)).transpose(0, 1) for part in parts)),
    )


def fan(alone: Step, cache: Cache, rows: int, window: int = 0) -> Step:
    """One token's step for `rows` variants of it. Each sees the prefix and itself.

    They attend as one span, so the prefix's keys are read once and not once a row.
    """
    model = cache.model
    slots = torch.arange(cache.shared + rows, device=model.device)
    own = slots[cache.shared :].repeat_interleave(model.config.heads // model.config.kv_heads)
    hidden = (slots >= cache.shared) & (slots != own[:, None])
    if window:  # a slot of the prefix is its position, and every variant has the next one
        hidden |= slots <= cache.shared - window
    mask = torch.zeros_like(hidden, dtype=model.dtype).masked_fill_(hidden, -torch.inf)
    group = Group(slice(rows), slots[None], qwen3.pad_rows(mask[None, None], qwen3.QUERY_TILE))
    return replace(
        alone,
        slots=slots[cache.shared :],
        cos=alone.cos[:1],
        sin=alone.sin[:1],
        groups=[group],
        windowed=alone.windowed and fan(alone.windowed, cache, rows, model.config.window),
    )
