"""A byte-level BPE tokenizer whose merges cross words, so that the study's prompts are short."""

import random
import re

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from qwen_lesion import fixtures, readout
from qwen_lesion.planted import corpus
from qwen_lesion.prereg.design import prompts
from qwen_lesion.prereg.design.protocol import Protocol

SIZE = 2048
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
# Never merged with their neighbours: newlines, and digits outside a line of percentages.
PIECES = r"\n+|^.*%.*$|[0-9]"
# Enough items for every word to recur, and too few for their chance pairings to be merged.
SAMPLE = {"arithmetic": 90, "language": 400}


def learn(protocol: Protocol, seed: int) -> readout.Chat:
    """The tokenizer, learnt from the text that the study shows, in its chat format."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    special = "|".join(map(re.escape, SPECIAL))
    pieces = [piece for text in texts(protocol, seed) for piece in re.split(special, text)]
    tokenizer.train_from_iterator(pieces, trainer)
    stop = frozenset(SPECIAL.index(token) for token in ("<|endoftext|>", "<|im_end|>"))
    return readout.Chat(tokenizer, protocol["model"]["chat"], stop)


def texts(protocol: Protocol, seed: int) -> list[str]:
    """Both branches of a sample of items, some histories, and the fluency text once."""
    counts = {task: fixtures.mix(task, size) for task, size in SAMPLE.items()}
    items = corpus.draw(counts | {"facts": fixtures.capacity("facts")}, seed)
    found = fixtures.paragraphs()
    for item in items:
        turn = [("user", prompts.answer_question(item.task, item.problem))]
        found.append(readout.render(turn, protocol["model"]["chat"]) + item.accepted[0])
        found.append(prompts.confidence_question(protocol, ""))
    coin = random.Random(seed)
    for item in items[: SAMPLE["arithmetic"]]:
        found.append(prompts.history(protocol, [(item, item.accepted[0], coin.random() < 0.5)]))
    return found
