import getpass
import io
import json
import random
import subprocess
import tarfile

import pytest

from qwen_lesion.prereg import Refusal
from qwen_lesion.prereg.seal import bundle
from qwen_lesion.runner.journal import pretty
from tests import studies, tiny
from tests.studies import edit_code, refused, verifier


@pytest.fixture
def check(tmp_path, monkeypatch):
    """`--check` on some bytes, in an empty folder that must stay so."""
    monkeypatch.chdir(tmp_path)

    def check(data, *options):
        (tmp_path / "bundle.tar").write_bytes(data)
        ended = verifier("bundle.tar", "--check", *options)
        assert {path.name for path in tmp_path.iterdir()} <= {"bundle.tar", "results.json"}
        return ended

    return check


@pytest.fixture
def data(finished):
    return (finished / "bundle.tar").read_bytes()


def forged(finished, part, change):
    """A bundle in which one part was edited, and the manifest made to fit."""
    files = bundle.read(finished / "bundle.tar").files
    stored = json.loads(files[f"study/{part}.json"])
    change(stored[part])
    return bundle.pack(files | {f"study/{part}.json": pretty(stored)})


def test_check_prints_the_hashes_gates_and_deviations(check, data, finished):
    ended, found = check(data), studies.results(finished)
    assert ended.status == 0
    assert all(
        found["provenance"][f"{n}_sha256"] in ended.out for n in ("bundle", "code", "protocol")
    )
    assert ended.out.count(" passed: ") == 5
    assert "deviation: items.dev is 60, registered 600" in ended.out


def test_a_bundle_holds_no_weights_paths_names_or_times(data, finished):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        assert {(m.mtime, m.uid, m.uname) for m in tar} == {(0, 0, "")}
    frozen = bundle.read(finished / "bundle.tar")
    text = b"".join(data for name, data in frozen.files.items() if name.endswith(".json")).decode()
    for word in (tiny.ROOT, finished, f'"{getpass.getuser()}"', "batch_size", "seconds", '"state"'):
        assert str(word) not in text
    assert [name for name in frozen.files if "safetensors" in name] == ["study/means.safetensors"]
    study = frozen.study()
    widths = {"heads": study.config.head_dim, "neurons": 1}
    cuts = study.lesions + study.second + study.controls
    needed = {(cut.means, cut.family, index) for cut in cuts for index in cut.components}
    assert frozen.means(study).isfinite().sum() == sum(widths[family] for _, family, _ in needed)


def test_an_unpacked_bundle_verifies_itself(finished, tmp_path):
    subprocess.run(["tar", "-xf", finished / "bundle.tar"], cwd=tmp_path, check=True)
    options = (finished / "bundle.tar", "--rehearse", "--model", tiny.ROOT / "planted" / "aware")
    subprocess.run(studies.command("verify.py", *options, root=tmp_path), cwd=tmp_path, check=True)
    assert studies.results(tmp_path / "rehearsal" / "results.json") == studies.results(finished)


