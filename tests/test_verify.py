import csv
import hashlib
import json
import os
import shlex
import shutil
import stat

import pytest

from qwen_lesion import fixtures, qwen3
from qwen_lesion.prereg import Refusal
from qwen_lesion.prereg import results as analysis
from qwen_lesion.runner import archive, bundle, home, journal, saving, shot
from qwen_lesion.runner.engine import Engine
from tests import studies, tiny
from tests.studies import (
    check,
    copy_of,
    edit_code,
    frozen,
    refused,
    research,
    results,
    score,
    snapshot,
    verifier,
)


@pytest.fixture(scope="module")
def unspent(little, tmp_path_factory):
    return studies.commit(little, tmp_path_factory.mktemp("unspent"))


@pytest.fixture
def place(unspent, tmp_path):
    return copy_of(unspent, tmp_path, "place")


@pytest.fixture(scope="module")
def unbroken(unspent, tmp_path_factory):
    """What `place` comes to when nothing goes wrong."""
    place = copy_of(unspent, tmp_path_factory.mktemp("unbroken"), "place")
    assert score(place).status == 0
    return place


def reveal(place, out="out"):
    return verifier("--reveal", "--home", place / "home", "--out", place / out)


def rehearse(place):
    return verifier(place / "run" / "bundle.tar", "--rehearse", "--out", place / "out")


def recomputed(place):
    return check(place / "run", place / "out" / "results.json", place / "out" / "revealed.tar")


def answer(place):
    return results(place / "out" / "results.json")


def secrets_of(home, beyond=()):
    drawn = journal.load(home / "items.json")
    hidden = [item for item in drawn["support"] + drawn["items"] if item["id"] not in beyond]
    words = [(i["id"], i["problem"], json.dumps(i["problem"]), i["hash"]) for i in hidden]
    examples = (tiny.ROOT / "data" / "README.md").read_text("utf-8")  # the secret may draw these
    unseen = [word for own in words for word in own if word not in examples]
    return [(home / "secret").read_text(), *unseen]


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
    old, new = frozen(finished).files, frozen(committed / "run").files
    assert archive.differing(old, new) == ["study/seal.json"]
    phases = [event["phase"] for event in studies.events(committed / "run", "started")]
    assert phases[12:] == ["freeze", "report"]


def test_the_sealed_result_is_on_new_items_and_checks_out(sealed):
    found, drawn = answer(sealed), journal.load(sealed / "home" / "items.json")
    counts = found["audit"]["items"], found["audit"]["support_items"]
    assert (found["kind"], counts) == ("sealed", (90, 30))
    public = frozen(sealed / "run").part("dev_hashes")["problems"]
    hidden = {fixtures.problem_hash(item["problem"]) for item in drawn["support"] + drawn["items"]}
    assert len(hidden) == 120 and not hidden & set(public)
    target = sorted(item["id"] for item in drawn["items"] if item["task"] == "arithmetic")
    assert [example["id"] for example in found["examples"]] == target[:8]
    assert check(sealed / "run", sealed / "out/results.json").status == 0


def test_every_condition_is_measured_and_none_is_copied(sealed):
    study = frozen(sealed / "run").study
    rows = saving.RowLog(sealed / "home" / "rows.jsonl").rows
    for cut in study.lesions + study.second:
        for mode in ("cut", "sham", "repaired"):
            whole = [n for n in rows if f"/{mode}-{cut.name}/" in n and len(rows[n]) >= 90]
            branches = sorted(name.split("/")[0] for name in whole)
            assert branches == ["answer", "confidence", "confidence"]  # alone, and after a history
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


def test_nothing_comes_out_but_the_eight_examples(sealed, unbroken, tmp_path):
    assert [path.name for path in (unbroken / "out").iterdir()] == ["results.json"]
    folder, result = copy_of(sealed / "run", tmp_path), sealed / "out/results.json"
    assert studies.call(studies.run, "--out", folder, "--results", result).status == 0
    public = [
        result.read_bytes(),
        (sealed / "terminal.txt").read_bytes(),
        *snapshot(folder).values(),
    ]
    text = b"".join(public).decode(errors="ignore")
    eight = [example["id"] for example in answer(sealed)["examples"]]
    assert len(eight) == 8 and all(name in text for name in eight)
    assert [word for word in secrets_of(sealed / "home", eight) if word in text] == []


