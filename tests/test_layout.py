"""The hashed code stands alone, its imports point one way, and its text leads to code and tests."""

import ast
import graphlib
import re
import sys
from functools import cache

import pytest

from qwen_lesion import fixtures, prereg
from qwen_lesion.prereg import HASHED, results
from qwen_lesion.runner import bundle, journal
from tests.tiny import ROOT

MODEL_LIBRARIES = {"torch", "safetensors", "tokenizers", "huggingface_hub", "numpy", "jinja2"}
# Each layer, with the libraries that it may import. It may also import the layers before it.
LAYERS = [
    (prereg.RULES, {"numpy"}),
    (prereg.MODEL, MODEL_LIBRARIES),
    (prereg.PLUMBING, MODEL_LIBRARIES),
]
SOURCES = {name: data.decode() for name, data in bundle.audited().items() if name.endswith(".py")}
RULES = [f"S{n}" for n in range(1, 62)] + [f"H{n}" for n in range(1, 6)]
REFERENCE = r"`([\w/]+\.py):(\w+)`"


def imported(source):
    """Dotted names, as far as each import goes."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def strings(source):
    """The text in code, but not in docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    alone = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [
        node.value for node in nodes if isinstance(node, ast.Constant) and node not in alone
    ]
    return [value for value in constants if isinstance(value, str)]


@pytest.mark.parametrize("name", SOURCES)
def test_an_audited_file_imports_only_what_lies_below_it(name):
    own = set()
    for paths, libraries in LAYERS:
        own |= {path.removesuffix(".py") for path in paths}
        allowed = (sys.stdlib_module_names - {"pickle", "marshal", "runpy"}) | libraries
        if name.split("/")[0] in paths:
            break
    for first, *rest in (dotted.split(".") for dotted in imported(SOURCES[name])):
        assert rest[0] in own if first == "qwen_lesion" else first in allowed, (first, *rest)
    unseen = r"sys\.path|(?<!safetensors\.)torch\.load|import_module|__import__|\b(exec|eval)\("
    assert not re.search(unseen, SOURCES[name])


def test_no_hashed_modules_import_each_other():
    modules = {
        "qwen_lesion." + name.removesuffix(".py").replace("/", "."): name for name in SOURCES
    }
    graph = {}
    for module, name in modules.items():
        names = set(imported(SOURCES[name]))
        graph[module] = (names | {dotted.rpartition(".")[0] for dotted in names}) & modules.keys()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


def test_the_rules_hash_covers_their_python_toml_and_data_but_no_markdown():
    rules = results.rules(bundle.own_code())
    assert {"stats.py", "prereg/answer.py", "prereg/registered.toml", "data/fluency.txt"} < {*rules}
    assert not {"prereg/README.md", "data/README.md", "qwen3.py", "runner/shot.py"} & {*rules}


def test_every_file_at_the_top_or_in_a_hashed_folder_is_audited():
    assert set(HASHED) >= {"models", "data", "prereg", "runner"}
    paths = [*ROOT.glob("*.py"), *(path for name in HASHED for path in (ROOT / name).rglob("*"))]
    names = {path.relative_to(ROOT).as_posix() for path in paths if path.is_file()}
    assert {n for n in names if not re.search(r"__pycache__|/\.", n)} == bundle.audited().keys()
    assert "prereg/README.md" in names


def test_a_new_file_at_any_depth_is_hashed_but_no_cache_or_backup(tmp_path, monkeypatch):
    for name in ("a/b/new.py", "a/__pycache__/new.pyc", "a/new.py~", "a/.#new.py"):
        journal.write(tmp_path / "prereg" / name, b"")
    monkeypatch.setattr(bundle, "ROOT", tmp_path)
    monkeypatch.setattr(bundle, "HASHED", ["prereg"])
    assert list(bundle.audited()) == ["prereg/a/b/new.py"]


def test_there_is_one_list_of_the_hashed_paths():
    packages = [path.parent for path in ROOT.glob("*/__init__.py") if path.parent.name != "tests"]
    paths = [*ROOT.glob("*.py"), *(path for folder in packages for path in folder.rglob("*.py"))]
    lists = [p for p in paths if len(set(strings(p.read_text("utf-8"))) & set(HASHED)) > 3]
    assert lists == [ROOT / "prereg" / "__init__.py"]


def test_no_hashed_code_but_fixtures_names_a_task():
    task = re.compile(rf"\b({'|'.join(fixtures.TASKS)})\b")
    naming = [name for name in SOURCES if any(map(task.search, strings(SOURCES[name])))]
    assert naming == ["fixtures.py"]


def test_no_audited_line_knows_of_the_planted_models():
    assert not [name for name, source in SOURCES.items() if "planted" in source.lower()]


@cache
def paragraphs():
    """Each rule's text: from its number in bold to the next rule or heading."""
    text = (ROOT / "prereg" / "README.md").read_text("utf-8")
    return re.findall(r"^\*\*([SH]\d+) (.*?)\s*(?=^\*\*[SH]\d+ |^#|\Z)", text, re.M | re.S)


def test_the_preregistration_has_each_rule_once_in_order_and_all_that_the_code_cites():
    assert [rule for rule, _ in paragraphs()] == RULES
    for name, data in bundle.audited().items():
        cited = re.findall(r"\b[SHBP]\d{1,2}\b", data.decode()) if "data/" not in name else []
        assert set(cited) <= set(RULES), name


def test_each_rule_names_its_source_its_code_and_a_test():
    for rule, text in paragraphs():
        assert re.search(r"\*\*\s+\*(Registered|Amended|Our\saddition):\*", text), rule
        tested = {path.startswith("tests/") for path, _ in re.findall(REFERENCE, text)}
        assert tested == {True, False}, rule


def test_every_function_that_the_preregistration_names_exists():
    for path, name in re.findall(REFERENCE, (ROOT / "prereg" / "README.md").read_text("utf-8")):
        assert re.search(rf"(def|class) {name}\b", (ROOT / path).read_text("utf-8")), (path, name)


def test_the_reading_order_has_every_file_of_the_rules_with_about_its_length():
    text = (ROOT / "prereg" / "README.md").read_text("utf-8")
    listed = {name: int(n) for name, n in re.findall(r"^\| `(\S+\.py)` \| (\d+) \|", text, re.M)}
    lengths = {name: len(SOURCES[name].splitlines()) for name in results.rules(SOURCES)}
    assert listed == pytest.approx(lengths, abs=10)
