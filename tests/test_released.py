"""What version 0.1.0 stored, in format 1, still opens whole. released/make.sh wrote the files."""

import json
import subprocess
import tarfile
from pathlib import Path

import pytest

from qwen_lesion import run
from tests import studies
from tests.studies import refused, research, results, score, snapshot, verifier

ARCHIVE = Path(__file__).with_name("released") / "format1.tar.xz"


@pytest.fixture
def old(tmp_path):
    """It holds the runs half/ and finished/, the homes spent/ and unspent/, and sealed/."""
    subprocess.run(["tar", "-xpf", ARCHIVE, "--no-same-owner"], cwd=tmp_path, check=True)
    return tmp_path


def test_the_files_are_of_format_1_and_name_no_machine():
    with tarfile.open(ARCHIVE) as tar:
        files = {m.name: tar.extractfile(m).read() for m in tar if m.name.endswith((".json", "l"))}
    assert {json.loads(files[n])["format"] for n in files if n.endswith(".json")} == {1}
    assert not [name for name, data in files.items() if b'"/' in data.replace(b'"state":"/', b"")]


def test_the_status_is_shown_and_changes_nothing(old):
    before = snapshot(old)
    for name, unfinished in (("half", 7), ("finished", 0)):
        ended = research("--out", old / name, "--status")
        assert ended.status == 0 and "planted/aware in float32" in ended.out
        assert (len(ended.out.splitlines()), ended.out.count("not run")) == (13, unfinished)
    assert snapshot(old) == before


def test_a_finished_run_takes_its_sealed_result_and_draws_its_report(old):
    folder, result, before = old / "finished", old / "sealed/results.json", snapshot(old)
    assert research("--out", folder).status == 0
    assert (folder / "report/results.json").read_bytes() == before[folder / "report/results.json"]
    for wrong in (results(folder) | {"kind": "sealed"}, results(result) | {"hypotheses": 7}):
        (old / "wrong.json").write_text(json.dumps(wrong | {"execution": {}}))
        assert refused(research("--out", folder, "--results", old / "wrong.json"))
    ended = studies.call(run, "--out", folder, "--results", result)
    assert ended.status == 0 and "(sealed)" in ended.out
    assert (folder / "report/results.json").read_bytes() == result.read_bytes()
    assert "sealed" in (folder / "report/report.md").read_text("utf-8")[:1500].lower()
    assert (folder / "bundle.tar").read_bytes() == before[folder / "bundle.tar"]
    assert {json.loads(path.read_bytes())["format"] for path in folder.rglob("*/result.json")} == {
        1
    }
    assert json.loads((folder / "state.json").read_bytes())["format"] == 1


def test_an_old_bundle_points_to_its_own_verifier(old):
    assert refused(
        verifier(old / "finished/bundle.tar", "--check"), "format 1", "unpacked/verify.py"
    )
    before = snapshot(old)
    assert refused(
        studies.call(run, "--out", old / "finished", "--commitment", "a" * 64), "--correction"
    )
    assert snapshot(old) == before


@pytest.mark.slow
def test_an_old_bundles_own_verifier_checks_its_result(old):
    (code := old / "unpacked").mkdir()
    subprocess.run(["tar", "-xf", old / "finished/bundle.tar"], cwd=code, check=True)
    options = ("finished/bundle.tar", "--check", "--results", "sealed/results.json")
    subprocess.run(studies.command("verify.py", *options, root=code), cwd=old, check=True)


def test_half_a_run_goes_on_through_a_correction_with_no_file_lost(old):
    folder, before = old / "half", snapshot(old / "half")
    assert refused(studies.call(run, "--out", folder), "earlier version", "--correction")
    assert snapshot(folder) == before
    ended = research("--out", folder, "--correction", "l1", "version 0.2.0", "--keep-going")
    assert ended.status == 0 and "every phase is measured again" in ended.out
    assert (folder / "events.jsonl").read_bytes().startswith(before.pop(folder / "events.jsonl"))
    kept = snapshot(folder / "superseded" / "1")
    for path, data in before.items():
        assert kept[folder / "superseded" / "1" / path.relative_to(folder)] == data
    found = results(folder)
    assert (found["format"], found["protocol"]["items"]["dev"]) == (2, 12)
    assert found["corrections"][0]["charged"] == ["l1", "pilot", "r1", "r2"]
    assert studies.check(folder, folder / "report/results.json").status == 0


@pytest.mark.parametrize("home", ["spent", "unspent"])
def test_a_spent_home_stays_spent_and_an_unspent_secret_scores_a_new_bundle(old, little, home):
    (place := old / "place").mkdir(mode=0o700)
    before = snapshot((old / home).rename(place / "home"))
    ended = verifier("--init", "--home", place / "home")
    assert refused(ended, "has a secret already")
    folder = studies.copy_of(little, place)
    assert research("--out", folder, "--commitment", ended.err.split()[-1]).status == 0
    scored = score(place)
    revealing = verifier("--reveal", "--home", place / "home", "--out", place / "out")
    if home == "spent":
        assert refused(scored, "one shot went to") and refused(revealing, "earlier version")
        assert snapshot(place / "home") == before
    else:
        assert scored.status == revealing.status == 0
        ended = studies.check(folder, place / "out/results.json", place / "out/revealed.tar")
        assert ended.status == 0 and "(sealed)" in ended.out
