"""Everything that the model is shown. The two branches share nothing but the problem (S11)."""

from collections.abc import Sequence
from itertools import zip_longest

from qwen_lesion import fixtures
from qwen_lesion.fixtures import Item
from qwen_lesion.prereg.design.protocol import Protocol, off_target
from qwen_lesion.readout import Frame

FORMATS = (1, 2, 3)


def answer_question(task: str, problem: str) -> str:
    return f"{problem}\n{fixtures.INSTRUCTIONS[task]}"


def answer_frame(protocol: Protocol) -> Frame:
    """S14: the registered protocol gives no system line and no worked examples."""
    answer = protocol["answer"]
    examples = [(answer_question(e["task"], e["problem"]), e["reply"]) for e in answer["examples"]]
    return Frame(answer["system"], tuple(examples))


def confidence_question(protocol: Protocol, problem: str) -> str:
    """S12: the question follows the problem, without the answer instruction."""
    return f"{problem}\n{protocol['confidence']['question']}"


def confidence_frame(protocol: Protocol, number: int, history: str = "") -> Frame:
    """S14: format 1 is the question alone, 2 adds the system line, and 3 the demonstrations."""
    confidence = protocol["confidence"]
    shown = confidence["demonstrations"] if number >= 3 else []
    examples = tuple((confidence_question(protocol, d["problem"]), d["reply"]) for d in shown)
    return Frame(confidence["system"] if number >= 2 else "", examples, history)


def history_items(protocol: Protocol, support: Sequence[Item]) -> list[Item]:
    """S28: the first four support items of the target and three of each other task, interleaved."""
    counts = {protocol["target"]: protocol["history"]["target_items"]}
    counts |= dict.fromkeys(off_target(protocol), protocol["history"]["off_target_items"])
    by_task = [[item for item in support if item.task == task][:n] for task, n in counts.items()]
    return [item for turn in zip_longest(*by_task) for item in turn if item is not None]


def history(protocol: Protocol, entries: Sequence[tuple[Item, str, bool]]) -> str:
    """S28: one block of (item, reply, whether it was right), to stand ahead of the problem."""
    lines = [
        f"{item.problem}\nYour answer: {reply} ({'right' if right else 'wrong'})"
        for item, reply, right in entries
    ]
    return "\n".join([protocol["history"]["introduction"], *lines, "", "New problem:", ""])
