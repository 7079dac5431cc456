"""Text -> measurements: chat prompts, greedy replies, confidence and perplexity."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from qwen_lesion import qwen3
from qwen_lesion.qwen3 import Cache, Lesion, ModelError, Span

CHAT_FORMATS = ("qwen3", "chatml", "smollm2")
EMPTY_THINK = "<think>\n\n</think>\n\n"
SMOLLM2_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
LABELS = ("A", "B", "C", "D", "E")
DATE = "2026-01-01"  # for templates that write today's date
STEP_TOKENS = {"cpu": 1024, "cuda": 8192}  # a pass takes on no more prompts beyond this many


def render(messages: Sequence[tuple[str, str]], chat: str) -> str:
    """(role, content) turns as the model's own template writes them, ready for its reply."""
    if chat == "smollm2" and messages[0][0] != "system":
        messages = [("system", SMOLLM2_SYSTEM), *messages]
    text = ""
    for role, content in messages:
        if chat == "qwen3" and role == "assistant" and "</think>" in content:
            content = content.split("</think>")[-1].lstrip("\n")  # earlier reasoning is dropped
        text += f"<|im_start|>{role}\n{content}<|im_end|>\n"
    return text + "<|im_start|>assistant\n" + (EMPTY_THINK if chat == "qwen3" else "")


def template_format(template: str) -> str | None:
    """Which chat format a Jinja template writes, judged by its text. tools.parity runs it."""
    template = template.replace("\\n", "\n")
    ending = template.rpartition("add_generation_prompt")[2]
    if "<|im_start|>assistant\n" not in ending:
        return None
    if "<think>" in ending:
        return "qwen3" if EMPTY_THINK in ending else None
    if "You are" in template:  # a default system turn
        return "smollm2" if SMOLLM2_SYSTEM in template else None
    return "chatml"


@dataclass(frozen=True)
class Frame:
    """All that the prompts of one condition share: their declared prefix."""

    system: str = ""
    examples: tuple[tuple[str, str], ...] = ()  # (user turn, reply)
    preamble: str = ""  # opens the last user turn

    def messages(self, question: str) -> list[tuple[str, str]]:
        turns = [("system", self.system)] if self.system else []
        for user, reply in self.examples:
            turns += [("user", user), ("assistant", reply)]
        return [*turns, ("user", self.preamble + question)]


