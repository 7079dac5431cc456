import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import Tokenizer, processors

from qwen_lesion import qwen3
from qwen_lesion.companions import identity
from qwen_lesion.companions.patching import corpus, files, plots, settings, stages, stream
from qwen_lesion.companions.patching.plan import Plan
from qwen_lesion.prereg import Refusal
from tests import tiny
from tests.patching.conftest import TEXTS, patching
from tests.studies import refused, snapshot


def test_a_run_writes_every_summary_and_plot(done):
    drawn = {path.relative_to(done).as_posix() for path in done.rglob("*.png")}
    kinds = ("disruption", "disruption_no_massive", "retained", "repair", "followed")
    heatmaps = {f"{kind}_0.1M" for kind in kinds}
    noise = ["disruption", "induced", "retained", "kl_context", "kl_random", "decomposition"]
    steer = [f"{n}_{g}_topic" for n in ("uptake", "retained", "final") for g in ("off", "on")]
    assert drawn == {
        *(f"{f}/{n}.png" for f in ("plots", "plots_robust") for n in [*heatmaps, "cross_size"]),
        *(f"plots_noise/{name}_0.1M.png" for name in noise),
        *(f"plots_steer/{name}_0.1M.png" for name in steer),
    }
    assert len(list(done.glob("*.md"))) == 6 and not list(done.rglob("unfinished*"))
    assert "before a patch is 0." in (done / "summary.md").read_text("utf-8")


def test_the_precision_report_quotes_the_runs_own_minimum_count(done):
    text = (done / "precision_check.md").read_text("utf-8")
    assert "1/8 = 0.12 " in text and "1/500" not in text and "counts in [1, 100)" in text


def test_an_archive_holds_its_arrays_and_no_other(tmp_path):
    files.save(tmp_path / "a.npz", {"sq": torch.ones(2), "model": "name", "topics": ["a", "b"]})
    with np.load(tmp_path / "a.npz", allow_pickle=False) as found:
        assert {name: found[name].dtype.kind for name in found} == {
            "sq": "f",
            "model": "U",
            "topics": "U",
        }


def test_an_interrupted_run_resumes_to_the_same_files(done, options, tmp_path, monkeypatch):
    residuals, calls = stream.residuals, []

    def interrupted(*args):
        calls.append(args)
        if len(calls) % 4 == 0:
            signal.raise_signal(signal.SIGINT)
        return residuals(*args)

    monkeypatch.setattr(stream, "residuals", interrupted)
    monkeypatch.setattr("qwen_lesion.companions.patching.analysis.analyse", lambda *_: None)
    command, stops = [*options, "--out", tmp_path, "--stages", "main", "steer"], 0
    while (ended := patching(*command)).status == 130:
        stops += 1
    assert (ended.status, stops) == (0, len(calls) // 4) and len(calls) == 7 + 10 + 4
    for name in ("metrics_0.1M.npz", "steer/steer_0.1M.npz"):
        np.testing.assert_equal(files.load(tmp_path / name), files.load(done / name))
    monkeypatch.setattr(qwen3, "load", lambda *_: pytest.fail("a finished run loaded its model"))
    assert patching(*command).status == 0


def test_a_folder_of_version_0_1_opens_and_takes_a_further_stage(options, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("released.tar.gz"), tmp_path, filter="data")
    version = json.loads((tmp_path / "settings_0.1M.json").read_bytes())["means"]["version"]
    before = {path: data for path, data in snapshot(tmp_path).items() if path.suffix != ".json"}
    monkeypatch.setattr(stages.Run, "version", version)  # this test's model is made anew
    monkeypatch.setattr(plots, "ablations", lambda _: {})
    assert patching("analyze", tmp_path).status == 0
    assert "in dimension " in (tmp_path / "summary.md").read_text("utf-8")
    assert patching(*options, "--stages", "main", "robust", "--out", tmp_path).status == 0
    assert snapshot(tmp_path).items() >= before.items()
    assert "robust pass" in (tmp_path / "key_numbers.md").read_text("utf-8")


def test_documents_open_with_the_bos_token_of_a_model_that_has_one(options, tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "ablations", lambda _: {})
    model = tiny.byte_tokenizer(tiny.checkpoint(tmp_path / "G-1M", family="gemma3_text"))
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 256)])
    tokenizer.save(str(model / "tokenizer.json"))
    for _ in range(2):  # it resumes, too
        assert (
            patching(*options, "--model", model, "--stages", "main", "--out", tmp_path).status == 0
        )
    texts = [tokenizer.encode(text).ids for text in TEXTS]
    for ids in files.load(tmp_path / "acts_1M.pt")["ids"]:
        assert ids[0] == 256 and ids.tolist() in [text[: len(ids)] for text in texts]


def test_a_model_hashed_in_format_1_is_still_the_same_model(options, tmp_path):
    model = shutil.copytree(options[1], tmp_path / "model")
    earlier = identity.fingerprint(model, None)
    (model / "special_tokens_map.json").write_text("{}")  # which format 1 left out
    assert identity.fingerprint(model, earlier) == earlier != identity.fingerprint(model, None)
    tiny.edit_json(model / "config.json", rms_norm_eps=1e-3)
    assert identity.fingerprint(model, earlier) != earlier


