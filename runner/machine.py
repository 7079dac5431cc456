"""Where a study runs: the device, its dtype and batch size, and the model loaded on it (S2)."""

import hashlib
import math
import os
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import torch

from qwen_lesion import fixtures, lesion, qwen3, readout
from qwen_lesion.models import invariance
from qwen_lesion.models.products import CPU, CPU_BFLOAT16
from qwen_lesion.prereg import Record, Refusal
from qwen_lesion.prereg.plan import Plan
from qwen_lesion.prereg.protocol import Protocol
from qwen_lesion.prereg.rows import Measurement, Prompt, Row
from qwen_lesion.runner import archive, console
from qwen_lesion.runner.engine import Engine
from qwen_lesion.runner.location import Location

PACKAGES = ("torch", "safetensors", "tokenizers", "huggingface_hub", "numpy", "jinja2")
WORKS_HERE = (
    "What runs on a CPU: `make demo` (minutes, no download) and `python run.py --protocol quick "
    "--keep-going` (SmolLM2-360M). To go ahead anyway, give --device cpu"
)


@dataclass(frozen=True)
class Placement:
    """All that the command line says of how to run a model. None leaves it to the machine."""

    model: Location
    device: str | None = None
    batch_size: int | None = None
    dtype: str | None = None  # another than the protocol's


@dataclass
class Loaded:
    engine: Engine
    facts: Record  # what the model is, and how it runs here: see `start`

    def measure(self, asked: Measurement, prompts: Sequence[Prompt]) -> Iterator[dict[int, Row]]:
        """The engine's rows. Out of memory, go on with half the batch: no number changes."""
        left = dict(enumerate(prompts))
        while left:
            indices = list(left)
            try:
                for done in self.engine.measure(asked, list(left.values())):
                    rows = {indices[position]: row for position, row in done.items()}
                    for index in rows:
                        del left[index]
                    yield rows
            except RuntimeError as error:
                self.engine = replace(self.engine, reader=halved(self.engine.reader, error))


