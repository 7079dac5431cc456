"""S61: a study that moves from one device to another."""

import json
import shutil
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest

from qwen_lesion import lab, qwen3, run
from qwen_lesion.models import invariance
from qwen_lesion.prereg import protocol
from qwen_lesion.runner import bundle, journal, machine, ranking, saving
from qwen_lesion.runner.folder import AFTER_DEV, RunFolder
from tests import studies, tiny
from tests.report import pages
from tests.studies import copy_of, frozen, refused, research, score, verifier

DEV = [phase for phase in run.PHASES if phase not in AFTER_DEV]


@contextmanager
def device(number):
    """A machine whose products round in a way of its own."""
    linear, describe = qwen3.linear, machine.describe
    with (
        mock.patch.object(qwen3, "linear", lambda *given: linear(*given) * (1 + 1e-5 * number)),
        mock.patch.object(
            machine, "describe", lambda on: describe(on) | {"device": f"no. {number}"}
        ),
        mock.patch.object(invariance, "settle", lambda _, own: settled(own)),
    ):
        yield


def settled(reader):
    return reader, "batched", invariance.signature(reader)


@contextmanager
def interrupted(owner, name, after):
    """Ctrl-C at a later call of that function."""
    original, calls = getattr(owner, name), Counter()

    def stopping(*given):
        calls[name] += 1
        if calls[name] > after:
            raise KeyboardInterrupt
        return original(*given)

    unguarded = mock.patch.object(studies.console, "guarded", lambda main: main())
    with mock.patch.object(owner, name, stopping), unguarded, pytest.raises(KeyboardInterrupt):
        yield


def published(folder):
    return json.loads((folder / "results.json").read_bytes())


@pytest.fixture(scope="module")
def travelled(tmp_path_factory, little_protocol):
    """Each phase on a device of its own."""
    folder = tmp_path_factory.mktemp("travelled")
    for number, phase in enumerate(run.PHASES, 1):
        with device(number):
            ended = research("--protocol", little_protocol, "--out", folder, "--phase", phase)
        assert ended.status == 0, ended
    return folder


def test_each_phase_reads_the_rows_of_its_own_device_and_the_result_names_it(travelled):
    execution = published(travelled / "report")["execution"]
    named = {phase: own["device"] for phase, own in execution["measured_on"].items()}
    assert named == {phase: f"no. {number}" for number, phase in enumerate(DEV, 1)}
    assert execution["device"] == f"no. {len(DEV) + 1}"
    for phase in set(DEV) - {"register", "rank"}:
        rows = saving.RowLog(travelled / phase / "rows.jsonl").rows
        assert {name[-12:] for name in rows} == {execution["measured_on"][phase]["bits"][:12]}
    report = travelled / "report"
    assert studies.check(travelled, report / "results.json", report / "revealed.tar").status == 0
    assert len(lab.open_run(travelled).dev["facts"].items) == studies.LITTLE["items.dev"]


def test_the_report_lists_the_devices_in_the_order_of_their_phases(travelled):
    page = pages.text(published(travelled / "report"))
    places = [page.index(f"| no. {number};") for number in range(1, len(DEV) + 2)]
    assert places == sorted(places)


def test_healthy_rows_of_another_device_would_have_failed_l2(travelled):
    study = frozen(travelled).study
    healthy = [study.during(phase).source.answers(study.target) for phase in ("r2", "l2")]
    assert all(a["bits"] != b["bits"] for a, b in zip(*healthy, strict=True))
    assert study.results["l2"]["status"] == "passed"


@pytest.mark.parametrize("phase", ["r1", "l1", "l2", "observer"])
def test_a_bundle_cannot_credit_a_phase_to_another_device(travelled, tmp_path, phase):
    study = RunFolder.open(travelled).study
    study.devices[phase] = study.devices["r2"]
    own = frozen(travelled)
    data = bundle.build(study, own.files[bundle.MEANS], own.part("seal"))
    (tmp_path / "bundle.tar").write_bytes(data)
    assert refused(verifier(tmp_path / "bundle.tar", "--check"), "rows")