def test_a_folder_refuses_other_settings_or_text(done, options, tmp_path):
    before, other = snapshot(done), tmp_path / "other.jsonl"
    other.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS[1:]))
    assert refused(patching(*options, "--out", done, "--samples", 9), "samples was 10, now 9")
    assert refused(patching(*options, "--out", done, "--corpus", other), "means.text was")
    assert snapshot(done) == before


@pytest.mark.parametrize(
    "option",
    [
        "positions",
        "min-count",
        "test-documents",
        "samples",
        "robust-samples",
        "topic-documents",
        "off-topic",
        "on-topic",
        "check-positions",
        "check-min-count",
    ],
)
def test_a_small_corpus_is_refused_with_the_numbers_before_any_pass(options, tmp_path, option):
    ended = patching(*options, "--out", tmp_path / "out", f"--{option}", 5000)
    assert refused(ended, "too small: it has ", "5,000 are needed", f"--{option}")
    assert not (tmp_path / "out").exists()


def test_the_published_layout_opens_without_its_optional_arrays(done, tmp_path):
    found = {k: v for k, v in np.load(done / "metrics_0.1M.npz").items() if "massive" not in k}
    for size in ("14B", "0.6B", "4B"):
        np.savez(tmp_path / f"metrics_{size}.npz", **found, unknown=np.arange(3))
    name = f"4B:{found['doc'][0]}:{found['T'][0]}"
    assert patching("analyze", tmp_path, "--drop", name).status == 0
    numbers = (tmp_path / "key_numbers.md").read_text("utf-8")
    assert "| 0.6B | 4B | 14B |" in numbers and "dropped" in numbers
    [[small, dropped, large]] = [r.split(" | ")[1:] for r in numbers.split(" |\n") if "| KL |" in r]
    assert small == large != dropped
    assert not list(tmp_path.rglob("*massive*"))
    assert refused(patching("analyze", tmp_path, "--drop", "4B:99:99"), "no sample 4B:99:99")
    (tmp_path / "metrics_4B.npz").write_bytes(b"PK\3\4")
    assert refused(patching("analyze", tmp_path), "metrics_4B.npz is damaged")


def test_all_kinds_of_corpus_give_the_same_documents(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "BLOCK", 16)
    texts = [text.replace(" of ", "\né ") for text in TEXTS]
    pq.write_table(pa.table({"id": range(61), "text": [*texts, None]}), tmp_path / "a.parquet", 7)
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\r\n" for text in texts)
    (tmp_path / "a.jsonl").write_bytes((lines + "\r\n").encode("utf-8-sig"))
    (tmp_path / "a" / ".git").mkdir(parents=True)
    for name, text in [*enumerate(texts, 10), (".git/x", texts[0]), ("._10", texts[0])]:
        (tmp_path / "a" / f"{name}.TXT").write_text(text, "utf-8-sig", newline="\r\n")
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    expected = [ids for text in texts if len(ids := tokenizer.encode(text).ids[:90]) >= 66]
    for name in ("a.parquet", "a.jsonl", "a"):
        opened = corpus.open_corpus(str(tmp_path / name))
        for step in (1, -1):
            found = corpus.documents(opened, tokenizer, 90, range(opened.size)[::step])
            assert [document.ids.tolist() for document in found] == expected[::step]


def test_usable_positions_follow_the_first_mention_and_only_kept_tokens_count(model_folder):
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    texts = ["e " * 35 + "war e war" + " e" * 30, "war " + "e " * 60 + "war"]
    opened = corpus.Corpus("two", 2, lambda rows: texts[rows.start : rows.stop])
    small = settings.Settings(length=100, positions=60, min_count=1, min_mentions=2)
    plan, topic = Plan(opened, tokenizer, small, []), settings.Topic("war", ["WAR"], [])
    found = [plan.on_topic(document, topic, last=False).tolist() for document in plan.forwards(2)]
    assert found == [list(range(73, 99)), []]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2 of"),
        ("a.jsonl", b'{"text": 3}\n', "line 1 of"),
        ("a.jsonl", '{"text": "é"}'.encode("utf-16"), "not UTF-8"),
        ("a.parquet", b"text", "not a parquet file"),
        ("a.csv", b"text", "or a folder"),
    ],
)
def test_a_bad_corpus_gets_one_line(options, tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    assert refused(patching(*options, "--corpus", tmp_path / name, "--out", tmp_path), words)


@pytest.mark.parametrize(
    "text", ["", "war = 1", "[war]\nmentions = ['a']", "[war]\nmentions = 'a'\nreadout = ['a']"]
)
def test_bad_topics_are_refused(tmp_path, text):
    (tmp_path / "topics.toml").write_text(text)
    with pytest.raises(Refusal, match=r"topics\.toml"):
        settings.read_topics(str(tmp_path / "topics.toml"))


def test_the_published_study_is_refused_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert refused(patching(), "needs a GPU", "--smoke")
    assert [t.name for t in settings.read_topics("published")] == [
        "weddings",
        "football",
        "cooking",
    ]


@pytest.mark.slow
def test_the_smoke_run_writes_every_kind_of_file(done, tmp_path):
    def names(folder, size):
        return {str(p.relative_to(folder)).replace(size, "") for p in folder.rglob("*")}

    assert patching("--smoke", "--out", tmp_path).status == 0
    assert names(tmp_path, "135M") == names(done, "0.1M")
