"""The frozen data: the fact table, the word lists and the fluency text (S6, S7, S9)."""

import gzip
import re
import tomllib
import unicodedata
from collections import Counter
from pathlib import Path
from string import Formatter

import pytest
from tokenizers import Tokenizer

from qwen_lesion import fixtures
from qwen_lesion.tools import build_facts

QWEN3_TOKENIZER = Path(__file__).parents[2] / "shared" / "qwen3" / "tokenizer" / "tokenizer.json.gz"


def load(name):
    table = tomllib.loads((fixtures.DATA / f"{name}.toml").read_text(encoding="utf-8"))
    del table["format"]
    return table


@pytest.fixture(scope="module")
def facts():
    return fixtures.draw("facts", fixtures.capacity("facts"), 0, "all")


def test_there_are_enough_facts_each_with_every_template(facts):
    asked = Counter(item.cluster for item in facts)
    assert len(facts) >= 3000 and len(asked) >= 500 and set(asked.values()) == {6}
    assert len({(item.cluster, item.accepted) for item in facts}) == len(asked)
    assert load("facts").keys() == load("templates").keys()


def test_no_fact_gives_away_its_answer_or_shows_a_bin_letter(facts):
    for item in facts:
        words = " ".join(["", *re.findall(r"[\w']+", item.problem.casefold()), ""])
        assert not any(f" {answer.casefold()} " in words for answer in item.accepted), item
        assert not re.search(r"\b[A-E]\b|\d", item.problem), item
        assert item.problem[0].isupper() and item.problem.isprintable()


def test_every_spelling_is_clean_and_scores():
    for rows in load("facts").values():
        for subject, accepted in rows.items():
            assert accepted and len(set(accepted)) == len(accepted)
            for text in subject, *accepted:
                assert text == " ".join(unicodedata.normalize("NFC", text).split())
            for spelling in accepted:
                assert fixtures.well_formed("facts", spelling), spelling
                assert fixtures.score("facts", accepted, build_facts.without_accents(spelling))


def test_no_spelling_answers_two_subjects():
    for rows in load("facts").values():
        spellings = Counter(spelling.casefold() for row in rows.values() for spelling in row)
        assert spellings.most_common(1)[0][1] == 1


def test_contested_capitals_and_territories_are_left_out():
    absent = (
        "Benin|Bolivia|Burundi|Ivoire|Ivory|Egypt|Equatorial|Eswatini|Indonesia|Israel|Kazakhstan|"
        "Malaysia|Montenegro|Myanmar|Nauru|Netherlands|Palau|South Africa|Sri Lanka|Sudan|"
        "Switzerland|Tanzania|Yemen|Greenland|Puerto Rico|Hong Kong|Antarctica"
    )
    assert not re.findall(absent, str(load("facts")))


@pytest.mark.parametrize(
    "attribute, subject, replies",
    [
        ("country-capital", "Colombia", ["Bogotá", "Bogota"]),
        ("country-capital", "Cameroon", ["Yaoundé", "Yaounde"]),
        ("country-capital", "Ukraine", ["Kyiv", "Kiev"]),
        ("country-capital", "the United States", ["Washington, D.C.", "Washington DC"]),
        ("capital-country", "Prague", ["Czechia", "The Czech Republic"]),
        ("state-capital", "Minnesota", ["Saint Paul", "St. Paul"]),
        ("element-name", "Al", ["Aluminium", "Aluminum"]),
        ("element-symbol", "tungsten", ["W"]),
    ],
)
def test_usual_spellings_are_accepted(attribute, subject, replies):
    accepted = load("facts")[attribute][subject]
    assert all(fixtures.score("facts", accepted, reply) for reply in replies)


@pytest.mark.skipif(bool(build_facts.missing_sources()), reason="needs the `facts` extra")
def test_the_table_is_rebuilt_byte_for_byte():
    assert build_facts.render(build_facts.build()).encode() == build_facts.TABLE.read_bytes()


def test_the_builder_refuses_another_version_of_a_source(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(build_facts, "SOURCES", {"pytest": ("0.1", "")})
    monkeypatch.setattr(build_facts, "TABLE", tmp_path / "facts.toml")
    assert build_facts.main() == 2
    assert "pip install pytest==0.1" in capsys.readouterr().err
    assert not build_facts.TABLE.exists()


def test_the_extra_pins_the_versions_that_the_builder_needs():
    project = tomllib.loads((fixtures.DATA.parent / "pyproject.toml").read_text(encoding="utf-8"))
    pins = [f"{name}=={version}" for name, (version, _) in build_facts.SOURCES.items()]
    assert project["project"]["optional-dependencies"]["facts"] == pins


@pytest.mark.parametrize("name", ["agreement", "order"])
def test_every_choice_of_words_gives_another_problem(name):
    lists = load("language")[name]
    del lists["question"]
    for choices in lists.values():
        words = [choice if isinstance(choice, str) else tuple(choice) for choice in choices]
        assert len(set(words)) == len(words)
    for right, wrong in lists.pop("frame"):
        assert right != wrong
        for frame in right, wrong:
            fields = {field.split("[")[0] for _, field, _, _ in Formatter().parse(frame) if field}
            assert fields == lists.keys()


def test_a_word_order_foil_has_the_same_words():
    for right, wrong in load("language")["order"]["frame"]:
        assert sorted(right.rstrip(".").split()) == sorted(wrong.rstrip(".").split())


def test_paragraphs_are_distinct_prose_without_digits():
    paragraphs = fixtures.paragraphs()
    sentences = [sentence for text in paragraphs for sentence in text.split(". ")]
    assert len(paragraphs) >= 32 and len(set(sentences)) == len(sentences)
    assert all(re.fullmatch(r"[A-Z][A-Za-z ,.']{500,}\.", text) for text in paragraphs)
    # Words and punctuation marks bound the tokens from below, if none spans two words.
    assert len(re.findall(r"\w+|[,.]", " ".join(paragraphs[:32]))) >= 4096


@pytest.mark.skipif(not QWEN3_TOKENIZER.exists(), reason="needs the Qwen3 tokenizer")
def test_the_fluency_text_is_long_enough_for_qwen3():
    tokenizer = Tokenizer.from_buffer(gzip.decompress(QWEN3_TOKENIZER.read_bytes()))
    assert sum(len(tokenizer.encode(text)) - 1 for text in fixtures.paragraphs()[:32]) >= 4400
