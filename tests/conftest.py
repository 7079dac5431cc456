import pytest
import torch

from qwen_lesion import qwen3, readout
from tests import studies, tiny

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny random Qwen3 with a tokenizer of bytes."""
    return tiny.byte_tokenizer(tiny.checkpoint(tmp_path_factory.mktemp("model")))


@pytest.fixture
def reader(model_folder, device):
    return readout.Reader(qwen3.load(model_folder, device), readout.Chat.load(model_folder))


@pytest.fixture
def cut():
    """Heads in both KV groups, and neurons, from the first layer to the last."""
    random = torch.Generator().manual_seed(1)
    heads = {site: torch.randn(16, generator=random) for site in [(0, 1), (0, 5), (2, 3)]}
    return qwen3.Lesion(heads, {(0, 79): 1.5, (1, 0): -2.0, (2, 7): torch.tensor(0.5)})


@pytest.fixture(scope="session")
def planted_protocol(tmp_path_factory):
    return tiny.protocol_file(tmp_path_factory.mktemp("protocol") / "small.toml", studies.PLANTED)


@pytest.fixture(scope="session")
def finished(tmp_path_factory, planted_protocol):
    """An unbroken run that passed every gate. Tests change only copies of it."""
    folder = tmp_path_factory.mktemp("finished")
    ended = studies.research("--protocol", planted_protocol, "--out", folder)
    assert ended.status == 0, ended
    return folder


@pytest.fixture(scope="session")
def little_protocol(tmp_path_factory):
    return tiny.protocol_file(tmp_path_factory.mktemp("protocol") / "little.toml", studies.LITTLE)


@pytest.fixture(scope="session")
def little(tmp_path_factory, little_protocol):
    """As `finished`, for tests that run it again and need no figure to mean anything."""
    folder = tmp_path_factory.mktemp("little")
    ended = studies.research("--protocol", little_protocol, "--out", folder)
    assert ended.status == 0, ended
    return folder


@pytest.fixture(scope="session")
def stopped(tmp_path_factory, model_folder):
    """A run of the random model, which the pilot stops."""
    folder = tmp_path_factory.mktemp("stopped")
    rules = tiny.protocol_file(folder / "small.toml", tiny.SMALL)
    ended = studies.research("--protocol", rules, "--model", model_folder, "--out", folder / "run")
    assert ended.status == 3, ended
    return folder / "run"


@pytest.fixture(scope="session")
def committed(tmp_path_factory, finished):
    """A fresh home/, and a run/ that is committed to its secret."""
    return studies.commit(finished, tmp_path_factory.mktemp("committed"))


@pytest.fixture(scope="session")
def sealed(tmp_path_factory, committed):
    """The same after its one shot, with results.json and revealed.tar in out/."""
    place = studies.copy_of(committed, tmp_path_factory.mktemp("sealed"), "place")
    ended = studies.score(place)
    assert ended.status == 0, ended
    (place / "terminal.txt").write_text(ended.out + ended.err)
    ended = studies.verifier("--reveal", "--home", place / "home", "--out", place / "out")
    assert ended.status == 0, ended
    return place
