"""`verify`, with a stand-in for verify.py. test_end_to_end.py has the real one."""

import pytest

from qwen_lesion.tools.rent.settings import HOUR


@pytest.fixture
def verify(world):
    (home := world.folder / "verifier").mkdir()
    (home / "secret").write_text("the seed")
    (bundle := world.folder / "bundle.tar").write_text("this bundle")
    return lambda: world.rent("verify", bundle, "--home", home, "--out", world.folder / "sealed")


def test_the_pod_measures_and_keeps_nothing(world, verify):
    verify().ends(2, "there is no ledger")
    world.ledger.create()
    command = world.at_work(verify)
    on_pod = [path for path in world.folder.glob("pods/*/home/**/*") if path.is_file()]
    assert "bundle.tar" in [path.name for path in on_pod]
    assert [path for path in on_pod if path.read_bytes() == b"the seed"] == []
    world.clear("hold")
    command.ends(0)

    (attempt,), results = world.attempts, world.folder / "sealed" / "results.json"
    home = world.folder / "pods" / attempt.pod / "home"
    assert results.read_text() == f"problems this bundle {home}/qwen-lesion/source\n"
    assert (attempt.purpose, list(home.iterdir())) == ("verify", [])
    results.unlink()
    verify().ends(0)  # a result that exists needs no pod
    assert results.exists()
    assert len(world.attempts) == 1


def test_the_budget_is_checked_again_before_the_shot(world, verify):
    world.ledger.create()
    command = world.at_work(verify)
    world.advance(3.5 * HOUR)
    world.clear("hold")
    command.ends(2, "the shot is unspent")
    assert not (world.folder / "verifier" / "shot.json").exists()
