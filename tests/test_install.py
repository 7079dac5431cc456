"""Installed outside the checkout, the package imports and its commands run the same study."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests import studies, tiny

pytestmark = pytest.mark.slow

LIBRARY = """
from qwen_lesion import fixtures, lesion, qwen3, readout, stats
folder = qwen3.locate("planted/aware")
reader = readout.Reader(qwen3.load("planted/aware"), readout.Chat.load(folder))
[reply] = readout.replies(reader, [fixtures.get("arithmetic").question("What is 12 + 34?")])
print(folder.resolve())
"""
HELP = """
import runpy, sys
for name in sys.argv[1:]:
    sys.argv = [name, "--help"]
    try:
        runpy.run_module(name, run_name="__main__")
    except SystemExit as ended:
        assert not ended.code, name
"""


def call(*command, cwd):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, cwd=cwd).stdout


def install(folder, *target):
    """Into a new environment, which borrows the dependencies of this one. Returns its packages."""
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    pip = (sys.executable, "-m", "pip", "--python", "env/bin/python")
    call(*pip, "install", "--quiet", "--no-deps", *target, cwd=folder)
    [packages] = (folder / "env").glob("lib/*/site-packages")
    assert all(
        path.name.lstrip("_").startswith(("qwen_lesion", "editable")) for path in packages.iterdir()
    )
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return packages


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A clone of the working tree as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("project")
    git = ("git", "-c", "user.name=t", "-c", "user.email=t@example.org")
    call("git", "init", "--quiet", cwd=folder)
    call(*git, f"--work-tree={tiny.ROOT}", "add", "--all", cwd=folder)
    call(*git, "commit", "--quiet", "--message", "All", cwd=folder)
    call("git", "reset", "--quiet", "--hard", cwd=folder)
    (links := folder / "build" / "qwen_lesion").mkdir(parents=True)  # as `make lint` leaves them
    for package in folder.glob("*/__init__.py"):
        (links / package.parent.name).symlink_to(package.parent)
    return folder


def programs(project):
    """The name of each `python -m` program that has a command line."""
    for path in map(Path, call("git", "ls-files", "*.py", ":!tests", cwd=project).split()):
        text = (project / path).read_text("utf-8")
        if path.stem == "__main__" or ('"__main__"' in text and ".parse_args(" in text):
            yield ".".join(["qwen_lesion", *path.with_suffix("").parts]).removesuffix(".__main__")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_gives_the_same_bundle(
    source, project, little, little_protocol, tmp_path
):
    target = f"git+{project.as_uri()}"
    if source == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", cwd=project)
        [target] = (tmp_path / "dist").glob("*.whl")
    packages = install(tmp_path, target)

    options = ("--protocol", little_protocol, "--out", "run", "--device", "cpu")
    call("env/bin/qwen-lesion", *options, cwd=tmp_path)
    assert studies.outcome(tmp_path / "run") == studies.outcome(little)
    assert (tmp_path / "run" / "report" / "report.html").exists()
    if source == "git":  # pip builds the same wheel from it
        return
    result = ("--results", "run/report/results.json", "--revealed", "run/report/revealed.tar")
    call("env/bin/qwen-lesion-verify", "run/bundle.tar", "--check", *result, cwd=tmp_path)
    call("env/bin/qwen-lesion", "--protocol", "planted-blind", "--phase", "register", cwd=tmp_path)
    found = call("env/bin/python", "-c", LIBRARY, cwd=tmp_path)
    assert Path(found.strip()) == packages.resolve() / "qwen_lesion" / "planted" / "aware"
    names = list(programs(project))
    assert {"qwen_lesion.report", "qwen_lesion.tools.bench"} < set(names)
    assert call("env/bin/python", "-c", HELP, *names, cwd=tmp_path).count("usage:") == len(names)


def test_an_editable_install_imports_the_checkout(project, tmp_path):
    install(tmp_path, "--editable", project)
    found = call(
        "env/bin/python", "-c", "from qwen_lesion import prereg; print(prereg.ROOT)", cwd=tmp_path
    )
    assert Path(found.strip()) == project.resolve()
