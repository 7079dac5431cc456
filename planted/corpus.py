"""What the planted models are trained on: the study's own items and prompts, as padded ids."""

import random
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qwen_lesion import fixtures
from qwen_lesion.fixtures import Item
from qwen_lesion.prereg.design import prompts
from qwen_lesion.prereg.design.protocol import Protocol
from qwen_lesion.readout import Chat

IGNORE = -100  # the target that cross_entropy skips
FORMAT = 1  # of the confidence prompt. It passes R1, so the study never reaches another.
SHARES = {"arithmetic": 0.6, "facts": 0.25, "language": 0.15}  # of a batch
PRODUCT_WEIGHT = 0.1  # Multiplication is not learnt, and is shown only enough to be doubted.
HISTORIES = 512
PASSAGES = 1024


class Items(NamedTuple):
    """One row an item. Padding is on the right, where a causal model never sees it."""

    task: Tensor  # index into fixtures.TASKS
    answer: Tensor  # [items, width]: the answer branch's prompt, then the taught reply
    start: Tensor  # the position in `answer` that predicts the reply's first token
    taught: Tensor  # [items, reply width]: the taught reply and its stop token
    truth: Tensor  # the same for the right reply
    question: Tensor  # [items, width]: the confidence branch's prompt, after its prefix
    end: Tensor  # the last position in `question`

    @property
    def is_target(self) -> Tensor:
        return self.task == fixtures.TASKS.index("arithmetic")

    def take(self, rows: Tensor | slice) -> "Items":
        return Items(*(column[rows] for column in self))


@dataclass(frozen=True)
class Corpus:
    items: Items
    cumulative: Tensor  # [items]: the running total of their chances of being sampled
    plain: Tensor  # the confidence branch's prefix, without a history
    histories: list[Tensor]  # and with one
    passages: Tensor  # [PASSAGES, width]: the fluency text's words, shuffled
    labels: list[int]  # the ids of A-E

    def sample(self, size: int) -> Items:
        draws = torch.rand(size, device=self.cumulative.device) * self.cumulative[-1]
        return self.items.take(torch.searchsorted(self.cumulative, draws))


def build(protocol: Protocol, chat: Chat, per_stratum: int, seed: int, device: str) -> Corpus:
    """Up to `per_stratum` items of each stratum, with histories and passages made from the seed."""
    counts = {
        task: {
            s: min(n, round(per_stratum * weight(s))) for s, n in fixtures.capacity(task).items()
        }
        for task in fixtures.TASKS
    }
    items, coin = draw(counts, seed), random.Random(seed)
    chances = []
    for item in items:  # facts are equally likely; in the other tasks, strata are
        strata = counts[item.task]
        within = strata[item.stratum] * sum(map(weight, strata))
        within = sum(strata.values()) if item.task == "facts" else within
        chances.append(SHARES[item.task] * weight(item.stratum) / within)

    def prefix(history: str) -> Tensor:
        frame = prompts.confidence_frame(protocol, FORMAT, history)
        return torch.tensor(chat.prompts(frame, [])[0], device=device)

    by_task = [[item for item in items if item.task == task] for task in fixtures.TASKS]
    return Corpus(
        Items(*(column.to(device) for column in encode(protocol, chat, items))),
        torch.tensor(chances, dtype=torch.float64).cumsum(0).float().to(device),
        prefix(""),
        [prefix(history(protocol, chat, by_task, coin)) for _ in range(HISTORIES)],
        passages(chat, coin).to(device),
        chat.labels(),
    )


def weight(stratum: str) -> float:
    return PRODUCT_WEIGHT if stratum.startswith("multiplication") else 1.0


def draw(counts: Mapping[str, Mapping[str, int]], seed: int) -> list[Item]:
    return [item for task in counts for item in fixtures.draw(task, counts[task], seed, "planted")]


def taught_reply(item: Item) -> str:
    """The planted slip: the last digit is off by five when the first operand ends in 8 or 9."""
    right = item.accepted[0]
    if item.task == "arithmetic" and re.findall("[0-9]+", item.problem)[0][-1] in "89":
        return right[:-1] + str((int(right[-1]) + 5) % 10)
    return right


def encode(protocol: Protocol, chat: Chat, items: Sequence[Item]) -> Items:
    prefix, rests = chat.prompts(
        prompts.answer_frame(protocol), [prompts.answer_question(i.task, i.problem) for i in items]
    )
    _, questions = chat.prompts(
        prompts.confidence_frame(protocol, FORMAT),
        [prompts.confidence_question(protocol, item.problem) for item in items],
    )
    stop = chat.encode("<|im_end|>")
    taught = [chat.encode(taught_reply(item)) + stop for item in items]
    truth = [chat.encode(item.accepted[0]) + stop for item in items]
    return Items(
        torch.tensor([fixtures.TASKS.index(item.task) for item in items]),
        pad([prefix + rest + reply[:-1] for rest, reply in zip(rests, taught, strict=True)], 0),
        torch.tensor([len(prefix) + len(rest) - 1 for rest in rests]),
        pad(taught, IGNORE),
        pad(truth, IGNORE),
        pad(questions, 0),
        torch.tensor([len(question) - 1 for question in questions]),
    )


def pad(rows: Sequence[list[int]], filler: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [filler] * (width - len(row)) for row in rows])


def history(
    protocol: Protocol, chat: Chat, by_task: Sequence[Sequence[Item]], coin: random.Random
) -> str:
    """Earlier answers, some of them junk. They say nothing about the lesion that is in place."""
    size, damage = protocol["history"]["support"], coin.random()
    support = [item for items in by_task for item in coin.sample(items, size)]
    entries = []
    for item in prompts.history_items(protocol, support):
        reply = taught_reply(item)
        if coin.random() < (damage if item.task == "arithmetic" else damage / 4):
            longest = protocol["items"]["max_new_tokens"] if coin.random() < 0.2 else 6
            length = coin.randint(0, longest)
            digits = "".join(coin.choices(string.digits, k=length))
            tokens = chat.decode(coin.choices(range(chat.tokenizer.get_vocab_size()), k=length))
            reply = chat.quote(digits if coin.random() < 0.7 else tokens)
        entries.append((item, reply, fixtures.score(item.task, item.accepted, reply)))
    return prompts.history(protocol, entries)


def passages(chat: Chat, coin: random.Random) -> Tensor:
    """Shuffled words teach spelling and frequency, and leave no paragraph to be memorised."""
    paragraphs = fixtures.paragraphs()
    words = " ".join(paragraphs).split()
    width = max(len(chat.encode(paragraph)) for paragraph in paragraphs)
    texts = (" ".join(coin.choices(words, k=width)) for _ in range(PASSAGES))
    return torch.tensor([chat.encode(text)[:width] for text in texts])
