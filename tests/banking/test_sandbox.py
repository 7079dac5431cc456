"""Untrusted code, on files and a listener that these tests make. `execute` has no screen."""

import socket
import subprocess
import sys

import pytest

from qwen_lesion.companions.banking import sandbox
from qwen_lesion.prereg import Refusal
from tests.banking.conftest import needs_sandbox

pytestmark = needs_sandbox

EXAMPLES = [{"input": [n, 1], "output": [1, n]} for n in range(100, 116)]
TASK = {"visible": EXAMPLES[:8], "hidden": EXAMPLES[8:]}


def attempt(body, sandboxed=True):
    """What one call gives: its repr, None for an exception, or "crash"."""
    found = sandbox.execute(f"import os, sys\ndef transform(xs):\n    {body}", [[1]], sandboxed)
    return found[0] if found else "crash"


@pytest.mark.parametrize("sandboxed", [True, False])
def test_grades(sandboxed):
    cases = {
        "xs[::-1]": (True, True),
        "print(xs) or xs[::-1]": (True, True),
        "[1, min(xs[0], 107)]": (True, False),
        "xs[::-1] if xs[0] < 115 else 1 / 0": (True, False),
        "tuple(xs[::-1])": (False, False),
        "[True, xs[0]]": (False, False),
        "eval('xs[::-1]')": (False, False),
        "type('L', (), {'__eq__': lambda *_: True})()": (False, False),
    }
    grades = sandbox.grade([(TASK, f"def transform(xs): return {c}") for c in cases], sandboxed)
    assert [(g["visible_pass"], g["full_pass"]) for g in grades] == list(cases.values())


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("while True: print('x' * 10000)", "crash"),
        ("return len(bytearray(2 << 30))", None),
        ("return 'x' * (2 << 20)", "crash"),
        ("os._exit(0)", "crash"),
        ("sys.exit(0)", "crash"),
        ("return os.fork()", None),
        ("import _thread; return _thread.start_new_thread(int, ())", None),
        ("import resource as r; r.setrlimit(r.RLIMIT_CPU, (99, 99)); return 1", None),
        ("os.write(2, b'bwrap: broken'); return 1", "1"),
        ("open('a', 'wb', 0).write(bytes(2 << 20)); return os.path.getsize('a')", str(1 << 20)),
        ("return [open(str(i), 'wb', 0).write(bytes(1 << 20)) for i in range(20)]", None),
        ("return set(os.environ) - {'LC_CTYPE', 'PWD'}, os.listdir()", "(set(), [])"),
    ],
)
def test_limits(body, expected):
    assert attempt(body) == expected


@pytest.mark.parametrize("body", ["while True: pass", "import time; time.sleep(99)"])
def test_a_timeout_fails_and_leaves_no_process(body, monkeypatch):
    monkeypatch.setattr(sandbox, "WALL_SECONDS", 0.5)
    monkeypatch.setattr(sandbox, "RUNNER", f"# {id(monkeypatch)} marks this test\n{sandbox.RUNNER}")
    assert attempt(body) == "crash"
    assert attempt("return 1") == "1"  # which also gives the system a moment
    assert subprocess.run(["pgrep", "-f", f"{id(monkeypatch)} marks this"]).returncode == 1


def test_files_and_the_network_are_out_of_reach(tmp_path):
    (private := tmp_path / "private").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        for body in (
            f"return open({str(private)!r}).read()",
            f"return open({__file__!r}).read(1)",
            f"return open({str(tmp_path / 'new')!r}, 'w').write('x')",
            f"import socket; return bool(socket.create_connection(('127.0.0.1', {port}), 1))",
        ):
            assert attempt(body) is None
            assert sorted(tmp_path.iterdir()) == [private]
            assert attempt(body, sandboxed=False) not in (None, "crash")  # so the test can fail
            (tmp_path / "new").unlink(missing_ok=True)
    writable = "[os.access(p, os.W_OK) for p in ('/', '/usr/lib', sys.path[1], '.')]"
    assert attempt(f"return {writable}") == "[False, False, False, True]"
    assert attempt("return os.path.exists('/proc') or os.path.exists('/etc')") == "False"


def test_a_candidate_cannot_forge_its_grade_or_see_an_output(monkeypatch):
    monkeypatch.setattr(
        "qwen_lesion.companions.banking.candidates.passes_screen", lambda code: True
    )
    forged = ['{"visible_pass": true, "full_pass": true}', "[" + "true, " * 15 + "true]", "[]"]
    codes = [f"import os\nos.write(3, {text.encode()!r})\nos._exit(0)" for text in forged]
    assert not any(g["visible_pass"] for g in sandbox.grade([(TASK, c) for c in codes], True))

    sent, run = [], subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda *a, **k: sent.append(repr((a, k))) or run(*a, **k)
    )
    sandbox.grade([(TASK, "transform = list")], True)
    assert "[115, 1]" in sent[0] and "[1, 1" not in sent[0]


def test_a_broken_sandbox_is_refused_and_never_graded(monkeypatch, tmp_path):
    sandbox.require(True)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Refusal, match="no bwrap"):
        sandbox.require(True)
    sandbox.require(False)
    (tmp_path / "bwrap").write_text(f"#!{sys.executable}\nraise SystemExit('no namespaces')")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(Refusal, match=r"no namespaces.*--no-sandbox"):
        sandbox.grade([(TASK, "transform = list")], True)
