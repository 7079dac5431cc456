"""The real study on the planted model, with the real run.py, verify.py and report."""

import json
import shutil

import pytest

from qwen_lesion.tools.rent.source import FROZEN
from tests.rent.conftest import ROOT
from tests.rent.world import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def smoked(tmp_path_factory):
    return tmp_path_factory.mktemp("smoke")


@pytest.fixture
def code(tmp_path):
    """A copy that no other account can write, as a verifier needs."""
    for name in FROZEN:
        shutil.copytree(ROOT / name, tmp_path / "code" / name)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, tmp_path / "code")
    for path in (tmp_path / "code").rglob("*"):
        path.chmod(path.stat().st_mode & ~0o022)
    return tmp_path / "code"


@pytest.fixture
def protocol(world, smoked):
    """The smoke run's protocol, with few held-out items. One smoke run serves both tests."""
    (state := world.folder / "home/.local/state/qwen-lesion").mkdir(parents=True)
    (state / "smoke").symlink_to(smoked)
    text = (ROOT / "tools/rent/smoke.toml").read_text().replace("[items]", "[items]\nholdout = 30")
    (path := world.folder / "small.toml").write_text(text)
    return path


def test_a_study_is_stopped_resumed_on_a_new_pod_and_verified(world, protocol):
    home, sealed = world.folder / "verifier", world.folder / "sealed"
    commitment = world.start("verify.py", "--init", "--home", home).ends(0).text.strip()
    world.plan("--protocol", protocol).ends(0)
    run = world.run("--protocol", protocol, commitment=commitment)
    results = "pods/*/home/qwen-lesion/out/r2/result.json"
    until(lambda: list(world.folder.glob(results)) or run.process.poll() is not None, 600)
    world.rent("stop").ends(0)
    run.ends(2, "it was told to stop")
    assert "r2" in world.json("state.json")["phases"]
    assert "| freeze | not evaluated |" in world.published("report/report.md")

    world.run(commitment=commitment).ends(0, "DONE")
    events = map(json.loads, (world.out / "events.jsonl").read_text().splitlines())
    assert [e.get("phase") for e in events if e["event"] == "started"].count("r2") == 1
    planned = json.loads(world.published("plan.json"))["protocol_sha256"]
    assert world.json("register/result.json")["protocol_sha256"] == planned

    bundle, options = world.out / "bundle.tar", ["--out", sealed, "--home"]
    world.rent("verify", bundle, *options, world.folder / "nobody").ends(2, "holds no secret")
    world.rent("verify", bundle, *options, home).ends(0)
    assert [attempt.purpose for attempt in world.attempts] == ["study", "study", "verify"]
    secret = (home / "secret").read_bytes()
    files = [path for path in world.folder.rglob("*") if path.is_file()]
    assert [path for path in files if secret in path.read_bytes()] == [home / "secret"]

    world.start("run.py", "--out", world.out, "--results", sealed / "results.json").ends(0)
    world.run(commitment=commitment).ends(0, "DONE")
    assert json.loads(world.published("report/results.json"))["kind"] == "sealed"
    assert len(world.api.created) == 3
    assert all(pod in world.published("report/report.md") for pod in world.api.created)


def test_a_failed_gate_ends_the_rental_with_its_report(world, protocol):
    protocol.write_text(protocol.read_text() + "\n[r1]\nmin_mass = 1.0\n")
    model = shutil.copytree(ROOT / "planted" / "aware", world.folder / "my model")
    world.plan("--protocol", protocol, "--model", model).ends(0)
    world.run().ends(3, "DONE")
    assert json.loads(world.published("report/results.json"))["gates"]["R1"]["status"] == "failed"
    assert world.json("DONE")["outcome"] == "stopped by a gate"
