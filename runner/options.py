"""From the command line to a run's state, which remembers it and never changes its study."""

import copy
import re

from qwen_lesion import qwen3
from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.prereg.decide.study import DEV_PHASES
from qwen_lesion.prereg.design import protocol
from qwen_lesion.prereg.design.protocol import ROOT, Protocol
from qwen_lesion.runner import machine
from qwen_lesion.runner.folder import RunFolder

REMEMBERED = ("model", "dtype", "device", "batch_size", "keep_going", "commitment", "container")


def settle(run: RunFolder, given: Json) -> None:
    """Merge the given options into the state. Until `register` is done, all may change."""
    old, registered = run.state, run.done("register")
    if given["model"]:
        given = given | {"model": str(machine.folder_of(given["model"]) or given["model"])}
    before = old["options"] if registered or (old and not given["protocol"]) else {}
    options = {key: before.get(key) if given[key] is None else given[key] for key in REMEMBERED}
    state = old | {"options": options}
    if not registered or any(given[key] for key in ("protocol", "model", "dtype")):
        state |= resolve(given["protocol"], options, old)
    if not registered:
        machine.inspect(state["protocol"], options | {"model": state["model_folder"]})
        state |= {"phases": {}, "corrections": []}
    elif changed := protocol.differences(old["protocol"], state["protocol"]):
        listed = "; ".join(f"{key} was {a!r:.60}, now {b!r:.60}" for key, (a, b) in changed.items())
        raise Refusal(f"{run.folder} holds another study ({listed}): give a new --out")
    if registered and any(options[key] != before[key] for key in ("commitment", "keep_going")):
        run.require_unsealed()  # dev stays, and the bundle is made again
        if not given["correction"]:
            run.require_same_code()
        state["phases"] = {p: done for p, done in old["phases"].items() if p in DEV_PHASES}
    run.state = state
    run.save()


def resolve(name: str | None, options: Json, old: Json) -> Json:
    """S2: the protocol with the overrides in it, its dtype chosen and its revision pinned."""
    wanted: Protocol = protocol.load(name) if name or not old else copy.deepcopy(old["protocol"])
    model, before = wanted["model"], old.get("protocol", {}).get("model", {})
    source = options["model"] or (
        old["model_folder"] if model["id"] == machine.LOCAL else model["id"]
    )
    folder = machine.folder_of(source)
    if folder or source != model["id"]:
        model |= {"id": source, "revision": ""}
    if folder and folder.is_relative_to(ROOT):
        model["id"], folder = folder.relative_to(ROOT).as_posix(), None
    elif folder:
        model["id"] = machine.LOCAL
    elif not re.fullmatch("[0-9a-f]{40}", model["revision"]):
        pinned = before["revision"] if before.get("id") == source else None
        model["revision"] = (
            pinned or qwen3.locate(source, model["revision"] or None, weights=False).name
        )
    model["dtype"] = options["dtype"] or model["dtype"]
    if model["dtype"] == "auto":
        model["dtype"] = before.get("dtype") or machine.best_dtype(
            machine.device(options["device"])
        )
    return {"protocol": wanted, "model_folder": folder and str(folder)}
