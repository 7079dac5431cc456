"""Where a study runs: the device, its dtype and batch size, and the model's files (S2)."""

import hashlib
import os
import platform
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch

from qwen_lesion import qwen3, readout
from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.prereg.design.protocol import ROOT, Protocol, registered
from qwen_lesion.prereg.measure import engine
from qwen_lesion.runner import console

LOCAL = "(local folder)"  # a protocol's name for a model outside the project: bundles hold no path
PACKAGES = ("torch", "safetensors", "tokenizers", "huggingface_hub", "numpy")
WORKS_HERE = (
    "What runs on a CPU: `make demo` (minutes, no download) and `python run.py --protocol quick "
    "--keep-going` (SmolLM2-360M). To go ahead anyway, give --device cpu"
)


def device(asked: str | None) -> torch.device:
    if asked is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    known = ["cpu"] + [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if asked not in known and f"{asked}:0" not in known:
        raise Refusal(f"this machine has no device {asked}: use {' or '.join(known)}")
    return torch.device(asked)


def best_dtype(on: torch.device) -> str:
    """bfloat16 where the hardware has it. Emulated, it is several times slower than float32."""
    if on.type == "cuda":
        native = torch.cuda.get_device_capability(on) >= (8, 0)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return "bfloat16" if native else "float32"


def memory(on: torch.device) -> int:
    """Bytes that the device can still give; for a CPU, all that it has."""
    if on.type == "cuda":
        return torch.cuda.mem_get_info(on)[0]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def batch_size(model: qwen3.Model) -> int:
    """As many sequences of 128 tokens as fit in a part of the free memory, as a power of two."""
    lane, on = model.config.cache_bytes(128, model.dtype), model.device
    share, most = (0.5, 1024) if on.type == "cuda" else (0.1, 256)
    return min(most, 1 << max(int(share * memory(on) / lane).bit_length() - 1, 0))


def folder_of(name: str) -> Path | None:
    """The folder that a model's name means, in the project or else from here; None for a hub id."""
    places = (ROOT / name, Path(name).expanduser())
    return next((place.resolve() for place in places if name and place.is_dir()), None)


def source(protocol: Protocol, given: str | None) -> tuple[str | Path, str | None]:
    """The folder or hub id of the protocol's model, or of one given for it, and its revision."""
    name, model = given or protocol["model"]["id"], protocol["model"]
    return folder_of(name) or name, (name == model["id"] and model["revision"]) or None


def file_hashes(folder: Path) -> dict[str, str]:
    """Of the weights, the config and the tokenizer."""
    hashes = {}
    for path in [*qwen3.weight_files(folder), *(folder / name for name in qwen3.TEXT_FILES)]:
        if path.exists():
            with path.open("rb") as file:
                hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def describe(on: torch.device) -> Json:
    name = torch.cuda.get_device_name(on) if on.type == "cuda" else platform.machine()
    packages = {name: version(name) for name in PACKAGES} | {"python": platform.python_version()}
    return {"device": f"{on.type} ({name})", "packages": packages}


def inspect(protocol: Protocol, options: Json) -> readout.Chat:
    """Every refusal that can come before the weights are downloaded. `--device cpu` is obeyed."""
    on, model = device(options["device"]), protocol["model"]
    if on.type == "cpu" and not options["device"] and model["id"] == registered()["model"]["id"]:
        raise Refusal(f"{model['id']} needs a GPU, and this machine has none. {WORKS_HERE}")
    folder = qwen3.locate(*source(protocol, options["model"]), weights=False)
    shapes = qwen3.Model(qwen3.Config.read(folder), "meta", getattr(torch, model["dtype"]))
    need = 1.2 * sum(weight.nbytes for weight in shapes.weights.values())
    if options["device"] != "cpu" and need > memory(on):
        have = f"{on} has {memory(on) / 1e9:.0f}"
        raise Refusal(f"the model needs {need / 1e9:.0f} GB, and {have}. {WORKS_HERE}")
    return readout.Chat.load(folder, model["chat"])


def start(protocol: Protocol, options: Json, record: Json | None) -> tuple[engine.Engine, Json]:
    """Load the model, which must be the one in `record`, and check its invariance on this device.

    The second result tells what the model is and how it runs here.
    """
    on, dtype = device(options["device"]), getattr(torch, protocol["model"]["dtype"])
    name, revision = source(protocol, options["model"])
    if not (options["model"] or revision or isinstance(name, Path)):  # a hub id is always pinned
        raise Refusal(f"the model, {name}, is a folder that is not here: name a copy with --model")
    chat, folder = inspect(protocol, options), qwen3.locate(name, revision)
    files = file_hashes(folder)
    if record and (names := sorted({name for name, _ in files.items() ^ record["files"].items()})):
        raise Refusal(
            f"the model is not the recorded one, or is damaged: {', '.join(names)} differ"
        )
    model = qwen3.load(folder, on, dtype)
    reader = readout.Reader(model, chat, options["batch_size"] or batch_size(model))
    while True:
        try:
            check = engine.invariance(protocol, reader)
            break
        except torch.OutOfMemoryError:
            if reader.batch_size == 1:
                raise
            reader = replace(reader, batch_size=reader.batch_size // 2)
    if not check["invariant"]:
        console.say("On this device the batch changes the numbers, so the batch size is now 1.")
        reader = replace(reader, batch_size=1)
    facts = describe(on) | check | {"batch_size": reader.batch_size, "model_files": files}
    return engine.Engine(protocol, reader), facts
