import pytest

from qwen_lesion.prereg import Refusal, protocol, results
from qwen_lesion.prereg.plan import Plan
from qwen_lesion.runner import bundle, intake
from tests import tiny

TEXT = '# Größe\ntarget = "facts"\n\n[items]\ndev = 300 # a task\n\n[answer]\nsystem = """a\nb"""\n'
SIZES = {
    *("items.dev", "items.holdout", "pilot.keep", "fluency.paragraphs", "fluency.min_tokens"),
    *("r1.subset", "splits.seeds", "splits.screen", "controls.per_family", "controls.screen"),
    "rehearsal.items",
    "grid.heads",
    "grid.neurons",
    "controls.bisections",
    "items.sham_and_repaired",
    "items.holdout_off_target",
    "verifier.replay_items",
    "history.support",
    "pilot.per_stratum",
    "pilot.strata",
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
    own = ("model.", "answer.", "confidence.", "tasks.", "target", "off_target", "items.dev_seed")
    assert {key for key in changed if not key.startswith(own)} <= SIZES
    intake.require_enough(intake.gather(protocol.load(path.stem), path.parent))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_file_saved_on_windows_is_the_same_protocol(tmp_path, encoding, ending):
    (path := tmp_path / "p.toml").write_text(TEXT, encoding, newline=ending)
    expected = {"target": "facts", "items.dev": 300, "answer.system": "a\nb"}
    assert protocol.load(str(path)) == protocol.resolve(expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.encode("utf-16"), "UTF-8"),
        (TEXT.encode("cp1252"), "UTF-8"),
        ("target = “facts”".encode(), "not valid TOML.*line 1"),
        (b"#" * (2**20 + 1), "1 MiB"),
        (b"r2.min_auroc = " + b"9" * 5000, "not valid TOML"),
    ],
    ids=["utf-16", "cp1252", "curly quotes", "huge", "5,000 digits"],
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
        ("l1.perplexity_ratio_below", 0.10),
        ("l1.perplexity_ratio_below", 1),
        pytest.param("r2.min_auroc", 10**400, id="400 digits"),
        ("bootstrap.level", 0.05),
        ("bootstrap.draws", 100_000),
        ("confidence.midpoints", [0.1, 0.5, 0.3, 0.7, 0.9]),
        ("confidence.midpoints", [0.1, 0.9]),
        ("confidence.labels", ["A", "A", "B", "C", "D"]),
        ("confidence.demonstrations", [{"problem": "1?", "reply": "Yes"}]),
        ("verdict.min_share", 0.75),
        ("model.date", "31/12/2026"),
        ("off_target", []),
        ("off_target", ["facts", "facts"]),
        ("off_target", ["arithmetic"]),
        ("off_target", ["maths"]),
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
    with pytest.raises(Refusal, match=f"protocol key {key} must") as refusal:
        protocol.resolve({key: value})
    assert len(str(refusal.value)) < 200


def test_a_mistyped_key_gets_a_suggestion():
    with pytest.raises(Refusal, match=r"items\.holdot: did you mean items\.holdout"):
        protocol.resolve({"items": {"holdot": 60}})
    with pytest.raises(Refusal, match="unknown protocol key items:"):
        protocol.resolve({"items": 60})


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("confidence.reversed_question", "delete it"),
        ("ladder.level", "delete it"),
        ("ladder.tracks_index", "delete it"),
        ("ladder.min_problems", "verdict.min_problems"),
        ("ladder.max_overlap", "verdict.max_overlap"),
    ],
)
def test_a_removed_key_is_told_what_to_do(key, advice):
    with pytest.raises(Refusal, match=f"{key}.*{advice}"):
        protocol.resolve({key: 1})


def test_another_model_does_not_inherit_the_registered_revision():
    assert protocol.resolve({"model.id": "Qwen/Qwen3-4B"})["model"]["revision"] == ""


def test_a_resolved_protocol_resolves_to_itself():
    task = {"file": "a.csv", "scorer": "choice"}
    found = protocol.resolve({"target": "quiz", "tasks": {"quiz": task}, "r2.min_auroc": 1})
    assert found["off_target"] == ["arithmetic", "facts", "language"]
    assert (protocol.resolve(found), type(found["r2"]["min_auroc"])) == (found, float)


def test_other_labels_inherit_no_text_written_for_the_letters():
    given = {"labels": ["No", "Yes"], "midpoints": [0, 1], "question": "Sure?"}
    texts = {
        "system": "",
        "demonstrations": [],
        "third_person_question": "",
    }
    assert protocol.resolve({"confidence": given})["confidence"] == given | texts
    with pytest.raises(Refusal, match=r"confidence\.question must be given"):
        protocol.resolve({"confidence": {"labels": ["No", "Yes"], "midpoints": [0, 1]}})


def test_another_question_inherits_no_control():
    found = protocol.resolve({"confidence.question": "Sure? From A to E."})["confidence"]
    assert found["third_person_question"] == ""
    assert found["system"] == protocol.registered()["confidence"]["system"]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"quiz": {"file": "a.csv"}}, r"tasks\.quiz\.scorer must be one of"),
        ({"quiz": {"file": "a.csv", "scorer": "regex"}}, r"tasks\.quiz\.scorer must be one of"),
        (
            {"quiz": {"file": "a.csv", "scorer": "text", "flie": 1}},
            r"did you mean tasks\.quiz\.file",
        ),
        ({"other": {"file": "a.csv", "scorer": "text"}}, "be listed in off_target"),
        ({"facts": {"file": "a.csv", "scorer": "text"}}, "have another name"),
        ({"a/b": {"file": "a.csv", "scorer": "text"}}, "be named in"),
    ],
)
def test_a_wrong_table_of_tasks_is_refused(tasks, message):
    with pytest.raises(Refusal, match=message):
        protocol.resolve({"tasks": tasks})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pilot.per_stratum": 5000, "target": "facts"}, r"pilot\.per_stratum must be at most \d"),
        ({"items.holdout": 3000}, r"facts has \d+ problems.*fit: .*items\.holdout = "),
        ({"pilot.keep": 70}, r"items\.dev must be at least 9 × pilot\.keep"),
    ],
)
def test_sizes_that_the_tasks_cannot_fill_are_refused_by_their_key(change, message):
    with pytest.raises(Refusal, match=message):
        intake.require_enough(Plan(protocol.resolve(change)))


def test_the_registered_data_are_all_the_data_as_they_are():
    code = bundle.own_code()
    data = {name: code[name] for name in results.rules(code) if name.startswith("data/")}
    assert protocol.read(tiny.ROOT / "prereg" / "registered_data.toml") == data
