from dataclasses import replace

import pytest
import torch

from qwen_lesion import lesion, qwen3
from qwen_lesion.readout import Frame
from qwen_lesion.tools import reference

FRAME = Frame("Be brief.", (("One?", "1"),))
QUESTIONS = [f"Question {'x' * (5 * i % 7)}{i}?" for i in range(40)]  # more than one chunk
ANSWERS = ["1234"[: 1 + i % 4] for i in range(40)]
GROUPS = torch.tensor([[i % 3 == 0 for i in range(40)], [True] * 40])


def survey(reader, questions=QUESTIONS, answers=ANSWERS, groups=GROUPS, resume=None):
    *_, (_, sums) = lesion.survey(reader, questions, answers, FRAME, groups, resume)
    return sums


def prompt(reader, question):
    return reader.chat.encode(reader.chat.text(FRAME, question))


def test_means_equal_a_slow_reference_in_float64(reader, model_folder, device):
    other, tables = reference.load(model_folder, device), []
    for question in QUESTIONS:  # one at a time, so there is no padding to get wrong
        sites = []
        with reference.hooked(other, lambda layer, family, x, sites=sites: sites.append(x[0]) or x):
            other(torch.tensor([prompt(reader, question)], device=device))
        tables.append(torch.cat(sites, dim=1).double().unflatten(1, (3, -1)))
    first, second = survey(reader), survey(reader, QUESTIONS[:2], ANSWERS[:2], torch.ones(2, 2))
    found = lesion.means({"long": first, "short": second})
    expected = (torch.cat(tables[::3]).mean(0) + torch.cat(tables[:2]).mean(0)) / 2
    torch.testing.assert_close(found[0], expected, atol=1e-5, rtol=0)
    assert first.items.tolist() == [14, 40]


def test_huge_activations_do_not_swamp_the_sums(reader):
    """Float32 sums of 1e8 cannot hold a step of 1, which is what this leaves after cancelling."""
    sums = survey(reader)
    start = {name: torch.full_like(value, 1e8) for name, value in vars(sums).items()}
    shifted = survey(reader, resume=(0, lesion.Sums(**start)))
    torch.testing.assert_close(shifted.activation - 1e8, sums.activation, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("family", "component"), [("heads", 1), ("heads", 16), ("neurons", 85)])
def test_attribution_matches_finite_differences(reader, model_folder, family, component):
    """Move the component a little toward its mean, at the positions that predict the answer."""
    config, questions, answers = reader.model.config, QUESTIONS[:4], ANSWERS[:4]
    sums = survey(reader, questions, answers, torch.ones(1, 4))
    means = lesion.means({"task": sums})
    found = lesion.contributions(config, sums, means)[family][0, component]

    other = reference.load(model_folder, dtype=torch.float64)
    mean = lesion.coordinates(config, means[0], family)[component].cpu()
    layer, index = divmod(component, lesion.per_layer(config, family))
    columns = slice(index * len(mean), (index + 1) * len(mean))

    def likelihood(question, answer, step):
        target = reader.chat.encode(answer)

        def move(at, kind, x):
            if (at, kind) == (layer, family):
                x[0, -len(target) :, columns] += step * (x[0, -len(target) :, columns] - mean)
            return x

        with reference.hooked(other, move):
            logits = other(torch.tensor([prompt(reader, question) + target[:-1]])).logits[0]
        return logits[-len(target) :].log_softmax(-1)[range(len(target)), target].mean()

    pairs = zip(questions, answers, strict=True)
    slopes = [(likelihood(*pair, 0.01) - likelihood(*pair, -0.01)) / 0.02 for pair in pairs]
    assert float(found) == pytest.approx(float(sum(slopes) / 4), rel=0.01, abs=2e-5)
    assert abs(found) > 2e-4


def test_attribution_matches_a_full_backward_pass(reader, model_folder, device):
    prompts, answers = (
        [prompt(reader, q) for q in QUESTIONS],
        list(map(reader.chat.encode, ANSWERS)),
    )
    expected = reference.attribution(reference.load(model_folder, device), prompts, answers)
    torch.testing.assert_close(survey(reader).product[1], expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums_are_the_same_bits_at_any_batch_size_and_after_a_resume(
    reader, model_folder, device, dtype
):
    reader = replace(reader, model=qwen3.load(model_folder, device, dtype))
    whole, part = survey(reader), next(lesion.survey(reader, QUESTIONS, ANSWERS, FRAME, GROUPS))
    assert part[0] == lesion.CHUNK < len(QUESTIONS)
    resumed = survey(replace(reader, batch_size=1), resume=part)
    assert all(torch.equal(value, vars(resumed)[name]) for name, value in vars(whole).items())


def test_a_chunk_keeps_bounded_memory_and_the_same_sums(reader, monkeypatch):
    def first_chunk():
        """Its items, and the bytes that attention's matmuls keep for the backward pass."""
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            done, _ = next(lesion.survey(reader, QUESTIONS, ANSWERS, FRAME, GROUPS))
        return done, sum(x.nbytes for x in kept if x.dim() == 3 and x.shape[2] >= 64)

    whole, (items, before) = survey(reader), first_chunk()
    monkeypatch.setattr(lesion, "CHUNK_BYTES", 400_000)
    fewer, after = first_chunk()
    assert 1 < fewer < items and after < lesion.CHUNK_BYTES < before
    torch.testing.assert_close(vars(survey(reader)), vars(whole), atol=1e-4, rtol=1e-3)


def test_a_component_needs_a_positive_contribution_and_score():
    target = torch.tensor([3.0, 5.0, -1.0, 2.0, 3.0, 0.0])
    others = [
        torch.tensor([0.0, 6.0, -9.0, 0.0, 2.0, -1.0]),
        torch.tensor([2.0, 4.0, -9.0, -2.0, 0.0, -1.0]),
    ]
    order, scores = lesion.rank(target, others)
    assert (order, scores.tolist()) == ([3, 0, 4], [2, 0, 8, 3, 2, 1])


def test_a_lesion_takes_each_components_own_means(reader):
    config = reader.model.config
    means = torch.arange(3.0 * 176).view(3, 176)  # 6 heads of 16, then 80 neurons
    assert lesion.build(config, "heads", [13], means).heads[2, 1].tolist() == list(range(368, 384))
    assert lesion.build(config, "neurons", [81], means).neurons == {(1, 1): 176 + 96 + 1}


def test_a_seed_orders_all_components_once(model_folder):
    config = qwen3.Config.read(model_folder)
    order = lesion.random_order(config, "neurons", 20001)
    assert sorted(order) == list(range(240))
    assert order == lesion.random_order(config, "neurons", 20001)
    assert order != lesion.random_order(config, "neurons", 20002)
