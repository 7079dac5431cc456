"""What a GPU would run, with no GPU: its shapes on the meta device, and its tiles on the CPU."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qwen_lesion import lesion, qwen3, readout
from qwen_lesion.models import invariance
from qwen_lesion.prereg import protocol
from qwen_lesion.prereg.stored import digest
from qwen_lesion.qwen3 import Cache, Span
from qwen_lesion.runner import machine
from qwen_lesion.tools import reference
from qwen_lesion.tools.bench import shapes, workloads
from qwen_lesion.tools.rent import lease
from tests import tiny
from tests.conftest import needs_gpu

TABLES = (qwen3.ROW_TILE, qwen3.GROUP_SIZE, qwen3.QUERY_TILE, readout.STEP_TOKENS)
STUDY = protocol.registered()


class Watch(TorchDispatchMode):
    """The rows of each matmul, and the most bytes that new tensors held at once."""

    def __init__(self):
        super().__init__()
        self.rows, self.live, self.peak = set(), {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        found = function(*args, **(kwargs or {}))
        if function.overloadpacket is torch.ops.aten.mm:
            self.rows.add(len(args[0]))
        old = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        for storage in (t.untyped_storage() for t in tree_leaves(found) if torch.is_tensor(t)):
            if id(storage) not in old:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.live.values()))
        return found


@pytest.fixture
def eight_b(monkeypatch):
    for table in TABLES:
        monkeypatch.setitem(table, "meta", table["cuda"])
    return qwen3.Model(shapes.EIGHT_B, "meta", torch.bfloat16)


@pytest.fixture
def tiled(monkeypatch, model_folder):
    """A reader on the CPU that takes every branch and size of a GPU."""
    reader = readout.Reader(qwen3.load(model_folder), readout.Chat.load(model_folder))
    for table in TABLES:
        monkeypatch.setitem(table, "cpu", table["cuda"])
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    return reader


def lesioned_pass(model, spans):
    edits = model.place(workloads.some_lesion(model.config))
    with Watch() as seen:
        states = model.forward(spans, Cache(model, len(spans), 64, 20), edits, last_only=True)
        assert model.unembed(states).shape == (len(spans), model.config.vocabulary)
    return seen


def test_at_the_8b_shape_every_matmul_has_one_tile_of_rows(eight_b):
    decoding = [Span(lane, 60, [1]) for lane in range(600)]
    prompts = [Span(lane, 20, [1] * 41) for lane in range(600, 610)]
    assert lesioned_pass(eight_b, decoding + prompts).rows == {512}


def test_the_last_resort_pads_nothing(eight_b, monkeypatch):
    monkeypatch.setitem(qwen3.ROW_TILE, "meta", 1)
    assert lesioned_pass(eight_b, [Span(0, 20, [1] * 41)]).rows == {41, 1}


def ranking_peak(model, prompt, answer, monkeypatch):
    """Bytes beyond the weights, over two chunks of items with that many tokens."""
    monkeypatch.setattr(lesion, "check_survey", lambda *_: None)  # both read values
    monkeypatch.setattr(readout, "require_finite", lambda _: None)
    count = 2 * (lesion.CHUNK_BYTES // lesion.item_bytes(model.config, 3, prompt, answer))
    chat = SimpleNamespace(
        prompts=lambda *_: ([1] * 3, [[1] * prompt] * count), continuation=lambda _: [1] * answer
    )
    texts, groups = ["?"] * count, torch.ones(6, count)
    with Watch() as seen:
        list(lesion.survey(readout.Reader(model, chat), texts, texts, readout.BARE, groups))
    return seen.peak


def test_the_fit_check_covers_the_rankings_peak_and_admits_a_24_gb_card(eight_b, monkeypatch):
    weights = sum(weight.nbytes for weight in eight_b.weights.values())
    peak = weights + ranking_peak(eight_b, 51, 8, monkeypatch)  # the registered items' longest
    assert peak < machine.needed_bytes(eight_b.config, STUDY) < 1.15 * peak
    assert machine.needed_bytes(eight_b.config, STUDY) < 24 * 2**30 * lease.USABLE


def test_an_8b_study_fits_a_cpu_with_24_gb_in_either_dtype(monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda _: 24e9)
    for dtype in ("float32", "bfloat16"):
        study = protocol.resolve({"model.dtype": dtype})
        assert 16.4e9 < machine.needed_bytes(shapes.EIGHT_B, study, "cpu") < 20e9
        model = qwen3.Model(shapes.EIGHT_B, "meta", getattr(torch, dtype))
        assert 1e9 < machine.batch_size(model) * model.config.cache_bytes(128, model.dtype) < 1.5e9
    assert machine.needed_bytes(shapes.EIGHT_B, protocol.resolve({"model.dtype": "float32"})) > 32e9


def test_a_gpus_tiles_give_the_logits_and_attributions_of_transformers(tiled, model_folder, cut):
    ids = tiny.random_ids(9, 61)  # more than a tile, and not a whole number of them
    with Watch() as seen:
        found = tiled.model.logits(ids, cut)
    assert seen.rows == {512}
    torch.testing.assert_close(found, reference.logits(model_folder, ids, cut), atol=1e-3, rtol=0)

    work, chat = workloads.workload("attribution", STUDY, workloads.draw(2), 1), tiled.chat
    prompts = [chat.encode(chat.text(work.frame, question)) for question in work.questions]
    answers = list(map(chat.continuation, work.answers))
    expected = reference.attribution(reference.load(model_folder), prompts, answers)
    torch.testing.assert_close(workloads.attribution(tiled, work), expected, atol=2e-3, rtol=0)


def test_with_a_gpus_tiles_no_bit_depends_on_the_batch(tiled, monkeypatch):
    monkeypatch.setitem(readout.STEP_TOKENS, "cpu", 1024)  # an eighth of the items
    assert invariance.check(STUDY, tiled)[0]


def test_the_check_sees_a_fault_in_the_last_row_of_lm_heads_tile(tiled, monkeypatch):
    def faulty(x, weight, linear=qwen3.linear):
        out = linear(x, weight)
        if weight is tiled.model.lm_head:
            out[511] *= 1.001
        return out

    monkeypatch.setitem(readout.STEP_TOKENS, "cpu", 256)
    monkeypatch.setattr(qwen3, "linear", faulty)
    assert not invariance.check(STUDY, tiled)[0]


@pytest.mark.parametrize(
    ("passing", "expected"),
    [
        ({"cublas", "cublaslt"}, ("batched", 64, ["cublas", True, True, 512])),
        ({"cublaslt"}, ("strict", 64, ["cublaslt", False, False, 512])),
        (set(), ("single", 1, ["cublas", True, True, 1])),
    ],
)
def test_a_gpu_is_left_in_the_first_mode_that_passes(monkeypatch, passing, expected):
    matmul, libraries = torch.backends.cuda.matmul, []

    def settings(*_):
        reduced = matmul.allow_bf16_reduced_precision_reduction
        split = matmul.allow_bf16_reduced_precision_reduction_split_k
        return [libraries[-1], reduced, split, qwen3.ROW_TILE["cuda"]]

    monkeypatch.setitem(qwen3.ROW_TILE, "cuda", 1)  # as an earlier start may have left it
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", libraries.append)
    monkeypatch.setattr(invariance, "signature", lambda _: digest(settings()))
    monkeypatch.setattr(
        invariance, "check", lambda *_: (libraries[-1] in passing, digest(settings()))
    )
    model = SimpleNamespace(device=torch.device("cuda"))
    try:
        reader, mode, bits = invariance.settle(STUDY, readout.Reader(model, None))
        assert (mode, reader.batch_size, settings()) == expected
        assert bits == digest(settings())
    finally:
        matmul.allow_bf16_reduced_precision_reduction = True


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("mode", ["strict", "single"])
def test_a_gpu_runs_every_kind_of_pass_in_the_fallback_modes(mode):
    on = torch.device("cuda")
    model = shapes.random_model(replace(shapes.EIGHT_B, layers=2), on, torch.bfloat16)
    reader = readout.Reader(model, shapes.stand_in_chat(), 1 if mode == "single" else 64)
    work = workloads.workload("attribution", STUDY, workloads.draw(2), 1)
    invariance.enter(mode, on)
    try:
        first, again = (invariance.bits(STUDY, reader, workloads.draw(2)) for _ in range(2))
        assert first == again
        assert workloads.attribution(reader, work).any()
    finally:
        invariance.enter("batched", on)