def halved(reader: readout.Reader, error: RuntimeError) -> readout.Reader:
    if reader.batch_size == 1 or not console.out_of_memory(error):
        raise error
    return replace(reader, batch_size=reader.batch_size // 2)


def device(asked: str | None) -> torch.device:
    if asked is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    known = ["cpu"] + [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if asked not in known and f"{asked}:0" not in known:
        raise Refusal(f"this machine has no device {asked}: use {' or '.join(known)}")
    return torch.device(asked)


def best_dtype(on: torch.device) -> Literal["bfloat16", "float32"]:
    """bfloat16 where the hardware has it. Elsewhere it would round more, and be no faster."""
    native = torch.cuda.get_device_capability(on) >= (8, 0) if on.type == "cuda" else CPU_BFLOAT16
    return "bfloat16" if native else "float32"


def memory(on: torch.device) -> int:
    """Bytes that the device can still give; for a CPU, all that it has."""
    if on.type == "cuda":
        return torch.cuda.mem_get_info(on)[0]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def needed_bytes(config: qwen3.Config, protocol: Protocol, on: str = "cuda") -> float:
    """At a study's peak, the ranking. On a CPU weights stay as stored, nearly always in 16 bits."""
    size = 2 if on == "cpu" else getattr(torch, protocol["model"]["dtype"]).itemsize
    weights = size * sum(map(math.prod, config.shapes().values()))
    chunk = min(lesion.CHUNK * lesion.item_bytes(config, 64, 56, 8), lesion.CHUNK_BYTES)
    padding = size * qwen3.ROW_TILE[on] * config.layers * lesion.width(config)
    return 1.05 * (weights + chunk + padding)  # a twentieth is the allocator's


def batch_size(model: qwen3.Model) -> int:
    """As many sequences of 128 tokens as fit in a part of the free memory, as a power of two."""
    lane, free = model.config.cache_bytes(128, model.dtype), memory(model.device)
    room, most = (free / 2, 1024) if model.device.type == "cuda" else (min(free / 10, 1.5e9), 256)
    return min(most, 1 << max(int(room / lane).bit_length() - 1, 0))


def file_hashes(folder: Path) -> dict[str, str]:
    """Of the weights, the config and the tokenizer."""
    hashes = {}
    for path in [*qwen3.weight_files(folder), *(folder / name for name in qwen3.TEXT_FILES)]:
        if path.exists():
            with path.open("rb") as file:
                hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def require_recorded(files: dict[str, str], recorded: dict[str, str]) -> None:
    if names := archive.listing(archive.differing(files, recorded)):
        raise Refusal(f"the model is not the recorded one, or is damaged: {names} differ")


def describe(on: torch.device) -> Record:
    cpu = f"{CPU.get('cpu_name', platform.machine())}, {torch.backends.cpu.get_cpu_capability()}"
    name = torch.cuda.get_device_name(on) if on.type == "cuda" else cpu
    packages = {name: version(name) for name in PACKAGES} | {"python": platform.python_version()}
    return {"device": f"{on.type} ({name})", "packages": packages}


def examine(plan: Plan, model: Location) -> tuple[qwen3.Config, readout.Chat]:
    """Every refusal that needs neither the weights nor the device."""
    folder, wanted = model.folder(weights=False), plan.protocol["model"]
    config = qwen3.Config.read(folder)
    chat = readout.Chat.load(folder, wanted["chat"] or None, wanted["date"])
    for family in lesion.FAMILIES:
        if plan.protocol["grid"][family][0] > (count := config.layers * getattr(config, family)):
            raise Refusal(f"protocol key grid.{family} must hold a size within the model's {count}")
    rule = plan.protocol["fluency"]
    tokens = sum(len(chat.encode(text)) for text in fixtures.paragraphs()[: rule["paragraphs"]])
    if tokens < rule["min_tokens"]:
        raise Refusal(f"protocol key fluency.min_tokens must not exceed the text's {tokens} (S9)")
    chat.labels(plan.protocol["confidence"]["labels"])
    chat.labels(plan.letters)
    return config, chat


def inspect(plan: Plan, place: Placement) -> readout.Chat:
    """Every refusal that can come before the weights are downloaded. `--device cpu` is obeyed."""
    on = device(place.device)
    config, chat = examine(plan, place.model)
    need = needed_bytes(config, plan.protocol, on.type)
    if place.device != "cpu" and need > memory(on):
        have = f"{on} has {memory(on) / 1e9:.0f}"
        raise Refusal(f"the model needs {need / 1e9:.0f} GB, and {have}. {WORKS_HERE}")
    return chat


def load(plan: Plan, place: Placement, recorded: dict[str, str] | None) -> Loaded:
    """The model, whose files must have any `recorded` hashes."""
    on, dtype = device(place.device), getattr(torch, place.dtype or plan.protocol["model"]["dtype"])
    chat, folder = inspect(plan, place), place.model.folder(weights=True)
    files = file_hashes(folder)
    require_recorded(files, recorded or files)
    model = qwen3.load(folder, on, dtype)
    reader = readout.Reader(model, chat, place.batch_size or batch_size(model))
    return Loaded(Engine(reader), describe(on) | {"model_files": files})


def start(plan: Plan, place: Placement, recorded: dict[str, str] | None) -> Loaded:
    """Load the model, and check that the batch changes none of its numbers."""
    reader = (loaded := load(plan, place, recorded)).engine.reader
    while True:
        try:
            reader, mode, bits = invariance.settle(plan.protocol, reader)
            break
        except RuntimeError as error:
            reader = halved(reader, error)
    if mode == "single":
        console.say("On this device the batch changes the numbers, so the batch size is now 1.")
    how = {"invariant": mode != "single", "mode": mode, "batch_size": reader.batch_size}
    return Loaded(Engine(reader), loaded.facts | how | {"bits": bits})
