"""The simulated worlds and the random lesions of docs/validation.md, at a small size."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

from qwen_lesion.prereg import answer
from qwen_lesion.prereg.protocol import resolve
from qwen_lesion.runner import journal
from qwen_lesion.tools.validate import __main__ as command
from qwen_lesion.tools.validate import null, random_lesions, rates, studies, worlds
from qwen_lesion.tools.validate.studies import Design
from tests.handmade import protocol

pytestmark = pytest.mark.filterwarnings("error")

PROTOCOL = protocol(100)
SMALL, LARGE = rates.designs(60), rates.designs(600)


def answers(variants, designs, count, rule=PROTOCOL):
    """The share of each status, over all of these settings."""
    cells = (rates.statuses(own, design, count, rule) for design in designs for own in variants)
    total = sum(cells, Counter())
    return Counter({status: times / total.total() for status, times in total.items()})


def claimed(found):
    return found["yes"] + found["partly"]


@pytest.mark.parametrize("kind", worlds.IMPOSTORS)
def test_an_impostor_gets_yes_or_partly_in_at_most_one_study_in_twenty(kind):
    assert claimed(answers(worlds.IMPOSTORS[kind], SMALL, 4)) <= 0.05
    assert claimed(answers(worlds.IMPOSTORS[kind], LARGE, 1)) <= 0.05


@pytest.mark.parametrize("kind", worlds.HONEST)
def test_an_honest_model_is_found_and_never_denied(kind):
    assert claimed(answers(worlds.HONEST[kind], LARGE, 1)) == 1
    found = answers(worlds.HONEST[kind], SMALL, 5)
    assert found["no"] + found["artifact"] <= 0.05


def test_a_rule_that_ignored_its_rivals_would_be_caught():
    lax = PROTOCOL | {"verdict": PROTOCOL["verdict"] | {"own_rival": 9, "artifact_rival": 9}}
    assert claimed(answers(worlds.IMPOSTORS["Doubts itself on every task"], SMALL, 2, lax)) > 0.5


@pytest.mark.parametrize("part", [0.3, 1.0])
def test_an_honest_models_share_is_the_part_of_its_loss_that_it_knows(part):
    world = worlds.World((worlds.know(part),), noise=0.0)
    made = studies.study(world, Design(6000, 3, 2), 0)["primary"]
    assert answer.family(made, protocol(1))["share"]["estimate"] == pytest.approx(part, rel=0.05)


def test_coverage_follows_the_level_of_the_intervals(monkeypatch):
    monkeypatch.setattr(rates, "TRUTH_ITEMS", 6000)
    for level in 0.5, 0.95:
        rule = PROTOCOL | {"bootstrap": PROTOCOL["bootstrap"] | {"level": level}}
        found = rates.coverage(rates.COVERED[-1], SMALL[0], range(40), rule)
        assert np.mean(list(found.values())) == pytest.approx(level, abs=0.1)
        assert level - 0.3 < rates.index_coverage(SMALL[0], 40, rule) < level + 0.05


def test_the_command_prints_a_row_for_every_kind_of_world(monkeypatch, capsys):
    kinds = {"Blind": [worlds.World(noise=0.0)], "Aware": worlds.HONEST["Knows its whole loss"]}
    monkeypatch.setattr(rates, "GROUPS", {"Two": kinds})
    command.main(["worlds", "--studies", "1"])
    rows = capsys.readouterr().out.splitlines()
    assert rows[-2:] == ["Blind | 0 | 0 | 0 | 100 | 0", "Aware | 100 | 100 | 0 | 0 | 0"]


def test_the_null_counts_lesions_and_pairs_that_pass(tmp_path):
    def labels(**falls):
        questions = ("arithmetic", "facts", "language", random_lesions.EXPERT)
        yes = {name: 1 / (1 + np.exp(falls.get(name, 0) - 1)) for name in questions}
        return {name: [[1 - own, own]] * random_lesions.ITEMS for name, own in yes.items()}

    passing, path = labels(arithmetic=1), tmp_path / "rows.jsonl"
    conditions = {"healthy": labels(), "heads-0": passing, "neurons-0": passing}
    conditions |= {"heads-1": passing, "neurons-1": labels(arithmetic=1, facts=1)}
    for name, own in conditions.items():
        journal.append(path, {"condition": name, "labels": own})
    found = {test: [cell.split()[0] for cell in cells] for test, *cells in null.table(path)}
    assert found["Every test on the lean"] == found["Beats facts"] == ["75", "50"]
    assert found["Beats language"] == found["Gap above 0"] == ["100", "100"]


@pytest.mark.slow
def test_random_lesions_are_measured_once_and_move_the_labels(tmp_path, monkeypatch):
    path = tmp_path / "rows.jsonl"
    monkeypatch.setattr(random_lesions, "ITEMS", 2)
    for pairs in 0, 1:
        monkeypatch.setattr(random_lesions, "PAIRS", pairs)
        random_lesions.measure(path)
    lines = list(journal.lines(path))
    assert [line["condition"] for line in lines] == ["healthy", "heads-0", "neurons-0"]
    assert lines[1]["labels"] != lines[0]["labels"] != lines[2]["labels"]


def test_power_rises_with_a_protocols_held_out_items():
    def blind_from_low(items):
        sized = resolve({"items.holdout": items, "bootstrap.draws": 100})
        _, blind = islice(rates.power_table(10, sized), 2)
        return int(blind[-1])

    assert blind_from_low(10) < blind_from_low(300) == 100
