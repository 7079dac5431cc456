"""The project at the lowest versions that pyproject.toml declares.

There are two environments, because transformers needs a later huggingface_hub than the project.
A user's has the wheel and the floor of all that a user can ask for. A developer's lies on top of
it, and adds the `dev` extra. The lowest torch is a download of several GB, so both are kept in
pytest's cache, which `pytest --cache-clear` empties.
"""

import subprocess
import sys
import tomllib

import numpy as np
import pytest
from packaging.requirements import Requirement

from qwen_lesion.companions.banking import tasks
from qwen_lesion.companions.banking.folder import EVAL, POOL, TRAIN, Folder
from qwen_lesion.companions.patching import files
from tests import studies, tiny
from tests.banking.conftest import hybrid, needs_sandbox
from tests.patching.conftest import options, patching  # noqa: F401

PROJECT = tomllib.loads((tiny.ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = dict(PROJECT["optional-dependencies"])
DEVELOPER = EXTRAS.pop("dev")
USER = [*PROJECT["dependencies"], *(line for extra in EXTRAS.values() for line in extra)]
LIFTED = "huggingface_hub"  # as far as transformers demands
SUITE = [  # what the programs below leave out: the references, the tools, and the rental
    "tests/test_families.py::test_logits_match_healthy_and_lesioned",
    "tests/test_families.py::test_attribution_matches_a_full_backward_pass",
    "tests/test_families.py::test_no_bit_depends_on_the_batch",
    "tests/test_chat.py",
    "tests/test_checkpoint.py",
    "tests/test_stats.py",
    "tests/test_bench.py::test_the_benchmark_reports_its_three_figures",
    "tests/lab/test_table.py",
    "tests/rent/test_parts.py",
    "tests/banking/test_network.py::test_training_matches_peft_and_raises_the_likelihood",
    "tests/patching/test_stream.py",
]


def floors(lines):
    """Each requirement pinned to its lower bound, if it has one."""
    pins = set()
    for requirement in map(Requirement, lines):
        bounds = [s.version for s in requirement.specifier if s.operator in (">=", "==", "~=")]
        pins.add("==".join([requirement.name, *bounds]))
    return sorted(pins)


def call(*command, cwd):
    ended = subprocess.run(command, cwd=cwd, text=True, capture_output=True, check=False)
    assert ended.returncode == 0, ended.stdout[-4000:] + ended.stderr[-4000:]
    return ended.stdout


def environment(folder):
    if not (folder / "bin/pip").exists():
        call(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    return folder


def install(folder, *arguments):
    call(folder / "bin/pip", "install", "--no-compile", *arguments, cwd=folder)


@pytest.fixture(scope="module")
def user(request, tmp_path_factory):
    folder = environment(request.config.cache.mkdir("lowest") / "user")
    install(folder, *floors(USER))
    dist = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--wheel", "--outdir", dist, cwd=tiny.ROOT)
    install(folder, "--no-deps", "--force-reinstall", *dist.glob("*.whl"))
    return folder


@pytest.fixture
def program(user, tmp_path):
    """Run one of the installed programs, in a folder outside the checkout."""

    def run(name, *argv):
        return call(user / "bin/python", "-m", f"qwen_lesion.{name}", *argv, cwd=tmp_path)

    return run


def test_everything_that_a_user_installs_has_a_floor():
    assert floors(["a>=1.2,<2", "b==3", "c<4"]) == ["a==1.2", "b==3", "c"]
    assert [pin for pin in floors(USER) if "==" not in pin] == []


@pytest.mark.slow
def test_a_study_runs_and_is_verified_reported_and_explored(program, planted_protocol, tmp_path):
    program("run", "--protocol", planted_protocol, "--out", "run", "--device", "cpu")
    assert studies.results(tmp_path / "run")["answer"]["status"]
    program("verify", "run/bundle.tar", "--rehearse", "--device", "cpu")
    program("report", "run", "--out", "again")
    program("explore", "run", "--out", "explored", "--items", "12", "--short-csv")
    assert all(list((tmp_path / name).rglob("*.png")) for name in ("again", "explored"))
    assert "usage: " in program("tools.rent", "--help")


@pytest.mark.slow
def test_patching_writes_the_same_arrays(program, options, tmp_path):  # noqa: F811
    command = [*options, "--stages", "main", "check"]
    program("companions.patching", *command, "--out", "lowest")
    assert patching(*command, "--out", tmp_path / "pinned").status == 0
    lowest, pinned = (files.load(tmp_path / f / "metrics_0.1M.npz") for f in ("lowest", "pinned"))
    assert lowest.keys() == pinned.keys()
    for name in ("sq", "proj", "kl", "T"):
        np.testing.assert_allclose(lowest[name], pinned[name], rtol=2e-3, atol=2e-3)


@pytest.mark.slow
def test_patching_reads_its_shipped_corpus_and_parquet(user, tmp_path):
    script = """
import pyarrow, pyarrow.parquet
from qwen_lesion.companions.patching import corpus, settings
texts = corpus.open_corpus("sotu").read(range(3))
pyarrow.parquet.write_table(pyarrow.table({"text": texts}), "a.parquet")
print(corpus.open_corpus("a.parquet").read(range(3)) == texts, len(settings.read_topics("sotu")))
"""
    assert call(user / "bin/python", "-c", script, cwd=tmp_path) == "True 4\n"


@needs_sandbox
@pytest.mark.slow
def test_banking_samples_judges_and_trains(program, tmp_path):
    """A random model solves nothing, so it is given a pool that has been scored."""
    given = Folder(tmp_path / "given")
    train, held = tasks.schedule((20, 35, 35), [1], ())
    given.write(TRAIN, train), given.write(EVAL, held)
    code = "def transform(xs):\n    return [x * x for x in xs]\n"
    row = {"ti": 0, "task_id": 0, "depth": 1, "code": code, "freq": 1}
    row |= {"visible_pass": True, "full_pass": True}
    given.write(POOL, [row | {"p_true_think": 0.5, "think_forced_close": True}])
    model = hybrid(tmp_path / "model", num_hidden_layers=2, full_attention_interval=2)
    small = ["--eval-tasks", "1", "--eval-samples", "1", "--answer-limit", "3", "--device", "cpu"]
    program("companions.banking", "--smoke", "--model", model, "--pool", "given", *small)
    out = Folder(tmp_path / "runs/banking-smoke")
    trained, [judged] = out.read("runs/train_conf_strat.json"), out.read(POOL)
    assert trained["loss_after"] < trained["loss_before"] and 0 < judged["mass"] < 1
    assert "1 of the pool's 1 keep" in program("companions.banking", "analyze", out.path)
    assert (out.path / "summary.png").exists()


@pytest.mark.slow
def test_a_part_of_the_suite_passes(user):
    folder = environment(user.with_name("developer"))
    [below], [packages] = (each.glob("lib/*/site-packages") for each in (user, folder))
    (packages / "user.pth").write_text(str(below))
    install(folder, *floors(DEVELOPER), *(p for p in floors(USER) if not p.startswith(LIFTED)))
    terse = ["--quiet", "--tb=short", "--show-capture=no", "--disable-warnings"]
    assert " passed" in call(folder / "bin/python", "-m", "pytest", *terse, *SUITE, cwd=tiny.ROOT)
