"""The check of a lesion's means, against transformers and the library."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from qwen_lesion import fixtures, lab, lesion
from qwen_lesion.tools import means_check
from tests.studies import call, refused


@pytest.fixture(scope="module")
def run(finished):
    return lab.open_run(finished)


@pytest.fixture(scope="module")
def text(run):
    return run.model.bench.activations(run.model.reader.chat.passage(fixtures.paragraphs()[-1]))


def test_a_paragraphs_activations_are_those_of_transformers(run, text):
    network, seen = AutoModelForCausalLM.from_pretrained(run.model.folder, dtype=torch.float32), []
    for layer in network.model.layers:
        layer.mlp.down_proj.register_forward_pre_hook(lambda _, given: seen.append(given[0][0]))
    with torch.no_grad():
        network(torch.tensor([run.model.reader.chat.passage(fixtures.paragraphs()[-1])]))
    neurons = lesion.coordinates(run.model.config, text, "neurons")[..., 0]
    torch.testing.assert_close(neurons, torch.cat(seen, dim=1), atol=1e-3, rtol=1e-3)


def test_each_variant_changes_one_thing(run, text):
    cut, table = run.ranking().cut(neurons=3), torch.ones_like(text)
    for name, token in zip(cut.names, (0, 1), strict=False):  # huge first, and huge later
        table[token, run.cut(name).written.isfinite()] = -1000
    fewer, plain = means_check.variants(cut, table).values()
    assert fewer.names == cut.names[1:] and fewer.values is cut.values
    assert plain.names == cut.names
    assert plain.written[run.cut(cut.names[0]).written.isfinite()] == 1


def test_its_figures_are_those_that_the_library_gives(finished, run, text):
    cuts = means_check.variants(run.ranking().cut(neurons=64), text).values()
    healthy, *lesioned = run.model.ask(run.dev[run.target], cuts).summary()
    for row, own in zip(means_check.compare(lab.open_run(finished), 64), lesioned, strict=True):
        assert row["target_drop"] == pytest.approx(healthy["accuracy"] - own["accuracy"])
        assert row["perplexity_ratio"] == pytest.approx(own["perplexity_ratio"])


def test_the_command_takes_a_run_and_refuses_more_neurons_than_it_ranked(finished):
    assert call(means_check, finished, 16).status == 0
    assert refused(call(means_check, finished, 10**6), "1000000")


def test_a_published_result_gives_the_table_that_its_run_gives(finished, tmp_path):
    for path in (finished / "bundle.tar", finished / "report" / "results.json"):
        shutil.copy(path, tmp_path)
    published = call(means_check, tmp_path, 16)
    assert published.status == 0
    assert published.out == call(means_check, finished, 16).out