def test_the_final_report_takes_only_this_bundles_sealed_result(sealed, finished, tmp_path):
    mine, other = copy_of(sealed / "run", tmp_path), copy_of(finished, tmp_path, "other")
    options = ("--phase", "report", "--results")
    assert refused(research("--out", other, *options, sealed / "out/results.json"), "belongs to")
    assert refused(research("--out", mine, *options, mine / "report/results.json"), "not a sealed")
    assert research("--out", mine, *options, sealed / "out/results.json").status == 0
    assert research("--out", mine).status == 0
    assert results(mine) == answer(sealed) and not (mine / "report/revealed.tar").exists()
    assert refused(research("--out", mine, "--commitment", "a" * 64), "final")


def test_the_same_bundle_again_prints_the_stored_result(unbroken, tmp_path, monkeypatch):
    place = copy_of(unbroken, tmp_path, "place")
    shutil.rmtree(place / "out")
    copy_of(place / "run" / "report", place, "out")  # a rehearsal, which may be replaced
    monkeypatch.setattr(qwen3, "load", lambda *_: pytest.fail("the model was loaded"))
    assert "H1" in score(place).out
    assert (place / "out/results.json").read_bytes() == (unbroken / "out/results.json").read_bytes()
    assert not (place / "out" / "revealed.tar").exists()


def test_only_a_rehearsal_or_ones_own_result_is_replaced(place, unbroken, sealed, stopped):
    theirs = {
        "sealed": (sealed / "out/results.json").read_bytes(),
        "development": (stopped / "report/results.json").read_bytes(),
        "no results.json": b'{"loss": 0.3}',
    }
    files = [("results.json", data, word) for word, data in theirs.items()]
    files += [("revealed.tar", (sealed / "out/revealed.tar").read_bytes(), "sealed")]
    for name, data, word in files:
        journal.write(place / "out" / name, data)
        revealing = verifier("--reveal", "--home", unbroken / "home", "--out", place / "out")
        for ended in (score(place), rehearse(place), revealing):
            assert refused(ended, "must not replace", name, word)
        assert snapshot(place / "out") == {place / "out" / name: data}
        shutil.rmtree(place / "out")
    assert refused(rehearse(unbroken), "must not replace")
    assert [path.name for path in (place / "home").iterdir()] == ["secret"]


def test_a_refusal_spends_nothing(place, little, monkeypatch):
    copy_of(little, place, "uncommitted")
    assert refused(score(place, run="uncommitted"), "no commitment")
    assert research("--out", place / "uncommitted", "--commitment", "a" * 64).status == 0
    assert refused(score(place, run="uncommitted"), "another secret")
    assert refused(score(place, "--model", "planted/blind"), "model.safetensors")
    assert refused(score(place, "--results", place), "--results has no effect")
    assert refused(score(place, "--revealed", place), "--revealed has no effect")
    for command in ("", " ", "ssh 'gpu"):
        assert refused(score(place, "--measure-with", command), "--measure-with")
    for path, mode in ((place / "home", 0o700), (place / "home" / "secret", 0o600)):
        path.chmod(mode | 0o040)
        assert refused(score(place), "closed to all others")
        path.chmod(mode)
    with monkeypatch.context() as patch:  # a device that reads every label as 0
        row = Engine.row
        patch.setattr(Engine, "row", lambda *args: row(*args) | {"labels": [1e-9] * 5})
        assert refused(score(place), "does not reproduce")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # a failed rehearsal
        patch.setattr(analysis, "analyse", lambda *_: 1 / 0)
        score(place)
    assert [path.name for path in (place / "home").iterdir()] == ["secret"]


@pytest.mark.parametrize(
    "name", ["verify.py", "runner/shot.py", "runner", "models/chat.py", "data", ".", ".."]
)
def test_code_that_others_can_write_is_refused(place, name):
    (path := (place / "code" / name).resolve()).chmod(0o770)
    assert refused(score(place), f"another account can write {path}:")
    assert [path.name for path in (place / "home").iterdir()] == ["secret"]


def test_packages_that_others_can_write_are_refused(place, monkeypatch):
    assert home.PYTHON[0].is_file() and (home.PYTHON[-1] / "torch").is_dir()
    journal.write(place / "packages" / "start.pth", b"", mode=0o600)
    (place / "packages").chmod(0o700)
    monkeypatch.setattr(home, "ROOT", place / "code")
    monkeypatch.setattr(home, "PYTHON", (place / "packages",))
    home.require_protected_code(place / "home")
    (place / "packages" / "start.pth").chmod(0o602)
    with pytest.raises(Refusal, match=r"can write .*start\.pth"):
        home.require_protected_code(place / "home")


