import pytest

from qwen_lesion import lab


@pytest.fixture(scope="session")
def aware():
    return lab.load("planted/aware", {"items.max_new_tokens": 8}, device="cpu", dtype="float32")


@pytest.fixture(scope="session")
def ranking(aware):
    return aware.rank("arithmetic", items=30)
