"""What is recorded of one patched token.

Δ[c, p, m] is patched − clean at site m, and the injected vector u is Δ[c, p, p].
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qwen_lesion import readout
from qwen_lesion.companions.patching.stream import Trace

Record = dict[str, Tensor]


def squared(x: Tensor) -> Tensor:
    return x.square().sum(-1)


def injected(delta: Tensor) -> Tensor:
    """u, shaped to meet anything that is [C, patched site, any, hidden]."""
    return delta.diagonal(dim1=1, dim2=2).transpose(1, 2)[:, :, None]


def effects(clean: Trace, patched: Trace, tokens: Sequence[int]) -> tuple[Record, Tensor, Tensor]:
    """sq, proj and kl; the log of the tokens' summed probability; and its change [C, S]."""
    delta = patched.residual - clean.residual
    # An early patch's KL is a small difference of large sums.
    before, after = clean.logits.double().log_softmax(-1), patched.logits.double().log_softmax(-1)
    readout.require_finite(after)
    found = {
        "sq": squared(delta),
        "proj": (delta * injected(delta)).sum(-1),
        "kl": (before - after) @ before.exp(),
    }
    mass = before[list(tokens)].logsumexp(-1)
    return found, mass, after[..., list(tokens)].logsumexp(-1) - mass


def ablation(
    clean: Trace, patched: Trace, mean: Tensor, donor: Tensor, massive: Tensor, following: int
) -> Record:
    found, _, change = effects(clean, patched, [following])
    delta, gap = patched.residual - clean.residual, clean.residual - donor
    u = injected(delta)
    return found | {
        "spread": squared(clean.residual - mean),
        "spread_no_massive": squared((clean.residual - mean).index_fill(-1, massive, 0)),
        "sq_no_massive": squared(delta.index_fill(-1, massive, 0)),
        "donor_gap": squared(gap),
        "pull": ((patched.residual - donor) * gap).sum(-1),
        "attn_repair": ((clean.attention - patched.attention) * u).sum(-1),
        "mlp_repair": ((clean.mlp - patched.mlp) * u).sum(-1),
        "dloss": -change,
    }


def direction(like: Tensor, seed: int) -> Tensor:
    """A Gaussian direction at each site, with the norm that `like` [S, hidden] has there."""
    draw = torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like)
    return draw * (squared(like) / squared(draw)).sqrt()[:, None]


def stored(record: Record) -> Record:
    return {name: value.float().cpu() for name, value in record.items()}


def columns(records: Sequence[Record]) -> Record:
    return {name: torch.stack([record[name] for record in records]) for name in records[0]}