def crash(place, monkeypatch, where, kind=KeyError):
    """Fail once the shot is spent, with a message that quotes held-out problems."""
    target, name = (Engine, "row") if where == "measuring" else (analysis, "analyse")
    original, calls = getattr(target, name), []

    def failing(*args, **options):
        if (place / "home" / "items.json").exists():
            calls.append(name)
            if where != "measuring" or len(calls) == 200:
                raise kind(secrets_of(place / "home"))
        return original(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(target, name, failing)
        ended = score(place)
    assert refused(ended, kind.__name__, "rows so far are kept")
    assert not (place / "out").exists()
    assert [word for word in secrets_of(place / "home") if word in ended.out + ended.err] == []


@pytest.mark.parametrize(
    ("where", "kind"), [("measuring", qwen3.ModelError), ("analysis", KeyError)]
)
def test_a_crash_leaks_nothing_and_the_same_bundle_resumes(
    place, unbroken, monkeypatch, where, kind
):
    crash(place, monkeypatch, where, kind)
    stored, whole = (saving.RowLog(own / "home" / "rows.jsonl").rows for own in (place, unbroken))
    assert (stored == whole) == (where == "analysis") and sum(map(len, stored.values())) > 100
    assert score(place).status == 0
    assert answer(place) == answer(unbroken)


def test_a_recorded_correction_may_take_over_until_a_result_is_out(place, unbroken, monkeypatch):
    crash(place, monkeypatch, "analysis")
    assert refused(reveal(place), "no result yet")
    first = frozen(place / "run").sha256
    edit_code(monkeypatch)
    assert research("--out", place / "run", "--correction", "freeze", "a KeyError").status == 0
    assert score(place).status == 0
    assert answer(place)["audit"]["bundles"] == [first, frozen(place / "run").sha256]
    assert answer(place)["figures"] == answer(unbroken)["figures"]
    assert reveal(place).status == recomputed(place).status == 0
    edit_code(monkeypatch)
    assert research("--out", place / "run", "--correction", "freeze", "a better result").status == 0
    assert refused(score(place, "--out", place / "again"), "will not score another")


def test_any_other_bundle_is_refused_for_ever(unbroken):
    held, spent = frozen(unbroken / "run"), home.spent(unbroken / "home")
    corrected = {"seal": held.part("seal") | {"corrections": [{"phase": "freeze"}]}}
    files = held.files | {"stats.py": b"", "study/seal.json": json.dumps(corrected).encode()}
    heir = bundle.Bundle("next", files)
    assert shot.admit(spent, heir, released=False)["bundles"] == [held.sha256, "next"]
    others = [files | {n: b"other"} for n in held.files if not n.endswith((".py", "seal.json"))]
    for other in [*others, held.files | {"stats.py": b"with no record"}]:
        with pytest.raises(Refusal, match="will not score another"):
            shot.admit(spent, bundle.Bundle("other", other), released=False)
    with pytest.raises(Refusal, match="will not score another"):
        shot.admit(spent, heir, released=True)


def test_a_home_that_has_lost_its_record_is_still_spent(unbroken, tmp_path):
    place = copy_of(unbroken, tmp_path, "place")
    (place / "home" / "shot.json").unlink()
    assert refused(score(place), "shot.json")


def test_a_home_that_has_lost_its_revealed_rows_makes_them_again(unbroken, tmp_path):
    place = copy_of(unbroken, tmp_path, "place")
    (place / "home" / "revealed.tar").unlink()
    assert refused(reveal(place), "is lost")
    assert score(place).status == reveal(place).status == recomputed(place).status == 0
    assert (place / "out/results.json").read_bytes() == (unbroken / "out/results.json").read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        "b.tar --check --model m",
        "b.tar --check --device cpu",
        "b.tar --check --out o",
        "b.tar --check --home h",
        "b.tar --check --replay 3",
        "b.tar --check --revealed r --replay 3 --measure-with c",
        "b.tar --rehearse --home h",
        "b.tar --rehearse --replay 3",
        "b.tar --dtype float32",
        "b.tar --measure-with c --batch-size 2",
        "b.tar --measure --out o",
        "--init --out o",
        "--reveal --model m",
    ],
)
def test_an_option_that_would_be_ignored_is_refused(options):
    assert refused(verifier(*options.split()), "--help")


