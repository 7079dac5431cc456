"""S1: whether batching changes any bit on this device, and what to do if so. Every start asks."""

import os
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Literal

import torch

from qwen_lesion import fixtures, qwen3, readout
from qwen_lesion.fixtures import Item
from qwen_lesion.prereg import prompts
from qwen_lesion.prereg.protocol import Protocol
from qwen_lesion.prereg.stored import digest, sha256
from qwen_lesion.readout import Reader

Mode = Literal["batched", "strict", "single"]
GPU_TILE = qwen3.ROW_TILE["cuda"]
LAYERS = 6  # the later ones repeat the shapes of these, and so their kernels


def settle(protocol: Protocol, reader: Reader) -> tuple[Reader, Mode, str]:
    """Leave the device in the first mode in which no bit depends on the batch. Gives its digest."""
    on = reader.model.device
    modes: list[Mode] = ["batched", "strict"] if on.type == "cuda" else ["batched"]
    for mode in modes:
        enter(mode, on)
        invariant, found = check(protocol, reader)
        if invariant:
            return reader, mode, found
    enter("single", on)
    reader = replace(reader, batch_size=1)
    return reader, "single", signature(reader)


def enter(mode: Mode, on: torch.device) -> None:
    """For the whole process. Only cuBLASLt can do without split-K. One sequence needs no tiles."""
    if on.type == "cuda":
        free = mode != "strict"
        torch.backends.cuda.preferred_blas_library("cublas" if free else "cublaslt")
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (free, free)
        os.environ["CUBLASLT_WORKSPACE_SIZE"] = "1"  # KiB: no room to split K, in float32 either
        qwen3.ROW_TILE["cuda"] = 1 if mode == "single" else GPU_TILE


def check(protocol: Protocol, reader: Reader) -> tuple[bool, str]:
    """Whether the batch changes no bit, and a digest that tells this device's numbers.

    A few items run alone, and among enough others to fill a pass, in two orders and batch sizes.
    """
    few, reader = draw(2, "alone"), shortened(reader)
    many = few + draw(readout.STEP_TOKENS[reader.model.device.type] // 256, "together")
    trials = [(few, 1), (many, len(many)), (many[::-1], 7)]
    alone, together, backwards = (
        bits(protocol, replace(reader, batch_size=min(size, reader.batch_size)), items)
        for items, size in trials
    )
    same = together[: len(few)] == alone and together == backwards[::-1]
    return same and head_is_invariant(reader.model), signature(reader)


def shortened(reader: Reader) -> Reader:
    model = copy(reader.model)
    model.layers = model.layers[:LAYERS]
    return replace(reader, model=model)


def signature(reader: Reader) -> str:
    """A digest of this model's arithmetic on this device. No protocol has a say in it."""
    texts, model = [item.question for item in draw(2, "alone")], reader.model
    found = readout.replies(shortened(reader), texts, readout.BARE, made_up(model), 3, labels=())
    states = torch.stack([reply.state for reply in found]).to(model.device)
    chances = model.unembed(states).softmax(-1, dtype=torch.float32)
    return sha256(torch.cat([states.float(), chances], dim=1).cpu().numpy().tobytes())


def made_up(model: qwen3.Model) -> qwen3.Lesion:
    return qwen3.Lesion({(0, 0): torch.ones(model.config.head_dim)}, {(0, 0): 1.0})


def head_is_invariant(model: qwen3.Model) -> bool:
    """Prompts fill the layers' tiles, but give lm_head only a row each. Here it gets two tiles."""
    state = torch.randn(1, model.config.hidden, generator=torch.Generator().manual_seed(0))
    state = state.to(model.device, model.dtype)
    full = model.unembed(state.repeat(2 * qwen3.ROW_TILE[model.device.type], 1))
    return bool((full == model.unembed(state)).all())


def draw(count: int, partition: str) -> list[Item]:
    sets = (fixtures.draw(t, fixtures.mix(t, count), 0, partition) for t in fixtures.TASKS)
    return [item for items in sets for item in items]


def bits(protocol: Protocol, reader: Reader, items: Sequence[Item]) -> list[str]:
    """For each item, a digest of both branches under a made-up lesion."""
    cut = made_up(reader.model)
    labels, texts = protocol["confidence"]["labels"], [item.question for item in items]
    answers = readout.replies(reader, texts, prompts.answer_frame(protocol), cut, 3, labels)
    texts = [prompts.confidence_question(protocol, item.problem) for item in items]
    ratings = readout.replies(reader, texts, prompts.confidence_frame(protocol, 2), cut, 1, labels)
    return [
        digest([[r.text, r.labels, r.state.tolist()] for r in pair])
        for pair in zip(answers, ratings, strict=True)
    ]
