"""What only the study's own code can tell, as a program: a question in, an answer out, in JSON."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.prereg.design import protocol
from qwen_lesion.prereg.seal import audit, bundle
from qwen_lesion.prereg.seal import shot as seal
from qwen_lesion.runner import console, machine, options
from qwen_lesion.runner.folder import PHASES


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def about_protocol(name: str, model: str | None, planned: Json | None) -> Json:
    """The protocol as run.py will resolve it on a GPU. A revision that was planned stays pinned."""
    dtype = "bfloat16" if protocol.load(name)["model"]["dtype"] == "auto" else None
    given = {"model": model, "dtype": dtype, "device": None}
    old = {"protocol": planned, "model_folder": None} if planned else {}
    resolved = options.resolve(name, given, old)
    found = resolved["protocol"]
    folder = resolved["model_folder"] or machine.folder_of(found["model"]["id"])
    return {
        "protocol": found,
        "sha256": protocol.digest(found),
        "toml": "".join(f"{k} = {toml(v)}\n" for k, v in protocol.flatten(found).items()),
        "model_folder": folder and str(folder),
        "code": bundle.hashes(bundle.audited()),
        "packages": machine.describe(machine.device("cpu"))["packages"],
        "phases": PHASES,
    }


def about_bundle(path: str, home: str, model: str | None) -> Json:
    """Every refusal of verify.py that needs no GPU, so that none is paid for."""
    (frozen, study), place = audit.check(Path(path)), Path(home)
    secret = seal.read(place)
    seal.require_protected_code(place)
    tools = Path(__file__).resolve().parents[1]
    for file in [tools, *tools.rglob("*")]:  # they run in this account too
        if file.stat().st_uid not in (0, os.geteuid()) or file.stat().st_mode & 0o022:
            raise Refusal(f"another account can write {file}: use your own copy (chmod -R go-w)")
    seal.require_sealable(frozen, study, secret)
    seal.admit(place, frozen)
    source, _ = machine.source(study.protocol, model)
    return {
        "model_folder": str(source) if isinstance(source, Path) else None,
        "packages": study.results["register"]["packages"],
    }


def main() -> int:
    question = json.load(sys.stdin)
    answer = about_bundle(**question) if "home" in question else about_protocol(**question)
    print(json.dumps(answer))
    return console.DONE


if __name__ == "__main__":
    sys.exit(console.guarded(main))