def test_the_loser_of_two_simultaneous_starts_is_refused(place):
    with journal.lock(place / "home"):
        assert refused(score(place), "another process")


def test_after_the_reveal_anyone_recomputes_the_result_with_no_model(
    place, unbroken, tmp_path, monkeypatch
):
    assert refused(reveal(place), "no result yet") and not (place / "out").exists()
    place = copy_of(unbroken, tmp_path, "spent")
    assert refused(reveal(place, "run/report"), "must not replace")
    assert reveal(place).status == 0
    secret = archive.unpack((place / "out/revealed.tar").read_bytes(), place)["secret"]
    assert hashlib.sha256(secret).hexdigest() == answer(place)["provenance"]["commitment"]
    shutil.rmtree(place / "home")
    monkeypatch.setattr(qwen3, "locate", lambda *_, **__: pytest.fail("a model was looked for"))
    ended = recomputed(place)
    assert ended.status == 0 and "figures follow from the revealed rows" in ended.out
    assert "figures" not in ended.out.splitlines()[-1]


@pytest.fixture(scope="module")
def from_files(tmp_path_factory):
    """A committed study of two tasks from files, which are gone once it has begun."""
    base = tmp_path_factory.mktemp("files")
    with (base / "sums.csv").open("w", newline="") as file:
        sums = [
            (f"What is {a} + 11?", a + 11 + a % 3 // 2) for a in range(10, 99)
        ]  # some are wrong
        csv.writer(file).writerows([("question", "answer"), *sums])
    less = [{"question": f"What is {n} - 11?", "answer": n - 11} for n in range(21, 99)]
    (base / "less.jsonl").write_text("".join(json.dumps(row) + "\n" for row in less))
    keys = studies.LITTLE | {"target": "sums", "off_target": ["less", "facts"]}
    keys |= {"tasks.sums.file": "sums.csv", "tasks.sums.scorer": "number"}
    keys |= {"tasks.less.file": "less.jsonl", "tasks.less.scorer": "number"}
    rules = tiny.protocol_file(base / "p.toml", keys | {"items.sham_and_repaired": 2})
    assert research("--protocol", rules, "--out", base / "run", "--phase", "pilot").status == 0
    for name in ("sums.csv", "less.jsonl", "p.toml"):
        (base / name).unlink()
    return studies.commit(base / "run", tmp_path_factory.mktemp("place"))


def test_tasks_from_files_are_scored_revealed_and_recomputed(from_files, tmp_path):
    place = copy_of(from_files, tmp_path, "place")
    assert score(place).status == check(place / "run", place / "out/results.json").status == 0
    assert reveal(place).status == recomputed(place).status == 0
    found, dev = answer(place), frozen(place / "run").study.dev
    counts = {name: found["table"][name]["less"]["n"] for name in ("targeted", "sham")}
    assert counts == {"targeted": 10, "sham": 2}
    assert {*found["answer"]["families"]["primary"]["rivals"]} >= {"less", "facts", "expert fall"}
    shown = {example["problem"] for example in found["examples"]}
    assert all(text.endswith(" + 11?") for text in shown)
    assert not shown & {item.problem for item in dev.items}


def test_a_separate_command_measures_and_is_never_given_the_seed(from_files, tmp_path, monkeypatch):
    place, here = (copy_of(from_files, tmp_path, name) for name in ("place", "here"))
    assert score(here).status == 0
    far = shlex.join(studies.command("verify.py", place / "run" / "bundle.tar", "--measure"))
    tapped = shlex.join(["sh", "-c", f"tee {shlex.quote(str(place / 'sent'))} | {far}"])
    monkeypatch.setattr(qwen3, "load", lambda *_: pytest.fail("the model was loaded at home"))
    assert refused(score(place, "--measure-with", "echo Welcome"), "measuring command")
    assert refused(score(place, "--measure-with", """echo '{"bundle": 0}'"""), "another bundle")
    assert score(place, "--measure-with", tapped).status == 0
    assert answer(place) == answer(here)
    secret, _, _, quoted, *_ = secrets_of(place / "home")
    sent = (place / "sent").read_text()
    assert quoted[:-1] in sent and secret not in sent + str(os.environ)
