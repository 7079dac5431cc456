"""One model's run: plan every stage, then make each file that is not there yet."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from qwen_lesion import qwen3
from qwen_lesion.companions import identity
from qwen_lesion.companions.patching import ablations, files, means, steering
from qwen_lesion.companions.patching.corpus import Corpus
from qwen_lesion.companions.patching.means import Means
from qwen_lesion.companions.patching.plan import Plan
from qwen_lesion.companions.patching.settings import DTYPES, Settings, Topic
from qwen_lesion.models import chat
from qwen_lesion.runner import console, journal
from qwen_lesion.stats import Array

Record = dict[str, dict[str, object]]  # by stage, what its numbers depend on


@dataclass
class Run:
    name: str  # a hub id, or a folder
    folder: Path  # with its config and tokenizer
    plan: Plan
    stages: Sequence[str]
    out: Path
    device: torch.device
    loaded: dict[str, qwen3.Model] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.folder.name if identity.model_folder(self.name) else self.name

    @cached_property
    def version(self) -> str:
        """A folder's hash, or the hub's revision."""
        if identity.model_folder(self.name):
            return identity.fingerprint(
                self.folder, self.recorded().get("means", {}).get("version")
            )
        return self.folder.name

    @property
    def size(self) -> str:
        """As in the file names: 0.6B, 135M, or else the model's name."""
        name = self.label.rpartition("/")[2]
        found = re.search(r"(?<![\w.])\d+(\.\d+)?[BM]\b", name)
        return found[0] if found else re.sub(r"[^A-Za-z0-9.]+", "-", name)

    def path(self, pattern: str) -> Path:
        return self.out / pattern.format(self.size)

    def recorded(self) -> Record:
        path = self.path("settings_{}.json")
        return journal.load(path) if path.exists() else {}

    def model(self, dtype: str) -> qwen3.Model:
        if dtype not in self.loaded:
            self.loaded.clear()  # one copy of the weights at a time
            source, kind = identity.model_folder(self.name) or self.name, getattr(torch, dtype)
            self.loaded[dtype] = qwen3.load(source, self.device, kind, self.version)
        return self.loaded[dtype]

    def about(self, dtype: str) -> dict[str, str]:
        return {"model": self.label, "dtype": dtype}


def prepare(
    name: str,
    stages: Sequence[str],
    corpus: Corpus,
    settings: Settings,
    topics: list[Topic],
    out: Path,
    device: torch.device,
) -> Run:
    """Everything that can be refused before the weights are fetched."""
    folder = qwen3.locate(identity.model_folder(name) or name, weights=False)
    qwen3.Config.read(folder)
    tokenizer = chat.read_tokenizer(folder, chat.read_settings(folder), ())
    run = Run(name, folder, Plan(corpus, tokenizer, settings, topics), stages, out, device)
    earlier = run.recorded().get("means")
    if not earlier or earlier.get("opening"):  # format 1 opened no document with a BOS token
        run.plan = replace(
            run.plan, opening=chat.Chat(tokenizer, "chatml", frozenset()).passage("")
        )
    merged_record(run)
    return run


def merged_record(run: Run) -> Record:
    """The folder's record with this run's stages added. The two must agree where they meet."""

    def flat(found: Record) -> dict[str, object]:
        return {f"{stage}.{k}": value for stage, own in found.items() for k, value in own.items()}

    before, now = run.recorded(), record(run)
    identity.require_same(run.out, flat(before), flat(now))
    return before | now


def record(run: Run) -> Record:
    """What each stage's numbers depend on. Working it out makes the plan, which may refuse."""
    plan, settings = run.plan, asdict(run.plan.settings)

    def stage(documents: Iterable[Array], *keys: str) -> dict[str, object]:
        text = hashlib.sha256(b"".join(ids.tobytes() for ids in documents)).hexdigest()[:16]
        return {key: settings[key] for key in keys} | {"text": text}

    common = ("length", "positions", "min_count", "means_dtype", "dtype", "test_documents")
    found = {"means": stage(plan.means.documents + [d.ids for d in plan.tests], *common)}
    found["means"] |= {"model": run.label, "version": run.version, "opening": [*plan.opening]}
    if {"main", "noise", "check"} & {*run.stages}:
        found["main"] = {"samples": len(plan.main), "saved_samples": settings["saved_samples"]}
    if "robust" in run.stages:
        found["robust"] = {"samples": len(plan.robust)}
    if "steer" in run.stages:
        read = [ids for own in plan.steering.sources for ids, _ in own]
        read += plan.steering.documents.values()
        found["steer"] = stage(read, "min_mentions", "topic_documents", "off_topic", "on_topic")
        found["steer"]["topics"] = identity.short(list(map(asdict, plan.topics)))
    if "check" in run.stages:
        found["check"] = stage(plan.check.documents, "check_positions", "check_min_count")
    return found


def perform(run: Run) -> None:
    plan, s, stages = run.plan, run.plan.settings, run.stages
    journal.save(run.path("settings_{}.json"), merged_record(run))
    words = {str(i): plan.tokenizer.decode([i], False) for i in plan.means.token_ids.tolist()}
    journal.save(run.path("tokens_{}.json"), {"words": words})

    def missing(pattern: str) -> Path | None:
        path = run.path(pattern)
        console.say(f"{path}{' is there already' if path.exists() else ''}")
        return None if path.exists() else path

    if path := missing("means_{}.pt"):
        means.compute(run.model(s.means_dtype), plan.means, path, run.about(s.means_dtype))
    for dtype in DTYPES if "check" in stages else ():
        if path := missing(f"check_means_{{}}_{dtype}.pt"):
            means.compute(run.model(dtype), plan.check, path, run.about(dtype))

    table, about = Means.load(run.path("means_{}.pt"), plan.means, run.device), run.about(s.dtype)
    # The precision check is read against the main run's spread.
    if {"main", "check"} & {*stages} and (path := missing("metrics_{}.npz")):
        kept = run.path("acts_{}.pt"), s.saved_samples
        given = plan.tests, plan.main, ablations.replacements
        ablations.run(run.model(s.dtype), table, *given, path, about, kept)
    if "robust" in stages and (path := missing("metrics_robust_{}.npz")):
        given = plan.tests, plan.robust, ablations.replacements
        ablations.run(run.model(s.dtype), table, *given, path, about)
    if "noise" in stages and (path := missing("metrics_noise_{}.npz")):
        given = plan.tests, plan.main, ablations.noise
        ablations.run(run.model(s.dtype), table, *given, path, about)
    if "steer" in stages and (path := missing("steer/vectors_{}.pt")):
        steering.vectors(run.model("float32"), table, plan, path, run.label)
    if "steer" in stages and (path := missing("steer/steer_{}.npz")):
        vectors = files.load(run.path("steer/vectors_{}.pt"))["vectors"]
        steering.run(run.model(s.dtype), table, plan, vectors, path, about)
    run.loaded.clear()
