import hashlib
import json
import os
import shlex
import shutil
import stat

import pytest

from qwen_lesion import fixtures, qwen3, verify
from qwen_lesion.prereg import Refusal
from qwen_lesion.prereg.conclude import hypotheses
from qwen_lesion.prereg.measure.engine import Engine
from qwen_lesion.prereg.seal import bundle
from qwen_lesion.prereg.seal import shot as seal
from qwen_lesion.runner import journal
from tests import studies
from tests.studies import copy_of, edit_code, refused, research, results, snapshot, verifier

require_protected_code = seal.require_protected_code


@pytest.fixture(scope="module", autouse=True)
def anyones_checkout():
    """The tests' own checkout may be open to its group. That refusal has a test of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(seal, "require_protected_code", lambda home: None)
        yield


@pytest.fixture(scope="module")
def committed(finished, tmp_path_factory):
    """A fresh home, and a run that is committed to its secret."""
    base = tmp_path_factory.mktemp("committed")
    commitment = verifier("--init", "--home", base / "home").out.strip()
    assert research("--out", copy_of(finished, base), "--commitment", commitment).status == 0
    return base


@pytest.fixture
def place(committed, tmp_path):
    return copy_of(committed, tmp_path, "place")


def score(place, *options, run="run"):
    return verifier(
        place / run / "bundle.tar", "--home", place / "home", "--out", place / "out", *options
    )


@pytest.fixture(scope="module")
def sealed(committed, tmp_path_factory):
    place = copy_of(committed, tmp_path_factory.mktemp("sealed"), "place")
    ended = score(place)
    assert ended.status == 0, ended
    (place / "out" / "terminal.txt").write_text(ended.out + ended.err)
    return place


def answer(place):
    return results(place / "out" / "results.json")


def secrets_of(home, beyond=()):
    drawn = journal.load(home / "items.json")
    hidden = [item for item in drawn["support"] + drawn["items"] if item["id"] not in beyond]
    words = [
        (i["id"], i["problem"], json.dumps(i["problem"]), fixtures.problem_hash(i["problem"]))
        for i in hidden
    ]
    return [(home / "secret").read_text(), *(word for own in words for word in own)]


def test_init_makes_a_private_secret_once(tmp_path):
    home = tmp_path / "home"
    commitment = verifier("--init", "--home", home).out.strip()
    secret = (home / "secret").read_bytes()
    assert commitment == hashlib.sha256(secret).hexdigest() and len(secret) == 64
    assert [stat.S_IMODE(p.stat().st_mode) for p in (home, home / "secret")] == [0o700, 0o600]
    assert refused(verifier("--init", "--home", home), commitment)
    assert (home / "secret").read_bytes() == secret
    assert verifier("--init", "--home", tmp_path / "other").out.strip() != commitment


def test_a_commitment_freezes_again_without_repeating_dev(committed, finished):
    old, new = (
        bundle.read(folder / "bundle.tar").files for folder in (finished, committed / "run")
    )
    assert bundle.differing(old, new) == ["study/seal.json"]
    events = list(journal.lines(committed / "run" / "events.jsonl"))
    assert [e["phase"] for e in events if e["event"] == "started"][12:] == ["freeze", "report"]


def test_the_sealed_result_is_on_new_items_and_checks_out(sealed):
    found, drawn = answer(sealed), journal.load(sealed / "home" / "items.json")
    assert (found["kind"], found["audit"]["items"], found["audit"]["support_items"]) == (
        "sealed",
        90,
        30,
    )
    public = bundle.read(sealed / "run" / "bundle.tar").json("dev_hashes")["problems"]
    assert not {
        fixtures.problem_hash(i["problem"]) for i in drawn["support"] + drawn["items"]
    } & set(public)
    target = sorted(item["id"] for item in drawn["items"] if item["task"] == "arithmetic")
    assert [example["id"] for example in found["examples"]] == target[:8]
    assert (
        verifier(
            sealed / "run/bundle.tar", "--check", "--results", sealed / "out/results.json"
        ).status
        == 0
    )


def test_every_condition_is_measured_and_none_is_copied(sealed):
    study = bundle.read(sealed / "run" / "bundle.tar").study()
    rows = journal.RowStore(sealed / "home" / "rows.jsonl").rows
    lesions = study.lesions + study.second
    for cut in lesions:
        for mode in ("cut", "sham", "repaired"):
            names = sorted(n.split("/")[0] for n in rows if f"/{mode}-{cut.name}/" in n)
            assert names == ["answer", "confidence", "confidence"]  # alone, and after its history
    table = answer(sealed)["table"]
    for task in fixtures.TASKS:
        cell = {name: own[task]["per_member"] for name, own in table.items()}
        assert (
            cell["answer_only"]["accuracy"]
            == cell["observer"]["accuracy"]
            == cell["targeted"]["accuracy"]
        )
        assert set(cell["answer_only"]["confidence"]) == set(cell["healthy"]["confidence"])
        assert (
            cell["history_sham"]
            == cell["history_repaired"]
            == cell["observer"]
            != cell["history_matched"]
        )


def test_nothing_comes_out_but_the_eight_examples(sealed, tmp_path):
    folder = copy_of(sealed / "run", tmp_path)
    assert (
        studies.call(studies.run, "--out", folder, "--results", sealed / "out/results.json").status
        == 0
    )
    text = b"".join([*snapshot(sealed / "out").values(), *snapshot(folder).values()]).decode(
        errors="ignore"
    )
    eight = [example["id"] for example in answer(sealed)["examples"]]
    assert all(name in text for name in eight)
    assert [word for word in secrets_of(sealed / "home", eight) if word in text] == []


def test_the_final_report_takes_only_this_bundles_sealed_result(sealed, finished, tmp_path):
    mine, other = copy_of(sealed / "run", tmp_path), copy_of(finished, tmp_path, "other")
    options = ("--phase", "report", "--results")
    assert refused(research("--out", other, *options, sealed / "out/results.json"), "belongs to")
    assert refused(research("--out", mine, *options, mine / "report/results.json"), "not a sealed")
    assert research("--out", mine, *options, sealed / "out/results.json").status == 0
    assert research("--out", mine).status == 0
    assert results(mine) == answer(sealed)
    assert refused(research("--out", mine, "--commitment", "a" * 64), "final")


def test_the_same_bundle_again_prints_the_stored_result(sealed, tmp_path, monkeypatch):
    place = copy_of(sealed, tmp_path, "place")
    shutil.rmtree(place / "out")
    monkeypatch.setattr(qwen3, "load", lambda *_: pytest.fail("the model was loaded"))
    assert "H1" in score(place).out
    assert (place / "out/results.json").read_bytes() == (sealed / "out/results.json").read_bytes()
    assert refused(score(place, "--rehearse"), "must not replace")


def test_a_refusal_spends_nothing(place, finished, monkeypatch):
    copy_of(finished, place, "uncommitted")
    assert refused(score(place, run="uncommitted"), "no commitment")
    assert research("--out", place / "uncommitted", "--commitment", "a" * 64).status == 0
    assert refused(score(place, run="uncommitted"), "another secret")
    assert refused(score(place, "--model", "planted/blind"), "model.safetensors")
    assert refused(score(place, "--results", place), "goes with --check")
    for path, mode in ((place / "home", 0o700), (place / "home" / "secret", 0o600)):
        path.chmod(mode | 0o040)
        assert refused(score(place), "closed to all others")
        path.chmod(mode)
    with monkeypatch.context() as patch:  # a device that gets lesions wrong
        patch.setattr(qwen3.Step, "site", lambda step, x, *at: x)
        assert refused(score(place), "does not reproduce")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # a failed rehearsal
        patch.setattr(hypotheses, "analyse", lambda *_, **__: 1 / 0)
        score(place)
    assert [path.name for path in (place / "home").iterdir()] == ["secret"]


@pytest.mark.parametrize("open_to_others", ["prereg/seal.py", "data", ".", ".."])
def test_code_that_others_can_write_is_refused(tmp_path, monkeypatch, open_to_others):
    for name, data in bundle.audited().items():
        journal.write(tmp_path / "code" / name, data)
    for path in tmp_path.rglob("*"):
        path.chmod(0o700)
    monkeypatch.setattr(seal, "ROOT", tmp_path / "code")
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    monkeypatch.setattr("torch.__file__", str(tmp_path / "code" / "torch" / "__init__.py"))
    require_protected_code(tmp_path)
    (path := (tmp_path / "code" / open_to_others).resolve()).chmod(0o770)
    with pytest.raises(Refusal, match=f"can write {path}:"):
        require_protected_code(tmp_path)


def crash(place, monkeypatch, where):
    """Fail once the shot is spent, with a message that quotes held-out problems."""
    target, name = (Engine, "row") if where == "measuring" else (hypotheses, "analyse")
    original, calls = getattr(target, name), []

    def failing(*args, **options):
        if (place / "home" / "items.json").exists():
            calls.append(name)
            if where != "measuring" or len(calls) == 500:
                raise KeyError(secrets_of(place / "home"))
        return original(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(target, name, failing)
        ended = score(place)
    assert refused(ended, "KeyError", "rows so far are kept")
    assert not (place / "out").exists()
    assert [word for word in secrets_of(place / "home") if word in ended.out + ended.err] == []


@pytest.mark.parametrize("where", ["measuring", "analysis"])
def test_a_crash_leaks_nothing_and_the_same_bundle_resumes(place, sealed, monkeypatch, where):
    crash(place, monkeypatch, where)
    stored = sum(map(len, journal.RowStore(place / "home" / "rows.jsonl").rows.values()))
    assert (stored == answer(sealed)["audit"]["rows"]) == (where == "analysis") and stored > 300
    assert score(place).status == 0
    assert answer(place) == answer(sealed)


def test_a_recorded_correction_may_take_over_until_a_result_is_out(place, sealed, monkeypatch):
    crash(place, monkeypatch, "analysis")
    first = bundle.read(place / "run" / "bundle.tar").sha256
    edit_code(monkeypatch)
    assert research("--out", place / "run", "--correction", "freeze", "a KeyError").status == 0
    assert score(place).status == 0
    assert answer(place)["audit"]["bundles"] == [
        first,
        bundle.read(place / "run/bundle.tar").sha256,
    ]
    assert answer(place)["figures"] == answer(sealed)["figures"]
    edit_code(monkeypatch)
    assert research("--out", place / "run", "--correction", "freeze", "a better result").status == 0
    assert refused(score(place), "one shot went to")


def test_any_other_bundle_is_refused_for_ever(place, monkeypatch):
    crash(place, monkeypatch, "analysis")
    frozen = bundle.read(place / "run" / "bundle.tar")
    corrected = {"seal": frozen.json("seal") | {"corrections": [{"phase": "freeze"}]}}
    files = frozen.files | {"stats.py": b"", "study/seal.json": json.dumps(corrected).encode()}
    assert seal.admit(place / "home", bundle.Bundle("next", files))["bundles"] == [
        frozen.sha256,
        "next",
    ]
    others = [
        files | {name: b"other"} for name in frozen.files if not name.endswith((".py", "seal.json"))
    ]
    for other in [*others, frozen.files | {"stats.py": b"with no record"}]:
        with pytest.raises(Refusal, match="one shot went to"):
            seal.admit(place / "home", bundle.Bundle("other", other))


def test_the_loser_of_two_simultaneous_starts_is_refused(place, monkeypatch):
    losers, rehearse = [], verify.rehearse
    monkeypatch.setattr(
        verify, "rehearse", lambda *args: losers.append(score(place)) or rehearse(*args)
    )
    assert score(place).status == 0
    assert refused(*losers, "another process")


def test_held_out_rows_never_come_from_two_kinds_of_device(place, monkeypatch):
    crash(place, monkeypatch, "measuring")
    swiglu = qwen3.swiglu
    monkeypatch.setattr(qwen3, "swiglu", lambda gate, up: swiglu(gate, up) * 1.000001)
    assert refused(score(place), "other numbers")


def test_a_separate_command_measures_and_is_never_given_the_seed(place, sealed, monkeypatch):
    far = shlex.join(studies.command("verify.py", place / "run" / "bundle.tar", "--measure"))
    tapped = shlex.join(["sh", "-c", f"tee {shlex.quote(str(place / 'sent'))} | {far}"])
    monkeypatch.setattr(qwen3, "load", lambda *_: pytest.fail("the model was loaded at home"))
    assert refused(score(place, "--measure-with", "echo Welcome"), "measuring command")
    assert score(place, "--measure-with", tapped).status == 0
    assert answer(place) == answer(sealed)
    secret, _, _, quoted, *_ = secrets_of(place / "home")
    sent = (place / "sent").read_text()
    assert quoted[:-1] in sent and secret not in sent + str(os.environ)