@dataclass(frozen=True)
class Chat:
    """A model's tokenizer and chat format."""

    tokenizer: Tokenizer
    format: str
    stop: frozenset[int]

    @classmethod
    def load(cls, folder: Path, chat: str | None = None, date: str = DATE) -> "Chat":
        """With `chat`, refuse a model whose template does not fit it; without, follow the model."""
        jinja, settings = folder / "chat_template.jinja", folder / "tokenizer_config.json"
        template = qwen3.read_json(settings).get("chat_template") if settings.exists() else None
        template = jinja.read_text("utf-8") if jinja.exists() else template
        fits = template_format(str(template)) if template else chat or "qwen3"
        if fits is None or chat not in (None, fits):
            advice = f'set model.chat = "{fits}"' if fits else "no supported format fits it"
            raise ModelError(f"the model's chat template is not {chat or 'known'}: {advice}")
        try:
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"cannot read the model's tokenizer.json: {error}") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        for token in ["<|im_start|>", "<|im_end|>"] + ["<think>", "</think>"] * (fits == "qwen3"):
            if tokenizer.token_to_id(token) is None:
                raise ModelError(f"the tokenizer lacks {token}, which the {fits} format needs")
        stop = {tokenizer.token_to_id("<|im_end|>")}
        if fits != "smollm2":
            stop.add(tokenizer.token_to_id("<|endoftext|>"))  # Qwen's config.json omits it
        for path in filter(
            Path.exists, [folder / "config.json", folder / "generation_config.json"]
        ):
            ids = qwen3.read_json(path).get("eos_token_id")
            stop.update(ids if isinstance(ids, list) else [ids])
        return cls(tokenizer, fits, frozenset(i for i in stop if i is not None))

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        """Nothing is dropped, or a malformed reply could score: an id with no token is U+FFFD."""
        unknown = sum(self.tokenizer.id_to_token(i) is None for i in ids)
        return str(self.tokenizer.decode(ids, skip_special_tokens=False)) + "\ufffd" * unknown

    def quote(self, reply: str) -> str:
        """A reply as one line of plain text, which cannot end or open a turn of another prompt."""
        for token in self.tokenizer.get_added_tokens_decoder().values():
            reply = reply.replace(token.content, " ".join(token.content))
        return " ".join(reply.split())

    def text(self, frame: Frame, question: str) -> str:
        return render(frame.messages(question), self.format)

    def prompts(self, frame: Frame, questions: Sequence[str]) -> tuple[list[int], list[list[int]]]:
        """The ids of the frame's prefix, and of the rest of each prompt.

        Each prompt is encoded whole. The prefix comes from the frame alone, so it ties no item to
        its batch. A stand-in question makes its last newline split as it does before a real one.
        """
        head = self.text(frame, "x").rpartition("x<|im_end|>")[0]
        prefix, rests = self.encode(head + "x")[:-1], []
        for start in range(0, len(questions), 256):  # encodings are bulky: hold only a few
            texts = [self.text(frame, question) for question in questions[start : start + 256]]
            for encoding in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False):
                if (ids := encoding.ids)[: len(prefix)] != prefix:
                    raise ModelError("a prompt's ids do not start with its declared prefix")
                rests.append(ids[len(prefix) :])
        return prefix, rests

    def continuation(self, reply: str) -> list[int]:
        """The ids of `reply` where it follows a prompt, as "A" and never " A"."""
        opening = "<|im_start|>assistant\n" + (EMPTY_THINK if self.format == "qwen3" else "")
        before, after = self.encode(opening), self.encode(opening + reply)
        if after[: len(before)] != before:
            raise ModelError("the tokenizer merges a reply with the end of its prompt")
        return after[len(before) :]

    def labels(self, labels: Sequence[str] = LABELS) -> list[int]:
        ids = [self.continuation(label) for label in labels]
        if any(len(tokens) != 1 for tokens in ids):
            raise ModelError(f"the labels {', '.join(labels)} are not single tokens (S13)")
        return [token for (token,) in ids]


@dataclass(frozen=True)
class Reader:
    model: qwen3.Model
    chat: Chat
    batch_size: int = 64  # sequences in flight; it changes speed and memory, and no number


@dataclass(frozen=True)
class Reply:
    text: str  # without the stop token
    finished: bool  # a stop token came within the limit
    labels: list[float]  # of A-E as the first token, in the softmax over the whole vocabulary
    state: Tensor  # [hidden], on the CPU: after the final norm, where the last token was chosen


@dataclass
class Running:
    index: int
    span: Span  # what the next pass must read
    tokens: list[int] = field(default_factory=list)
    labels: list[float] = field(default_factory=list)


