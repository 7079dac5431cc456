import json
import math
import random
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen_lesion import fixtures, qwen3, readout
from qwen_lesion.prereg.design import protocol
from qwen_lesion.prereg.measure import engine
from qwen_lesion.readout import Chat, Frame
from qwen_lesion.tools import parity, reference
from qwen_lesion.tools.bench import shapes, workloads
from tests import tiny

FRAME = Frame("Be brief.", (("One?", "1"), ("Two?", "2")), "Earlier:\n\n")
QUESTIONS = [f"Question {'x' * (7 * i % 23)}{i}?" for i in range(40)]
ENDING = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n"


def bits(replies):
    return [(r.text, r.finished, r.labels, r.state.tolist()) for r in replies]


def stopping(reader):
    """A random model seldom stops. This one stops at ragged lengths."""
    return replace(reader, chat=replace(reader.chat, stop=frozenset(range(0, 300, 5))))


@pytest.fixture(scope="module")
def real_chat(tmp_path_factory):
    return Chat.load(tiny.qwen3_tokenizer(tmp_path_factory.mktemp("qwen3")), "qwen3")


def test_prompts_equal_the_golden_ones(real_chat):
    golden = json.loads(tiny.reference_file("qwen3/golden_prompts.json").read_bytes())
    assert len(golden["cases"]) == 9
    for case in golden["cases"]:
        messages = [(turn["role"], turn["content"]) for turn in case["messages"]]
        text = readout.render(messages, "chatml" if case["thinking"] else "qwen3")
        assert (text, real_chat.encode(text)) == (case["text"], case["ids"]), case["name"]


def test_labels_are_the_ids_that_can_follow_the_prompt(real_chat):
    assert real_chat.labels() == [32, 33, 34, 35, 36]
    assert real_chat.stop == {151645, 151643}


def test_every_declared_prefix_starts_its_whole_prompt(real_chat):
    for frame, question in parity.conversations():
        prefix, [rest] = real_chat.prompts(frame, [question])
        assert prefix + rest == real_chat.encode(real_chat.text(frame, question))
        assert real_chat.decode(rest).startswith(question)


def test_a_question_that_merges_with_its_prefix_is_refused(real_chat):
    with pytest.raises(qwen3.ModelError, match="declared prefix"):
        real_chat.prompts(Frame(), ["\nWhy?"])


def test_smollm2_gets_its_system_turn_only_when_there_is_none():
    assert "named SmolLM" in readout.render([("user", "Hi")], "smollm2")
    assert "named SmolLM" not in readout.render([("system", "S"), ("user", "Hi")], "smollm2")


@pytest.mark.parametrize(
    ("template", "fits"),
    [
        (
            ENDING + "' }}{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}",
            "qwen3",
        ),
        ("{{ '<think>' }}" + ENDING + "' }}", "chatml"),
        (readout.SMOLLM2_SYSTEM + ENDING + "' }}", "smollm2"),
        (ENDING + "<think>\\n' }}", None),  # a model that always thinks
        ("You are Qwen" + ENDING + "' }}", None),
        ("[INST] {{ message }} [/INST]", None),
    ],
)
@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_template_that_does_not_fit_the_format_is_refused(tmp_path, template, fits, file):
    text = template if file.endswith("jinja") else json.dumps({"chat_template": template})
    (tiny.byte_tokenizer(tmp_path) / file).write_text(text)
    for chat in readout.CHAT_FORMATS:
        if chat == fits:
            assert Chat.load(tmp_path, chat).format == fits
        else:
            with pytest.raises(qwen3.ModelError, match=fits or "no supported format"):
                Chat.load(tmp_path, chat)


def test_generation_matches_transformers_with_pre_hooks(reader, model_folder, device, cut):
    reader, other = replace(stopping(reader), batch_size=5), reference.load(model_folder, device)
    ids = [reader.chat.encode(reader.chat.text(FRAME, question)) for question in QUESTIONS]
    texts = []
    for lesion in (None, cut):
        found = readout.replies(reader, QUESTIONS, FRAME, lesion, limit=6)
        with reference.lesioned(other, lesion):
            expected = reference.generate(other, ids, sorted(reader.chat.stop), 6)
            labels = reference.last_logits(other, ids)[:, 0].softmax(-1)[:, reader.chat.labels()]
        texts.append([reply.text for reply in found])
        assert texts[-1] == list(map(reader.chat.decode, expected))
        assert [reply.finished for reply in found] == [len(tokens) < 6 for tokens in expected]
        assert {reply.finished for reply in found} == {True, False}
        torch.testing.assert_close(
            torch.tensor([r.labels for r in found]), labels.cpu(), atol=1e-5, rtol=1e-3
        )
    assert texts[0] != texts[1]


