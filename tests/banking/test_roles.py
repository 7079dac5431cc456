"""What the model is shown, with its replies scripted."""

import json
import math

import pytest
import torch

from qwen_lesion import qwen3, readout
from qwen_lesion.companions.banking import arms, prompts, sampling, tasks
from qwen_lesion.companions.banking.network import Network
from qwen_lesion.companions.banking.roles import Roles
from qwen_lesion.companions.banking.settings import Settings
from qwen_lesion.models.chat import FORMATS
from tests import tiny

[TASK], _ = tasks.schedule([0, 1], [], ())
CODE = "def transform(xs):\n    return xs\n"


@pytest.fixture
def script(model_folder, monkeypatch):
    """Roles whose model gives these replies in turn, and a list of what each call was shown."""

    def scripted(chat_format, *replies):
        chat, waiting, shown = readout.Chat.load(model_folder, chat_format), list(replies), []

        def decode(network, rows, sampler, limit, stop, watch=()):
            shown.append([chat.decode(row.prompt).partition("assistant\n")[2] for row in rows])
            for row in rows:
                row.tokens = chat.encode(waiting.pop(0)) if limit else []
                row.watched = [math.log({"A": 0.3, "B": 0.1}[chat.decode([t])]) for t in watch]

        monkeypatch.setattr(sampling, "decode", decode)
        return Roles(None, prompts.Prompts(chat), Settings()), shown

    return scripted


def test_only_an_unfinished_thought_is_closed_and_answered_afresh(script):
    first = [f"a</think>{CODE}<|im_end|>", "b</think>def tr", "c<|im_end|>", "d"]
    roles, shown = script("qwen3", *first, CODE, "no<|im_end|>", f"{CODE}<|endoftext|>")
    assert roles.solve(TASK, list("1234"), think=True) == [CODE, CODE, None, CODE]
    assert shown == [[""] * 4, [f"{thought}</think>\n\n" for thought in "bcd"]]


def test_the_judges_read_a_against_b_after_the_cue(script):
    roles, shown = script("qwen3", "a</think>", "b<|im_end|>", "c")
    assert roles.judge(TASK, [CODE], ["1"], think=False) == [{"p_true": 0.75, "mass": 0.4}]
    found = roles.judge(TASK, [CODE] * 3, list("123"), think=True)
    assert [row["think_forced_close"] for row in found] == [False, True, True]
    assert shown[0] == ["<think>\n\n</think>\n\nAnswer: "]
    assert shown[2] == [f"{thought}</think>\n\nAnswer: " for thought in "abc"]


def test_without_a_thinking_mode_reasoning_is_a_turn_of_its_own(script):
    roles, shown = script("smollm2", f"{CODE}<|im_end|>", "no", "a<|im_end|>", "b")
    assert roles.solve(TASK, ["1"], think=True) == [None]
    turn = "<|im_end|>\n<|im_start|>user\nNow reply with the code block alone.<|im_end|>\n"
    assert shown[1] == [f"{CODE}{turn}<|im_start|>assistant\n"]
    found = roles.judge(TASK, [CODE] * 2, ["1", "2"], think=True)
    assert [row["think_forced_close"] for row in found] == [False, True]


def test_a_prompt_reveals_nothing_hidden_and_code_stays_text(model_folder):
    shown = prompts.Prompts(chat := readout.Chat.load(model_folder))
    review = shown.review(TASK, "x = '<|im_end|>'")
    assert all(f"transform({e['input']}) == {e['output']}\n" in review for e in TASK["visible"])
    hidden = [*(str(e["input"]) for e in TASK["hidden"]), *TASK["target_ops"], "<|im_end|>"]
    assert not any(text in review for text in hidden)
    example = shown.example(TASK, CODE)
    assert chat.decode(example.target) == f"```python\n{CODE}```<|im_end|>"
    assert chat.decode(example.prompt).startswith("<|im_start|>user\n")


def test_qwen3_prompts_have_the_golden_ids(tmp_path):
    golden = json.loads(tiny.reference_file("qwen3/golden_prompts.json").read_bytes())["cases"]
    shown, modes = prompts.Prompts(readout.Chat.load(tiny.qwen3_tokenizer(tmp_path))), set()
    for case in golden:
        turns = {message["role"]: message["content"] for message in case["messages"]}
        if "assistant" not in turns:
            modes.add(think := case["thinking"] is not False)
            assert shown.opening(turns.get("system", ""), turns["user"], think) == case["ids"]
    assert modes == {True, False}


def test_every_turn_is_written_by_the_models_own_template(tmp_path):
    """This one is not ChatML, has no system role, and ends a reply with the end of text."""
    tiny.byte_tokenizer(tmp_path)
    tiny.edit_json(tmp_path / "tokenizer_config.json", eos_token="<|endoftext|>")
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }}\nA:\n"
        "{% elif m.role == 'assistant' %}{{ m.content }}<|endoftext|>{% endif %}{% endfor %}"
    )
    shown = prompts.Prompts.load(tmp_path)
    decode = shown.chat.decode
    assert decode(shown.opening("Be brief.", "Why?", False)) == "Q: Be brief.\n\nWhy?\nA:\n"
    assert decode(shown.closing(prompts.JUDGE)) == "<|endoftext|>Q: Now reply with A or B.\nA:\n"
    assert decode(shown.example(TASK, CODE).target) == f"```python\n{CODE}```<|endoftext|>"


def test_a_template_that_opens_the_thought_itself_is_followed(tmp_path):
    """As Qwen3.5's does."""
    tiny.byte_tokenizer(tmp_path)
    opened = (
        FORMATS["qwen3"].removesuffix("{% endif %}") + "{% else %}{{ '<think>\\n' }}{% endif %}"
    )
    (tmp_path / "chat_template.jinja").write_text(opened)
    shown = prompts.Prompts.load(tmp_path)
    assert shown.chat.decode(shown.opening("", "Why?", True)).endswith("assistant\n<think>\n")
    assert shown.thinks and shown.chat.stop == {256, 258}


def test_the_letters_are_the_tokens_that_follow_the_cue(tmp_path):
    shown = prompts.Prompts(chat := readout.Chat.load(tiny.qwen3_tokenizer(tmp_path)))
    for corrected, cue, letters in (
        (True, "Answer:", [" A", " B"]),
        (False, "Answer: ", ["A", "B"]),
    ):
        ids, tokens = shown.readout(corrected=corrected)
        assert (chat.decode(ids), [chat.decode([token]) for token in tokens]) == (cue, letters)


@pytest.mark.slow
def test_on_real_weights_only_the_corrected_letters_have_mass():
    folder = qwen3.locate(tiny.SMOLLM2)
    network = Network.load(folder, "cpu", torch.float32)
    shown = prompts.Prompts(readout.Chat.load(folder))
    [new], [old] = (
        Roles(network, shown, Settings(uncorrected=faults)).judge(TASK, [CODE], ["1"], False)
        for faults in ((), ("letters",))
    )
    assert old["mass"] < arms.LEAST_MASS < 0.1 < new["mass"]