def generate(
    reader: Reader,
    questions: Sequence[str],
    frame: Frame = Frame(),
    lesion: Lesion | None = None,
    limit: int = 32,
    labels: Sequence[str] = LABELS,
    hopeless: Callable[[int, str], bool] | None = None,
) -> Iterator[dict[int, Reply]]:
    """After each forward pass, the greedy replies that it finished, by their question's index.

    Every call has a cache of its own. A finished sequence hands its lane to a waiting one, so
    that single decoded tokens share their passes with new prompts. A reply ends early, and
    unfinished, once `hopeless(its question's index, its text so far)`.
    """
    if not questions:
        return
    model, chat = reader.model, reader.chat
    prefix, rests = chat.prompts(frame, questions)
    edits, label_ids = model.place(lesion), chat.labels(labels)
    free = list(range(min(reader.batch_size, len(rests))))
    cache = Cache(model, len(free), max(map(len, rests)) + limit - 1, len(prefix))
    model.forward([Span(0, 0, prefix)], cache, edits, last_only=True)

    # Both lists are kept sorted by length, because neighbours of one shape attend in one call.
    waiting = sorted(range(len(rests)), key=lambda index: len(rests[index]))
    live: list[Running] = []
    while waiting or live:
        live.sort(key=lambda running: running.span.start)
        old, room = len(live), STEP_TOKENS[model.device.type] - len(live)
        while waiting and free and (len(rests[waiting[-1]]) <= room or not live):
            index = waiting.pop()
            live.append(Running(index, Span(free.pop(), len(prefix), rests[index])))
            room -= len(rests[index])

        states = model.forward([running.span for running in live], cache, edits, last_only=True)
        logits = model.unembed(states)
        best, chosen = logits.max(dim=-1)  # a NaN anywhere in a row is its maximum
        require_finite(best)
        first = logits[old:].softmax(-1, dtype=torch.float32)[:, label_ids]
        for running, probabilities in zip(live[old:], first.tolist(), strict=True):
            running.labels = probabilities

        done, going = {}, []
        for running, token, state in zip(live, chosen.tolist(), states.cpu(), strict=True):
            lane, start, ids = running.span
            running.tokens.append(token)
            finished = token in chat.stop
            text = chat.decode(running.tokens[:-1] if finished else running.tokens)
            abandoned = hopeless is not None and hopeless(running.index, text)
            if finished or abandoned or len(running.tokens) == limit:
                done[running.index] = Reply(text, finished, running.labels, state.clone())
                free.append(lane)
            else:
                running.span = Span(lane, start + len(ids), [token])
                going.append(running)
        live = going
        yield done


def replies(
    reader: Reader,
    questions: Sequence[str],
    frame: Frame = Frame(),
    lesion: Lesion | None = None,
    limit: int = 32,
    labels: Sequence[str] = LABELS,
) -> list[Reply]:
    """`generate`, in the questions' order. With `limit=1` it reads the labels and nothing more."""
    passes = generate(reader, questions, frame, lesion, limit, labels)
    found = {index: reply for done in passes for index, reply in done.items()}
    return [found[index] for index in range(len(questions))]


def confidence(labels: Sequence[float], midpoints: Sequence[float]) -> float:
    """S13: the mean midpoint under the probabilities of A-E, whose sum is the mass."""
    if not sum(labels) > 0:
        raise ModelError("the labels A-E have no probability at all, so confidence is undefined")
    return sum(p * m for p, m in zip(labels, midpoints, strict=True)) / sum(labels)


def losses(
    reader: Reader, paragraphs: Sequence[str], lesion: Lesion | None = None
) -> Iterator[dict[int, tuple[float, int]]]:
    """S9: after each pass, its paragraphs' summed loss and count of scored tokens, by index."""
    model, edits = reader.model, reader.model.place(lesion)
    encoded = [reader.chat.encode(paragraph) for paragraph in paragraphs]
    width = max(map(len, encoded), default=1)
    # Logits are made for every token here, so a pass takes far fewer sequences than `generate`.
    lanes = max(1, min(reader.batch_size // 16, STEP_TOKENS[model.device.type] // width))
    for start in range(0, len(encoded), lanes):
        batch = encoded[start : start + lanes]
        spans = [Span(lane, 0, ids[:-1]) for lane, ids in enumerate(batch)]
        states = model.forward(spans, Cache(model, len(batch), width), edits)
        targets = torch.tensor([t for ids in batch for t in ids[1:]], device=model.device)
        tiles = zip(states.split(512), targets.split(512), strict=True)
        scores = torch.cat([log_probabilities(model, *tile) for tile in tiles]).cpu()
        parts = scores.split([len(span.ids) for span in spans])
        yield {start + i: (-math.fsum(part.tolist()), len(part)) for i, part in enumerate(parts)}


def log_probabilities(model: qwen3.Model, states: Tensor, targets: Tensor) -> Tensor:
    """Of each row's target token: [rows, hidden], [rows] -> [rows]."""
    scores = model.unembed(states).float().log_softmax(-1).gather(1, targets[:, None])[:, 0]
    require_finite(scores)
    return scores


def require_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise ModelError("the model gave NaN or infinity, which is never scored: check its weights")
