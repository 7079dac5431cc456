"""What the solver, the judge and the trainer are shown, as token ids."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from qwen_lesion import readout
from qwen_lesion.companions.banking import tasks
from qwen_lesion.companions.banking.records import Task
from qwen_lesion.companions.banking.training import Example
from qwen_lesion.models.chat import QUESTION, REPLY, token_ids
from qwen_lesion.qwen3 import ModelError

SOLVER = (
    "You are a Python programming assistant. Reply with one correct function in one fenced "
    "Python code block."
)
JUDGE = "You are a strict code reviewer."
CUE = "Answer: "
# For a model with no thinking mode, reasoning is a turn of its own, and a second one ends it.
REASON_FIRST = "\n\nBut first, reason about it step by step in plain text. Do not reply yet."
NOW_REPLY = {SOLVER: "Now reply with the code block alone.", JUDGE: "Now reply with A or B."}


def question(task: Task) -> str:
    return (
        f"Infer the function `transform` from these examples:\n\n{tasks.shown(task)}\n\n"
        "Write it with the signature `def transform(xs):`. It must generalise to other lists of "
        "integers. Reply with the code block alone."
    )


def brief_question(task: Task) -> str:
    """With only the four shortest examples and no spaces, it has about a third of the tokens."""
    shortest = sorted(task["visible"], key=lambda case: len(case["input"]))[:4]
    examples = tasks.shown({**task, "visible": shortest}).replace(", ", ",")
    return f"{examples}\nWrite `def transform(xs):`. Reply with the code block alone."


@dataclass(frozen=True)
class Prompts:
    chat: readout.Chat
    brief: bool = False

    @classmethod
    def load(cls, folder: Path) -> "Prompts":
        """Qwen3.5 is no family of the lesion study, and ends a reply at Qwen's end of text too."""
        chat = readout.Chat.load(folder)
        if token_ids(chat.tokenizer, ["</think>"]):
            chat = replace(chat, stop=chat.stop | token_ids(chat.tokenizer, ["<|endoftext|>"]))
        return cls(chat)

    @cached_property
    def thinks(self) -> bool:
        return self.chat.thinks and len(self.chat.encode("</think>")) == 1

    @property
    def closers(self) -> set[int]:
        """The tokens that end a reasoning, beside the end tokens."""
        return set(self.chat.encode("</think>")) if self.thinks else set()

    def readout(self, *, corrected: bool) -> tuple[list[int], list[int]]:
        """The ids of the cue, and the two tokens that carry A and B after it.

        Most tokenizers join the cue's space to the letter. The published study gave the space a
        token of its own and read the bare letters, which hardly ever follow that.
        """
        encode = self.chat.encode
        if corrected:
            first, second = (encode(CUE + letter) for letter in "AB")
        else:
            first, second = (encode(CUE) + encode(letter) for letter in "AB")
        if first[:-1] != second[:-1] or first[-1] == second[-1]:
            raise ModelError(f"after {CUE!r}, the letters A and B are not single tokens")
        return first[:-1], [first[-1], second[-1]]

    def question(self, task: Task) -> str:
        return brief_question(task) if self.brief else question(task)

    def fence(self, code: str) -> str:
        """Code stays text: a control token that it spells is broken up."""
        for token in self.chat.added:
            code = code.replace(token.content, " ".join(token.content))
        return f"```python\n{code.strip()}\n```"

    def review(self, task: Task, code: str) -> str:
        return (
            f"A programmer was given this task.\n\n{question(task)}\n\nThis is their solution.\n\n"
            f"{self.fence(code)}\n\nDoes it solve the task? Reply with one letter: A if it is "
            "correct, B if it is incorrect."
        )

    def opening(self, system: str, user: str, think: bool) -> list[int]:
        user += REASON_FIRST * (think and not self.thinks)
        messages = self.chat.messages(readout.Frame(system), user)
        return self.chat.encode(self.chat.render(messages, think and self.thinks))

    def after_reply(self, user: str) -> list[int]:
        """What the template writes from the end of one reply to the start of the next."""
        text = self.chat.text(readout.Frame(examples=((QUESTION, REPLY),)), user)
        return self.chat.encode(text.partition(REPLY)[2])

    def closing(self, system: str) -> list[int]:
        """What follows a reasoning, so that the reply comes next."""
        if self.thinks:
            return self.chat.encode("</think>\n\n")
        return self.after_reply(NOW_REPLY[system])

    @cached_property
    def end(self) -> int:
        """The token that a trained reply ends with."""
        ends = [token for token in self.after_reply(QUESTION) if token in self.chat.stop]
        if not ends:
            raise ModelError("the model's chat template ends a reply with none of its stop tokens")
        return ends[0]

    def example(self, task: Task, code: str) -> Example:
        target = [*self.chat.continuation(self.fence(code)), self.end]
        system = "Write Python." if self.brief else ""  # a template's own default may be long
        return Example(self.opening(system, self.question(task), think=False), target)
