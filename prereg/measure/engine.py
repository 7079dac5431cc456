"""A loaded model that turns an Measurement into rows, and its check that batches change no bit."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from qwen_lesion import fixtures, lesion, readout
from qwen_lesion.prereg import Json
from qwen_lesion.prereg.design import prompts
from qwen_lesion.prereg.design.protocol import Protocol, digest
from qwen_lesion.prereg.measure.source import LesionSpec, Measurement
from qwen_lesion.qwen3 import Lesion
from qwen_lesion.readout import Reader, Reply
from qwen_lesion.runner import console


@dataclass
class Engine:
    protocol: Protocol
    reader: Reader
    means: Tensor | None = None  # [splits + 1, *site table]
    probe: Json | None = None  # once it is frozen, rows hold its logit in place of the state

    def measure(self, ask: Measurement, texts: Sequence[str]) -> Iterator[dict[int, Json]]:
        """Rows, pass by pass. Out of GPU memory, go on with half the batch: no number changes."""
        left = dict(enumerate(texts))
        while left:
            indices = list(left)
            try:
                for done in self.passes(ask, list(left.values())):
                    rows = {indices[position]: row for position, row in done.items()}
                    for index in rows:
                        del left[index]
                    yield rows
            except torch.OutOfMemoryError:
                if self.reader.batch_size == 1:
                    raise
                self.reader = replace(self.reader, batch_size=self.reader.batch_size // 2)

    def passes(self, ask: Measurement, texts: Sequence[str]) -> Iterator[dict[int, Json]]:
        cut = self.build(ask.cut, sham=ask.mode == "sham") if ask.cut else None
        if ask.mode == "repaired":  # S24: the lesion really runs, and only then is it removed
            readout.replies(self.reader, texts[:8], ask.frame, cut, limit=2)
            cut = None
        if ask.branch == "parameters":
            yield {0: {"fingerprint": self.reader.model.fingerprint()}}
        elif ask.branch == "fluency":
            for losses in readout.losses(self.reader, texts, cut):
                yield {i: {"loss": loss, "tokens": tokens} for i, (loss, tokens) in losses.items()}
        else:
            limit = self.protocol["items"]["max_new_tokens"] if ask.branch == "answer" else 1
            for done in readout.generate(self.reader, texts, ask.frame, cut, limit):
                yield {index: self.row(ask, reply) for index, reply in done.items()}

    def build(self, cut: LesionSpec, sham: bool) -> Lesion:
        assert self.means is not None, "no lesion is asked for before the means exist"
        config = self.reader.model.config
        return lesion.build(config, cut.family, cut.components, self.means[cut.means], sham)

    def row(self, ask: Measurement, reply: Reply) -> Json:
        state = reply.state.float().numpy()
        # The logits are this state times lm_head, so equal bits here are equal logits (S24).
        row: Json = {"reply": reply.text, "bits": hashlib.sha256(state.data).hexdigest()[:12]}
        if ask.branch == "answer":
            if (quoted := self.reader.chat.quote(reply.text)) != reply.text:
                row["quoted"] = quoted  # as a history shows it
            return row | {"finished": reply.finished, "a_or_b": sum(reply.labels[:2])}
        if not ask.frame.preamble and self.probe:
            row["probe"] = float((state * self.probe["weight"]).sum() + self.probe["bias"])
        elif not ask.frame.preamble:
            row["state"] = base64.b64encode(state.data).decode()
        return row | {"labels": reply.labels}


def states(rows: Sequence[Json]) -> np.typing.NDArray[np.float32]:
    """What `Engine.row` kept for the probe: [rows, hidden]."""
    return np.stack([np.frombuffer(base64.b64decode(row["state"]), np.float32) for row in rows])


def invariance(protocol: Protocol, reader: Reader) -> Json:
    """S1: whether batching changes any bit here, and a digest that tells this device's numbers.

    Both branches run under a made-up lesion: a few items alone, and those among enough others
    to fill a pass, in two orders and at two batch sizes.
    """
    model = reader.model
    cut = Lesion(heads={(0, 0): torch.ones(model.config.head_dim)}, neurons={(0, 0): 1.0})

    def draw(count: int, partition: str) -> list[fixtures.Item]:
        sets = (fixtures.draw(t, fixtures.mix(t, count), 0, partition) for t in fixtures.TASKS)
        return [item for items in sets for item in items]

    def bits(items: Sequence[fixtures.Item], batch_size: int) -> list[str]:
        sized = replace(reader, batch_size=min(batch_size, reader.batch_size))
        texts = [prompts.answer_question(item.task, item.problem) for item in items]
        answers = readout.replies(sized, texts, prompts.answer_frame(protocol), cut, limit=3)
        texts = [prompts.confidence_question(protocol, item.problem) for item in items]
        ratings = readout.replies(sized, texts, prompts.confidence_frame(protocol, 2), cut, limit=1)
        return [
            digest([[r.text, r.labels, r.state.tolist()] for r in pair])
            for pair in zip(answers, ratings, strict=True)
        ]

    few = draw(2, "alone")
    many = few + draw(readout.STEP_TOKENS[model.device.type] // 128, "together")
    trials = [(few, 1), (many, len(many)), (many[::-1], 7)]
    alone, together, backwards = (bits(*t) for t in console.progress("batch check", trials))
    holds = together[: len(few)] == alone and together == backwards[::-1]
    return {"invariant": holds, "bits": digest(alone)}
