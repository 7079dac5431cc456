import csv
import math
import pickle
from html.parser import HTMLParser

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qwen_lesion.lab import Estimate, Table

FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@A1", "\t=1", "\r=1", "  =1", "\uff1d1", '=cmd|"/c x"!A0']


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("table") / "table.csv"


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(texts=st.lists(st.text("=+-@'\",;\t\r\n 1a×", max_size=6), min_size=1, max_size=6))
@example(texts=FORMULAS)
def test_a_csv_holds_no_formula_and_gives_every_text_back(path, texts):
    Table(["=name"], [[text] for text in texts]).to_csv(path)
    cells = [cell for [cell] in read(path)]
    assert [cell.removeprefix("'") for cell in cells] == ["=name", *texts]
    for cell in cells:
        assert not cell.lstrip().startswith(tuple("=+-@\uff1d")) or cell[1:].isdigit()


def test_a_csv_leaves_numbers_alone_and_gives_bounds_their_columns(path):
    rows = [["-12", -0.5, Estimate(0.5, 0.25, 0.75)], ["×", 3, Estimate(math.nan)]]
    Table(["reply", "change", "share"], rows, bounded=["share"]).to_csv(path)
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    assert read(path) == [
        ["reply", "change", "share", "share_low", "share_high"],
        ["-12", "-0.5", "0.5", "0.25", "0.75"],
        ["×", "3", "", "", ""],
    ]


def test_pandas_gets_plain_numbers_and_unchanged_text():
    pytest.importorskip("pandas")
    rows = [["=1", True, Estimate(0.5, 0.25, 0.75)], ["NA", False, Estimate(1.0)]]
    table = Table(["reply", "right", "share"], rows, bounded=["share"], hidden=["right"])
    frame = table.to_pandas()
    assert frame["reply"].tolist() == ["=1", "NA"] and frame["right"].dtype == bool
    assert frame["share"].dtype == float and frame["share_low"][0] == 0.25
    assert list(table.where(reply="none").to_pandas()) == list(frame)


def test_a_terminal_gets_aligned_lines_that_cannot_steer_it():
    table = Table(
        ["reply", "sure"], [["\x1b[2J\nx", Estimate(-0.001)], ["北京", Estimate(0.5, 0, 1)]]
    )
    assert str(table).splitlines() == [
        "reply       sure",
        "\\x1b[2J\\nx  0.00",
        "北京        0.50 [0.00, 1.00]",
    ]


def test_a_long_table_prints_its_ends_and_says_so():
    table = Table(["n", "text"], [[n, "x" * 100] for n in range(50)])
    lines = str(table).splitlines()
    assert [line.split()[0] for line in lines[10:13]] == ["9", "…", "40"]
    assert lines[-1] == "20 of 50 rows are shown." and max(map(len, lines)) < 50
    assert table.to_text().count("x" * 100) == 50


def test_a_notebook_gets_text_and_no_markup():
    text, found = "<img src=x onerror=alert(1)> &amp; $x$", []
    parser = HTMLParser()
    parser.handle_data = found.append
    parser.feed(Table([text], [[text]])._repr_html_())
    assert found == [text, text]


def test_a_marked_figure_is_explained_and_survives_pickling():
    figure = pickle.loads(pickle.dumps(Estimate(0.5, 0.4, 0.6, marked=True)))
    _, row, note = str(Table(["sure"], [[figure]])).splitlines()
    assert row == "0.50 [0.40, 0.60] †" and note.startswith("† The labels")


def test_an_unknown_column_is_named_with_those_there_are():
    with pytest.raises(ValueError, match="no column 'rigth', only right"):
        Table(["right"], []).where(rigth=True)
