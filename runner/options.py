"""From the command line to a run's state, which remembers it and never changes its study."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from qwen_lesion.prereg import FORMAT, Refusal
from qwen_lesion.prereg.decide.study import DEV_PHASES
from qwen_lesion.prereg.design import items, protocol
from qwen_lesion.prereg.design.plan import Plan
from qwen_lesion.prereg.design.schema import Model, Protocol
from qwen_lesion.runner import freezing, journal, location, machine
from qwen_lesion.runner.folder import Options, RunFolder, State
from qwen_lesion.runner.location import LOCAL, Location


@dataclass(frozen=True)
class Request:
    """A command line. None is not given."""

    protocol: str | None
    model: str | None
    out: Path | None
    options: Options
    correcting: bool = False

    @property
    def folder(self) -> Path:
        return self.out or Path("runs", Path(self.protocol or "registered").stem)

    @property
    def resumes(self) -> bool:
        """Whether it leaves the protocol to its folder. No options mean the registered one."""
        return self.protocol is None and self.out is not None


def settle(request: Request) -> RunFolder:
    """The run that was asked for. Until `register` is done, all of it may change."""
    old = RunFolder.open(request.folder)
    if old and (old.done("register") or old.state["corrections"]):
        return resume(old, request)
    old = old if request.resumes else None
    options = remembered(old, request)
    plan, model = choose(request, old, options)
    items.require_enough(plan)
    machine.inspect(plan, machine.Placement(model, options["device"]))
    state = State(
        options=options,
        protocol=plan.protocol,
        model_folder=outside(model),
        phases={},
        corrections=[],
    )
    for path, data in plan.files.items():
        journal.write(request.folder / path, data)
    run = RunFolder(request.folder, state)
    run.save()
    return run


def resume(run: RunFolder, request: Request) -> RunFolder:
    before, options = run.state["options"], remembered(run, request)
    if not request.resumes or request.model or request.options["dtype"]:
        plan, model = choose(request, run, options)
        require_same_study(run, plan.protocol, model)
        run.state["model_folder"] = outside(model)
    if any(options[key] != before[key] for key in ("commitment", "keep_going")):
        run.require_unsealed()
        if not request.correcting:
            run.require_same_code()
        if options["keep_going"] != before["keep_going"]:
            freezing.keep_stop(run)
        # Dev stays, and the bundle is made again.
        run.state["phases"] = {
            p: done for p, done in run.state["phases"].items() if p in DEV_PHASES
        }
    run.state["options"] = options
    run.save()
    return run


def remembered(old: RunFolder | None, request: Request) -> Options:
    given = {key: value for key, value in request.options.items() if value is not None}
    return cast(Options, {**(old.state["options"] if old else request.options), **given})


def choose(request: Request, old: RunFolder | None, options: Options) -> tuple[Plan, Location]:
    """S2: the protocol with the overrides in it, its dtype chosen and its revision pinned."""
    if old and request.resumes:
        files = old.plan.files if old.format == FORMAT else {}
        plan, beside, names_model = Plan(current(old), files), Path(), False
    else:
        path = protocol.locate(request.protocol)
        written = protocol.read(path)
        plan, beside = Plan.gather(protocol.resolve(written), path.parent), path.parent
        names_model = request.out is None or "model.id" in protocol.flatten(written)

    wanted, had = plan.protocol["model"], old.state["protocol"]["model"] if old else None
    if request.model:
        model = location.find(request.model, wanted)
    elif old and had and not names_model:
        model = location.recorded(had, old.state["model_folder"])
    else:
        model = location.find(wanted["id"], wanted, beside)
    if had and had["id"] == model.id and not re.fullmatch("[0-9a-f]{40}", model.revision):
        model = Location(model.source, had["revision"])  # a branch is pinned once
    elif old and had and had["id"] != model.id and old.done("register"):
        raise another_model(old, model)
    model = model.pinned()

    dtype = options["dtype"] or wanted["dtype"]
    if dtype == "auto":
        dtype = had["dtype"] if had else machine.best_dtype(machine.device(options["device"]))
    chosen: Model = wanted | {"id": model.id, "revision": model.revision, "dtype": dtype}
    return Plan(plan.protocol | {"model": chosen}, plan.files), model


def current(run: RunFolder) -> Protocol:
    """A run's protocol in today's format. Format 1 named the chat format of every model."""
    stored = run.state["protocol"]
    if run.format == FORMAT:
        return stored
    chat = "chatml" if stored["model"]["chat"] == "chatml" else ""
    return protocol.resolve(protocol.flatten(stored) | {"model.chat": chat})


def require_same_study(run: RunFolder, wanted: Protocol, model: Location) -> None:
    changed = protocol.differences(current(run), wanted)
    if run.format < FORMAT:
        changed.pop("model.chat", None)
    if changed:
        listed = "; ".join(f"{key} was {a!r:.60}, now {b!r:.60}" for key, (a, b) in changed.items())
        raise Refusal(f"{run.folder} holds another study ({listed:.600}): give a new --out")
    if outside(model) != run.state["model_folder"] and run.done("register"):  # moved, or another
        recorded, found = (
            run.result("register")["model"]["files"],
            machine.file_hashes(model.folder(weights=True)),
        )
        if any(found.get(name) != recorded[name] for name in recorded):
            raise another_model(run, model)


def another_model(run: RunFolder, model: Location) -> Refusal:
    return Refusal(
        f"{run.folder} holds a study of {name(run)}, and this one is of {model.source}: give a new "
        f"--out, or resume that one with --out {run.folder} alone"
    )


def name(run: RunFolder) -> str:
    """Of its model, for the terminal."""
    return run.state["model_folder"] or run.state["protocol"]["model"]["id"]


def outside(model: Location) -> str | None:
    return str(model.source) if model.id == LOCAL else None
