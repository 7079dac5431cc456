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
    residuals: list[Tensor] = []  # each site's, after any change
    middles: list[Tensor] = []
    ends: list[Tensor] = []  # each block's output, before any change

    def before(index: int, _: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = inputs[0].clone()
        if index == site:
            x[0, -1] = change(x[0, -1])
        residuals.append(x[0, -1])
        return x, *inputs[1:]

    def between(_: object, inputs: tuple[Tensor, ...]) -> None:
        middles.append(inputs[0][0, -1])

    def after(_: object, __: object, output: Any) -> None:
        x = output[0] if isinstance(output, tuple) else output  # Granite's, in transformers 5.2
        ends.append(x[0, -1])

    with ExitStack() as stack, torch.no_grad():
        for index, module in enumerate([*model.model.layers, model.model.norm]):
            stack.enter_context(module.register_forward_pre_hook(partial(before, index)))
        for layer in model.model.layers:
            stack.enter_context(after_attention(layer).register_forward_pre_hook(between))
            stack.enter_context(layer.register_forward_hook(after))
        tokens = torch.tensor([ids], device=model.device)
        cache = {"use_cache": False} if past is None else {"past_key_values": past}
        logits = model(tokens, logits_to_keep=1, **cache).logits
    residual, middle, end = map(torch.stack, (residuals, middles, ends))
    return Trace(residual, middle - residual[:-1], end - middle, logits[0, -1])


def after_attention(layer: Any) -> Any:
    """The module that reads the residual once attention has been added to it."""
    if not hasattr(layer, "input_layernorm"):  # OLMo 2 has its norms after the sublayers
        return layer.mlp
    return getattr(layer, "pre_feedforward_layernorm", layer.post_attention_layernorm)
