"""A patch the usual way, in transformers with hooks. Tests and the benchmark compare with it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qwen_lesion.companions.patching.stream import Trace


def trace(
    model: Any, ids: Sequence[int], site: int, change: Callable[[Tensor], Tensor], past: Any = None
) -> Trace:
    """The last token of a forward pass in which its residual at `site` goes through `change`."""
    found: dict[str, list[Tensor]] = {"residual": [], "self_attn": [], "mlp": []}

    def before(index: int, _: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = inputs[0].clone()
        if index == site:
            x[0, -1] = change(x[0, -1])
        found["residual"].append(x[0, -1])
        return x, *inputs[1:]

    def after(name: str, _: object, __: object, output: Any) -> None:
        found[name].append((output[0] if isinstance(output, tuple) else output)[0, -1])

    with ExitStack() as stack, torch.no_grad():
        for index, module in enumerate([*model.model.layers, model.model.norm]):
            stack.enter_context(module.register_forward_pre_hook(partial(before, index)))
        for layer in model.model.layers:
            for name in ("self_attn", "mlp"):
                stack.enter_context(
                    getattr(layer, name).register_forward_hook(partial(after, name))
                )
        tokens = torch.tensor([ids], device=model.device)
        cache = {"use_cache": False} if past is None else {"past_key_values": past}
        logits = model(tokens, logits_to_keep=1, **cache).logits
    residual, attention, mlp = map(torch.stack, found.values())
    return Trace(residual, attention, mlp, logits[0, -1])
