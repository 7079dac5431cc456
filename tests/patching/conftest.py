import json
import random

import pytest

from qwen_lesion.companions.patching import __main__ as program
from tests import studies

WORDS = ["the", "a", "of", "we", "sea", "at", "tea", "east", "note"]
COUNTS = (
    "--length 100 --positions 400 --min-count 8 --test-documents 8 --samples 10 --saved-samples 3 "
    "--robust-samples 6 --min-mentions 2 --topic-documents 2 --off-topic 2 --on-topic 2 "
    "--check-positions 300 --check-min-count 20 --means-dtype float32"
)


def text(index):
    """Every fourth text is on each of two topics, and every seventh is too short."""
    chance = random.Random(index)
    opening = ["War, war: ", "", "tax the TAX ", "award "][index % 4]
    return opening + " ".join(chance.choices(WORDS, k=5 if index % 7 == 6 else 20 + index % 13))


TEXTS = [text(index) for index in range(60)]


def patching(*argv):
    return studies.call(program, *argv)


@pytest.fixture(scope="package")
def options(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "texts.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in TEXTS))
    (folder / "topics.toml").write_text(
        '[war]\nmentions = ["war"]\nreadout = ["war", "army"]\n'
        '[tax]\nmentions = ["tax"]\nreadout = ["tax"]\n'
    )
    (model := folder / "Tiny-0.1M").mkdir()
    for path in model_folder.iterdir():
        (model / path.name).write_bytes(path.read_bytes())
    sources = ["--corpus", folder / "texts.jsonl", "--topics", folder / "topics.toml"]
    return ["--model", model, *sources, "--device", "cpu", *COUNTS.split()]


@pytest.fixture(scope="package")
def done(tmp_path_factory, options):
    """A finished run of every stage. Tests change only copies of it."""
    ended = patching(*options, "--out", out := tmp_path_factory.mktemp("patched"))
    assert ended.status == 0, ended
    return out
