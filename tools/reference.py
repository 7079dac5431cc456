"""The study's measurements the usual way: transformers, pre-hooks and left padding.

It shares no arithmetic with qwen3.py. Tests and tools.parity check against it, and tools.bench
times it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from qwen_lesion.qwen3 import Lesion

Ids = Sequence[Sequence[int]]
Edits = dict[tuple[int, str], tuple[Tensor, Tensor]]  # columns and values, by layer and family


def load(
    folder: Path,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    room: int | None = None,
) -> Any:
    """With `room`, only so many bytes of weights are kept. The rest are read at every use."""
    read: Any = partial(transformers.AutoModelForCausalLM.from_pretrained, folder, dtype=dtype)
    if room is None:
        return read().to(device).requires_grad_(False)
    on = torch.device(device)
    place = "cpu" if on.type == "cpu" else on.index or 0
    return read(device_map="auto", max_memory={place: room}).requires_grad_(False)


def logits(folder: Path, ids: Tensor, lesion: Lesion | None = None, **options: Any) -> Tensor:
    """[batch, length, vocabulary] in float32, from a model that `load(folder, **options)` gives."""
    model = load(folder, **options)
    with lesioned(model, lesion):
        found: Tensor = model(ids.to(model.device)).logits
    return found.float()


@contextmanager
def hooked(model: Any, hook: Callable[[int, str, Tensor], Tensor]) -> Iterator[None]:
    """Pass each input to o_proj and down_proj through `hook(layer, family, x)`."""

    def before(layer: int, family: str, _: object, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return (hook(layer, family, inputs[0]),)

    with ExitStack() as stack:
        for i, layer in enumerate(model.get_decoder().layers):
            for family, module in (
                ("heads", layer.self_attn.o_proj),
                ("neurons", layer.mlp.down_proj),
            ):
                stack.enter_context(module.register_forward_pre_hook(partial(before, i, family)))
        yield


def edits(model: Any, lesion: Lesion | None) -> Edits:
    width = model.get_decoder().layers[0].self_attn.head_dim
    sites: dict[tuple[int, str], dict[int, float]] = {}
    for (layer, head), mean in lesion.heads.items() if lesion else ():
        sites.setdefault((layer, "heads"), {}).update(enumerate(mean.tolist(), head * width))
    for (layer, neuron), value in lesion.neurons.items() if lesion else ():
        sites.setdefault((layer, "neurons"), {})[neuron] = float(value)
    return {
        site: (
            torch.tensor(list(values), device=model.device),
            torch.tensor(list(values.values()), device=model.device).to(model.dtype),
        )
        for site, values in sites.items()
    }


@contextmanager
def lesioned(model: Any, lesion: Lesion | None) -> Iterator[None]:
    found = edits(model, lesion)
    strength = lesion.strength if lesion and not lesion.sham else 0

    def overwrite(layer: int, family: str, x: Tensor) -> Tensor:
        if (layer, family) in found:
            columns, values = found[layer, family]
            x[..., columns] = values if strength == 1 else x[..., columns].lerp(values, strength)
        return x

    with hooked(model, overwrite):
        yield


def padded(model: Any, prompts: Ids) -> dict[str, Tensor]:
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(p)) + list(p) for p in prompts])
    mask = torch.tensor([[0] * (longest - len(p)) + [1] * len(p) for p in prompts])
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def last_logits(model: Any, prompts: Ids, keep: int = 1) -> Tensor:
    """[prompts, keep, vocabulary], in float32."""
    batch = padded(model, prompts)
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    logits: Tensor = model(
        **batch, position_ids=positions, logits_to_keep=keep, use_cache=False
    ).logits
    return logits.float()


def generate(model: Any, prompts: Ids, stop: Sequence[int], limit: int) -> list[list[int]]:
    """Greedy replies, each up to but without its stop token."""
    return complete(model, padded(model, prompts), stop, limit)


def complete(
    model: Any, batch: dict[str, Tensor], stop: Sequence[int], limit: int, cache: Any = None
) -> list[list[int]]:
    """The same for padded prompts, whose first tokens may be in a cache."""
    rows = model.generate(**batch, generation_config=greedy(stop, limit), past_key_values=cache)
    return [until(stop, row) for row in rows[:, batch["input_ids"].shape[1] :].tolist()]


def greedy(stop: Sequence[int], limit: int) -> Any:
    settings: Any = transformers.GenerationConfig
    return settings(do_sample=False, max_new_tokens=limit, eos_token_id=stop, pad_token_id=stop[0])


def until(stop: Sequence[int], row: Sequence[int]) -> list[int]:
    return list(takewhile(lambda token: token not in stop, row))


def attribution(model: Any, prompts: Ids, answers: Ids) -> Tensor:
    """Σ ∂ℓ/∂a · a over the items and the positions that predict their answers, as a site table."""
    sites: list[Tensor] = []

    def keep(layer: int, family: str, x: Tensor) -> Tensor:
        sites.append(x.requires_grad_())
        return x

    targets = padded(model, answers)
    ids, real = targets["input_ids"], targets["attention_mask"]
    with hooked(model, keep):
        texts = [[*prompt, *answer[:-1]] for prompt, answer in zip(prompts, answers, strict=True)]
        scores = last_logits(model, texts, ids.shape[1]).log_softmax(-1).gather(2, ids[..., None])
    gradients = torch.autograd.grad(
        (scores[..., 0] * real / real.sum(1, keepdim=True)).sum(), sites
    )
    tail = slice(-ids.shape[1], None)
    sums = [
        (g[:, tail].double() * a[:, tail].detach() * real[..., None]).sum((0, 1))
        for g, a in zip(gradients, sites, strict=True)
    ]
    return torch.cat(sums).view(len(model.get_decoder().layers), -1)