@pytest.mark.parametrize(
    ("phase", "before", "owner", "name"),
    [("rank", "r2", ranking, "survey"), ("l2", "l1", machine.Loaded, "measure")],
)
def test_half_a_phase_from_another_device_changes_nothing(
    little_protocol, tmp_path, phase, before, owner, name
):
    with device(1):
        research("--protocol", little_protocol, "--out", tmp_path / "broken", "--phase", before)
        shutil.copytree(tmp_path / "broken", tmp_path / "clean")
        with interrupted(owner, name, after=2):
            research("--out", tmp_path / "broken")
    assert list((tmp_path / "broken" / phase).iterdir())
    with device(2):
        for folder in tmp_path.iterdir():
            assert research("--out", folder, "--phase", phase).status == 0
    broken, clean = (RunFolder.open(folder) for folder in tmp_path.iterdir())
    assert broken.results() == clean.results() and broken.devices() == clean.devices()
    assert (clean.devices()[before]["device"], clean.devices()[phase]["device"]) == (
        "no. 1",
        "no. 2",
    )


def test_a_finished_phases_lost_rows_are_measured_only_on_its_own_device(travelled, tmp_path):
    folder = copy_of(travelled, tmp_path)
    (folder / "r2" / "rows.jsonl").unlink()
    (folder / "bundle.tar").unlink()
    with device(20):
        assert refused(research("--out", folder), "other numbers")
    with device(DEV.index("r2") + 1):
        assert research("--out", folder).status == 0
    assert frozen(folder).sha256 == frozen(travelled).sha256


@pytest.mark.parametrize(("number", "status"), [(20, 0), (50_000, 2)])
def test_a_correction_holds_another_machines_rows_to_a_tolerance(
    travelled, tmp_path, monkeypatch, number, status
):
    folder, code = copy_of(travelled, tmp_path), bundle.audited()
    monkeypatch.setattr(bundle, "audited", lambda: code | {"run.py": code["run.py"] + b"\n"})
    with device(number):
        ended = research("--out", folder, "--correction", "observer", "a fix", "--phase", "probe")
    assert ended.status == status and ("come out differently" in ended.err) == bool(status)


def test_scoring_goes_on_elsewhere_with_none_of_the_first_devices_rows(travelled, tmp_path):
    place = studies.commit(travelled, tmp_path / "broken")
    clean = shutil.copytree(place, tmp_path / "clean")
    keep = journal.save

    def until_the_result(path, *rest):
        return 1 / 0 if path.name == "result.json" else keep(path, *rest)

    with device(20), mock.patch.object(journal, "save", until_the_result):
        with pytest.raises(ZeroDivisionError):
            score(place)
        nothing_twice = mock.patch.object(machine.Loaded, "measure", side_effect=AssertionError)
        with nothing_twice, pytest.raises(ZeroDivisionError):  # not even the rehearsal
            score(place)
    with device(21):
        assert score(place).status == score(clean).status == 0
    assert studies.results(place / "out/results.json") == studies.results(
        clean / "out/results.json"
    )
    assert [len(published(p / "out")["execution"]["abandoned"]) for p in (place, clean)] == [1, 0]
    (place / "home" / "revealed.tar").unlink()
    with device(20):
        assert refused(score(place), "other numbers")


@pytest.mark.parametrize(("before", "phase"), [("register", "pilot"), ("rank", "l1")])
def test_two_protocols_share_the_rows_that_they_have_in_common(little, tmp_path, before, phase):
    changed = studies.LITTLE | {
        "confidence.question": protocol.registered()["confidence"]["question"][:-1]
    }
    rules, folder = tiny.protocol_file(tmp_path / "other.toml", changed), tmp_path / "run"
    assert research("--protocol", rules, "--out", folder, "--phase", before).status == 0
    (folder / phase).mkdir()
    shutil.copy(little / phase / "rows.jsonl", folder / phase)
    with mock.patch.object(machine.Loaded, "measure", side_effect=AssertionError):
        assert research("--out", folder, "--phase", phase).status == 0
    assert RunFolder.open(folder).result(phase) == RunFolder.open(little).result(phase)
