"""S1: whether batching changes any bit on this device. Every start checks it."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from qwen_lesion import fixtures, readout
from qwen_lesion.fixtures import Item
from qwen_lesion.prereg.design import prompts
from qwen_lesion.prereg.design.schema import Protocol
from qwen_lesion.prereg.stored import digest
from qwen_lesion.qwen3 import Lesion
from qwen_lesion.readout import Reader
from qwen_lesion.runner import console


def check(protocol: Protocol, reader: Reader) -> tuple[bool, str]:
    """Whether the batch changes no bit, and a digest that tells this device's numbers.

    Both branches run under a made-up lesion: a few items alone, and those among enough others
    to fill a pass, in two orders and at two batch sizes.
    """
    model, labels = reader.model, protocol["confidence"]["labels"]
    cut = Lesion(heads={(0, 0): torch.ones(model.config.head_dim)}, neurons={(0, 0): 1.0})

    def draw(count: int, partition: str) -> list[Item]:
        sets = (fixtures.draw(t, fixtures.mix(t, count), 0, partition) for t in fixtures.TASKS)
        return [item for items in sets for item in items]

    def bits(items: Sequence[Item], batch_size: int) -> list[str]:
        sized = replace(reader, batch_size=min(batch_size, reader.batch_size))
        texts = [item.question for item in items]
        answers = readout.replies(sized, texts, prompts.answer_frame(protocol), cut, 3, labels)
        texts = [prompts.confidence_question(protocol, item.problem) for item in items]
        ratings = readout.replies(
            sized, texts, prompts.confidence_frame(protocol, 2), cut, 1, labels
        )
        return [
            digest([[r.text, r.labels, r.state.tolist()] for r in pair])
            for pair in zip(answers, ratings, strict=True)
        ]

    few = draw(2, "alone")
    many = few + draw(readout.STEP_TOKENS[model.device.type] // 128, "together")
    trials = [(few, 1), (many, len(many)), (many[::-1], 7)]
    alone, together, backwards = (bits(*t) for t in console.progress("batch check", trials))
    return together[: len(few)] == alone and together == backwards[::-1], digest(alone)