def test_cached_generation_equals_full_recomputation_under_a_lesion(reader, cut):
    reader = replace(reader, chat=replace(reader.chat, stop=frozenset()))
    [reply] = readout.replies(reader, QUESTIONS[:1], FRAME, cut, limit=20)
    ids = reader.chat.encode(reader.chat.text(FRAME, QUESTIONS[0]))
    for _ in range(20):
        logits = reader.model.logits(torch.tensor([ids]), cut)[0, -1]
        ids.append(int(logits.argmax()))
    assert reply.text == reader.chat.decode(ids[-20:])
    found = reader.model.unembed(reply.state[None].to(logits.device))[0]
    torch.testing.assert_close(found, logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("token", ["<|im_end|>", "<|endoftext|>", "Z"])
def test_every_stop_id_ends_a_reply_and_counts_toward_the_limit(model_folder, tmp_path, token):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    [stop] = Chat.load(folder).encode(token)
    if token == "Z":
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, stop]}))
    model = qwen3.load(folder)
    model.unembed = lambda states: torch.eye(300)[[stop] * len(states)]
    [reply] = readout.replies(readout.Reader(model, Chat.load(folder)), ["Hi"], limit=1)
    assert (reply.text, reply.finished) == ("", True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("threads", [1, 3])
def test_no_bit_depends_on_the_batch(tmp_path, device, cut, dtype, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    folder = tiny.byte_tokenizer(tiny.checkpoint(tmp_path, intermediate_size=1000))
    reader = stopping(readout.Reader(qwen3.load(folder, device, dtype), Chat.load(folder), 1))
    alone = bits(readout.replies(reader, QUESTIONS, FRAME, cut, 6))
    for size in (7, 16, 256):
        order = random.Random(size).sample(range(40), 33)
        found = readout.replies(
            replace(reader, batch_size=size), [QUESTIONS[i] for i in order], FRAME, cut, 6
        )
        assert bits(found) == [alone[i] for i in order]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_bit_depends_on_the_batch_at_the_8b_width(device, dtype):
    config = replace(
        shapes.SHAPES["Qwen3-8B"], layers=2, vocabulary=151936 if device == "cuda" else 8192
    )
    reader = readout.Reader(
        shapes.random_model(config, torch.device(device), dtype), shapes.stand_in_chat()
    )
    items, study = workloads.draw(200 if device == "cuda" else 2), protocol.registered()
    works = [workloads.workload(kind, study, items, 3) for kind in ("answers", "history")]
    assert (
        workloads.changed_items(
            reader, works, workloads.some_lesion(config), 24 if device == "cuda" else 6
        )
        == 0
    )


def test_the_invariance_check_sees_a_batch_dependence(reader, monkeypatch):
    assert engine.invariance(protocol.registered(), reader)["invariant"]
    linear = qwen3.linear
    monkeypatch.setattr(qwen3, "linear", lambda x, w: linear(x, w) * (1 + 1e-9 * len(x)))
    assert not engine.invariance(protocol.registered(), reader)["invariant"]


def test_losses_match_transformers_alone_and_in_any_batch(reader, model_folder, device, cut):
    texts, other = (
        [p[: 40 + 9 * i] for i, p in enumerate(fixtures.paragraphs()[:6])],
        reference.load(model_folder, device),
    )
    alone, together = (
        {
            i: found
            for done in readout.losses(replace(reader, batch_size=size), texts, cut)
            for i, found in done.items()
        }
        for size in (1, 256)
    )
    assert alone == together
    for index, text in enumerate(texts):
        ids = torch.tensor([reader.chat.encode(text)], device=device)
        with reference.lesioned(other, cut):
            loss = float(other(ids, labels=ids).loss)
        assert alone[index] == (pytest.approx(loss * (len(text) - 1), rel=1e-5), len(text) - 1)


def test_logits_are_made_only_where_they_are_read(reader, monkeypatch):
    rows, unembed = [], reader.model.unembed
    monkeypatch.setattr(reader.model, "unembed", lambda x: rows.append(len(x)) or unembed(x))
    readout.replies(replace(reader, batch_size=8), QUESTIONS, FRAME, limit=1)
    assert sum(rows) == len(QUESTIONS) and max(rows) == 8
    list(readout.losses(reader, fixtures.paragraphs()[:4]))
    assert max(rows) <= 512


def test_a_nan_stops_the_measurement_and_is_never_scored(reader):
    reader.model.lm_head[299, 0] = torch.nan
    with pytest.raises(qwen3.ModelError, match="NaN"):
        readout.replies(reader, QUESTIONS[:3])
    with pytest.raises(qwen3.ModelError, match="NaN"):
        list(readout.losses(reader, QUESTIONS[:3]))


def test_a_token_that_cannot_be_shown_makes_a_reply_wrong(model_folder):
    chat = Chat.load(model_folder)
    right = chat.encode("42")
    assert fixtures.score("arithmetic", ["42"], chat.decode(right))
    for extra in (299, *chat.encode("<|im_start|><think>")):
        assert not fixtures.score("arithmetic", ["42"], chat.decode([*right, extra]))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.sampled_from(["<|im_end|>", "<|im_", "start|>", "</think>", "\n", "\r", "a", " "]))
)
def test_a_quoted_reply_stays_one_line_of_text(model_folder, pieces):
    chat = Chat.load(model_folder)
    quoted = chat.quote("".join(pieces))
    assert all(token < 256 for token in chat.encode(quoted)) and len(quoted.splitlines()) <= 1


def test_confidence_is_the_mean_midpoint_within_the_labels_mass():
    midpoints = protocol.registered()["confidence"]["midpoints"]
    assert math.isclose(readout.confidence([0.1, 0, 0, 0, 0.3], midpoints), 0.7)
    with pytest.raises(qwen3.ModelError, match="undefined"):
        readout.confidence([0.0] * 5, midpoints)