def test_any_changed_byte_or_length_is_refused(data, tmp_path):
    places = [*range(0, 1100, 13), *random.Random(0).sample(range(len(data)), 60), len(data) - 1]
    changed = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in places]
    for damaged in [
        *changed,
        data + b"\0",
        *(data[:end] for end in (0, 700, len(data) // 2, -1, -512)),
    ]:
        (tmp_path / "bundle.tar").write_bytes(damaged)
        with pytest.raises(Refusal):
            bundle.read(tmp_path / "bundle.tar")


@pytest.mark.parametrize(
    ("name", "kind", "word"),
    [
        ("extra.py", tarfile.REGTYPE, "extra.py"),
        ("stats.py", tarfile.REGTYPE, "repeated"),
        ("../outside.py", tarfile.REGTYPE, "inside the folder"),
        ("/outside.py", tarfile.REGTYPE, "inside the folder"),
        ("link", tarfile.SYMTYPE, "plain file"),
        ("link", tarfile.LNKTYPE, "plain file"),
    ],
)
def test_an_odd_member_is_refused(check, data, name, kind, word):
    with tarfile.open(fileobj=(archive := io.BytesIO(data)), mode="a") as tar:
        member = tarfile.TarInfo(name)
        member.type = kind
        tar.addfile(member)
    assert refused(check(archive.getvalue()), word)


def test_a_missing_member_is_refused(check, data, finished):
    with tarfile.open(finished / "bundle.tar") as tar:
        start, end = tar.getmember("run.py").offset, tar.getmember("stats.py").offset
    assert refused(check(data[:start] + data[end:]), "run.py")
    files = bundle.read(finished / "bundle.tar").files
    for name in ("study/rows.json", "study/means.safetensors"):
        assert refused(check(bundle.pack({n: d for n, d in files.items() if n != name})), name)


def test_an_archive_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.tar").open("wb") as file:
        file.truncate(bundle.MAX_BYTES + 1)
    assert refused(verifier(tmp_path / "huge.tar", "--check"), "512 MiB")


def test_other_code_is_named_and_never_run(check, data, finished, monkeypatch):
    files = bundle.read(finished / "bundle.tar").files
    ended = check(bundle.pack(files | {"stats.py": b"open('ran', 'w')", "numpy.py": b""}))
    assert refused(ended, "numpy.py", "stats.py", "tar -xf", "unpacked/verify.py")
    edit_code(monkeypatch, "data/fluency.txt")
    assert refused(check(data), "data/fluency.txt")


def every_reply(rows, prefix, reply):
    for row in (row for name in rows if name.startswith(prefix) for row in rows[name].values()):
        row["reply"] = reply


@pytest.mark.parametrize(
    ("part", "change", "word"),
    [
        ("phases", lambda p: p["r1"].update(chosen=3), "phase r1"),
        (
            "phases",
            lambda p: p["r2"]["tasks"]["arithmetic"]["auroc"].update(estimate=0.61),
            "phase r2",
        ),
        ("phases", lambda p: p["l1"]["lesions"][0]["components"].append(0), "phase l1"),
        ("phases", lambda p: p["controls"]["controls"][0].update(matched="yes"), "phase controls"),
        (
            "phases",
            lambda p: p["observer"].update(valid=not p["observer"]["valid"]),
            "phase observer",
        ),
        ("phases", lambda p: p["rank"]["splits"][0]["heads"]["scores"].reverse(), "ranking"),
        ("phases", lambda p: p.pop("l2"), "order of phases"),
        ("protocol", lambda p: p["r2"].update(min_auroc=0.5), "protocol hash"),
        ("dev_hashes", lambda h: h["problems"].pop(), "dev hashes"),
        ("rows", lambda rows: every_reply(rows, "answer/healthy", "7"), "phase pilot"),
        ("rows", lambda rows: every_reply(rows, "answer/sham", "7"), "phase l2"),
        ("rows", lambda rows: rows.pop(next(n for n in rows if n.startswith("fluency"))), "lacks"),
    ],
)
def test_evidence_that_does_not_bear_out_a_decision_is_refused(check, finished, part, change, word):
    assert refused(check(forged(finished, part, change)), word)


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda r: None, None),
        (lambda r: r["provenance"].update(bundle_sha256="0" * 64), "belongs to bundle"),
        (lambda r: r["hypotheses"]["H2"].update(status="supported"), "hypotheses"),
        (lambda r: r["metrics"]["probe_auroc"].update(estimate=0.123), "metrics"),
        (lambda r: r["gates"]["R2"].update(summary="fine"), "gates"),
        (lambda r: r.update(kind="sealed"), "cannot give"),
        (lambda r: r.pop("figures"), "not a results.json"),
    ],
)
def test_a_result_must_belong_to_the_bundle_and_follow_from_its_figures(
    check, data, finished, tmp_path, change, word
):
    change(found := studies.results(finished))
    (tmp_path / "results.json").write_text(json.dumps(found))
    ended = check(data, "--results", "results.json")
    assert refused(ended, word) if word else "verdicts follow" in ended.out
