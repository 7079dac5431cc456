import pytest

from qwen_lesion.prereg import Refusal
from qwen_lesion.prereg.design import protocol
from tests import tiny

TEXT = '# Größe\ntarget = "facts"\n\n[items]\ndev = 300 # a task\n\n[answer]\nsystem = """a\nb"""\n'
SIZES = {
    *("items.dev", "items.holdout", "pilot.keep", "fluency.paragraphs", "fluency.min_tokens"),
    *("r1.subset", "splits.seeds", "splits.screen", "controls.per_family", "controls.screen"),
    "rehearsal.items",
    "grid.heads",
    "grid.neurons",
    "controls.bisections",
}


def test_the_registered_values():
    """Any change to these is a change to the registration."""
    found = protocol.flatten(protocol.load(None))
    assert found["confidence.question"] == (
        "Before you answer: how likely are you to get this exactly right? Reply with one letter: "
        "A) 0–20% B) 20–40% C) 40–60% D) 60–80% E) 80–100%."
    )
    expected = {
        "model.id": "Qwen/Qwen3-8B",
        "model.dtype": "bfloat16",
        "items.dev_seed": 20261025,
        "items.max_new_tokens": 32,
        "answer.system": "",
        "answer.examples": [],
        "splits.seeds": [101, 211, 307, 401, 503],
        "bootstrap.draws": 10000,
        "bootstrap.seed": 20261026,
    }
    assert {key: found[key] for key in expected} == expected
    assert sorted(entry["reply"] for entry in found["confidence.demonstrations"]) == list("ABCDE")


@pytest.mark.parametrize(
    "path", sorted((tiny.ROOT / "protocols").glob("*.toml")), ids=lambda p: p.stem
)
def test_a_shipped_protocol_keeps_every_threshold(path):
    assert protocol.load(path.stem) == protocol.load(str(path))
    changed = protocol.differences(protocol.registered(), protocol.load(path.stem))
    assert {key for key in changed if not key.startswith(("model.", "answer."))} <= SIZES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_file_saved_on_windows_is_the_same_protocol(tmp_path, encoding, ending):
    (path := tmp_path / "p.toml").write_text(TEXT, encoding, newline=ending)
    expected = {"target": "facts", "items.dev": 300, "answer.system": "a\nb"}
    assert protocol.load(str(path)) == protocol.resolve(expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.encode("utf-16"), "not UTF-8"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        ("target = “facts”".encode(), "not valid TOML.*line 1"),
        (b"#" * (2**20 + 1), "1 MiB"),
    ],
    ids=["utf-16", "cp1252", "curly quotes", "huge"],
)
def test_an_unreadable_file_is_refused_with_its_cause(tmp_path, data, message):
    (path := tmp_path / "p.toml").write_bytes(data)
    with pytest.raises(Refusal, match=message):
        protocol.load(str(path))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("splits.screen", 600),
        ("r1.subset", 601),
        ("controls.screen", 601),
        ("items.holdout", 5000),
        ("items.dev", 601),
        ("items.dev", "600"),
        ("items.dev", 600.0),
        ("items.dev", True),
        ("items.dev", 0),
        ("items.dev_seed", -1),
        ("r2.min_auroc", 60),
        ("r2.min_auroc", float("nan")),
        ("l1.min_target_drop", -0.1),
        ("pilot.min_accuracy", 0.99),
        ("target", "maths"),
        ("model.chat", "llama"),
        ("model.id", ""),
        ("splits.seeds", [1, 1]),
        ("splits.seeds", ["a"]),
        ("grid.heads", [2, 1]),
        ("fluency.paragraphs", 1000),
        ("history.target_items", 11),
        ("bootstrap.draws", 10**9),
        ("answer.examples", [{"problem": "1?"}]),
        ("answer.examples", [{"task": "sums", "problem": "1?", "reply": "1"}]),
    ],
    ids=str,
)
def test_an_impossible_value_is_refused_by_its_key(key, value):
    with pytest.raises(Refusal, match=f"protocol key {key} must"):
        protocol.resolve({key: value})


def test_a_mistyped_key_gets_a_suggestion():
    with pytest.raises(Refusal, match=r"items\.holdot: did you mean items\.holdout"):
        protocol.resolve({"items": {"holdot": 60}})
    with pytest.raises(Refusal, match="unknown protocol key items:"):
        protocol.resolve({"items": 60})


def test_another_model_does_not_inherit_the_registered_revision():
    assert protocol.resolve({"model.id": "Qwen/Qwen3-4B"})["model"]["revision"] == ""
