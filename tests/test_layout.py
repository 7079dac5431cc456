"""The audited surface stands alone, and its imports point one way."""

import ast
import re
import sys

import pytest

from qwen_lesion.prereg.seal import bundle
from tests.tiny import ROOT

LIBRARIES = {"torch", "safetensors", "tokenizers", "huggingface_hub", "numpy"}
INSTRUMENTS = {name.removesuffix(".py") for name in bundle.INSTRUMENTS}
SOURCES = {name: data.decode() for name, data in bundle.audited().items() if name.endswith(".py")}


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")[0]


@pytest.mark.parametrize("name", SOURCES)
def test_an_audited_file_imports_only_what_lies_below_it(name):
    own = INSTRUMENTS if name in bundle.INSTRUMENTS else INSTRUMENTS | {"prereg"}
    allowed = (sys.stdlib_module_names - {"pickle", "marshal", "runpy"}) | LIBRARIES | own
    assert set(imported(SOURCES[name])) <= allowed
    assert not re.search(
        r"sys\.path|(?<!safetensors\.)torch\.load|import_module|\b(exec|eval)\(", SOURCES[name]
    )


def test_every_python_file_at_the_top_or_in_prereg_is_audited():
    paths = [*ROOT.glob("*.py"), *(ROOT / "prereg").rglob("*.py")]
    assert {path.relative_to(ROOT).as_posix() for path in paths} == set(SOURCES)


def test_no_audited_line_knows_of_the_planted_models():
    assert not [name for name, source in SOURCES.items() if "planted" in source.lower()]


def test_the_auditors_map_names_functions_and_tests_that_exist():
    text = (ROOT / "docs" / "preregistration.md").read_text("utf-8")
    rules = {f"S{n}" for n in range(1, 48)} | {f"H{n}" for n in range(1, 6)}
    assert set(re.findall(r"^\| ([SH]\d+) ", text, re.MULTILINE)) == rules
    references = re.findall(r"`([\w/]+\.py):(\w+)`", text)
    assert len(references) > len(rules)
    for path, name in references:
        assert re.search(rf"(def|class) {name}\b", (ROOT / path).read_text("utf-8")), (path, name)
