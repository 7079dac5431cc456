import re

from tests.tiny import ROOT


def test_the_examples_run_and_the_first_finds_a_lesion(finished, tmp_path, monkeypatch):
    page = (ROOT / "docs/library.md").read_text("utf-8")
    first, *others = re.findall("```python\n(.*?)```", page, re.S)
    assert len(first.splitlines()) <= 10
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "demo").symlink_to(finished)
    names = {}
    for code in [first, *others]:
        exec(code, names)
    cut, weak, spared, _ = names["answers"].changes()
    assert cut["accuracy_change"] < -0.3 and cut["confidence_change"].high < -0.1
    assert cut["confidence_change"] < weak["confidence_change"] < 0
    assert spared["task"] == "facts" and spared["accuracy_change"] > cut["accuracy_change"] / 2
    assert len((tmp_path / "answers.csv").read_text("utf-8").splitlines()) == 1 + 2 * 40 * 3
