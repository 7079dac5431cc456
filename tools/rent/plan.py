"""The plan: what will be run, on what and within which limits, published before a rental (S42)."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.tools.rent import encode, iso, lease, load, notebook, outputs, say, source, write
from qwen_lesion.tools.rent.ledger import Ledger
from qwen_lesion.tools.rent.notebook import Notebook
from qwen_lesion.tools.rent.provider import Provider
from qwen_lesion.tools.rent.settings import HOUR, Limits, Machine


@dataclass(frozen=True)
class Plan:
    out: Path
    ledger: Ledger
    notebook: Notebook
    protocol: str  # and `model`, as the user named them
    model: str | None
    public: Json  # what the notebook's plan.json holds

    @classmethod
    def read(cls, out: Path) -> "Plan":
        if not (kept := load(outputs.private(out) / "plan.json")):
            raise Refusal(f"{out} has no plan: begin with `plan`, or name its folder with --out")
        book = Notebook(Path(kept["notebook"]), out.name)
        ledger = Ledger(Path(kept["ledger"]))
        return cls(out, ledger, book, kept["protocol"], kept["model"], kept["public"])

    def save(self) -> None:
        paths = {"ledger": str(self.ledger.path), "notebook": str(self.notebook.checkout)}
        kept = {"protocol": self.protocol, "model": self.model, "public": self.public}
        write(outputs.private(self.out) / "plan.json", encode(paths | kept))

    def require_published(self, sha256: str) -> None:
        """The remote must repeat the protocol's hash, and with it all else that was planned."""
        if sha256 != (planned := self.public["protocol_sha256"]):
            raise Refusal(
                f"the protocol's hash is {sha256}, and {planned} was planned: `plan` again"
            )
        with suppress(ValueError):
            found = json.loads(self.notebook.published(["plan.json"])["plan.json"])
            if found == json.loads(encode(self.public)):
                return
        raise Refusal(f"the notebook's remote does not hold the plan of {sha256}: `plan` again")


def anchored(name: str) -> str:
    """A path as it reads from any folder. The name of a shipped protocol or a hub id stays."""
    return str(path.resolve()) if (path := Path(name).expanduser()).exists() else name


def require_same_study(old: Plan, new: Plan) -> None:
    """Once a run has measurements, only its limits may be planned anew."""
    for what, was, now in [
        ("protocol", *(plan.public["protocol_sha256"] for plan in (old, new))),
        *((k, *(plan.public["machine"][k] for plan in (old, new))) for k in ("gpu", "image")),
        ("ledger", old.ledger.path, new.ledger.path),
    ]:
        if was != now:
            raise Refusal(f"{old.out} was begun with the {what} {was}: keep it, or change --out")


def make(
    provider: Provider,
    out: Path,
    ledger: Ledger,
    checkout: Path,
    protocol: str,
    model: str | None,
    limits: Limits,
    machine: Machine,
) -> None:
    if out.exists() and any(out.iterdir()) and not outputs.private(out).exists():
        raise Refusal(f"{out} holds files that no rental made: give a new --out")
    old = Plan.read(out) if (out / "state.json").exists() else None
    about = source.inquire(name=protocol, model=model, planned=old and old.public["protocol"])
    say(f"Protocol {about['sha256']}", "", "In stock, in dollars an hour:")
    found = lease.offers(provider, machine)
    for offer in sorted((offer for offer in found if offer.in_stock), key=lambda o: o.price):
        say(f"{offer.price:7.2f}  {offer.cloud.lower():<9} {offer.memory:4.0f} GB  {offer.gpu}")

    ledger.create()
    offer, spent = lease.choose(found, machine), ledger.read().spent
    rate = offer.price + machine.disk_rate
    hours = lease.terms(ledger, limits, "study", rate) / HOUR
    verifying = limits.lease("verify", rate, spent + hours * rate) / HOUR * rate
    facts = {
        "GPU": f"{machine.gpu}, {offer.cloud.lower()}{'' if offer.in_stock else ', NOT IN STOCK'}",
        "Rate": f"${rate:.3f} an hour with the disk (the cap is ${limits.max_rate:.2f})",
        "Lease": f"{hours:.2f} hours, ${hours * rate:.2f} at most",
        "Kept back": f"${limits.verify_hours * rate:.2f}, for the verifier's pod",
        "Spent so far": f"${spent:.2f}",
        "Worst case": f"${spent + hours * rate + verifying:.2f} with both leases used to the end",
        "Limits": f"no new work from ${limits.no_new_work:.2f}, and ${limits.budget:.2f} in all",
    }
    say("", *(f"{name:<13}{value}" for name, value in facts.items()), "")

    public = {
        "protocol_sha256": about["sha256"],
        "planned": iso(time.time()),
        "limits": asdict(limits),
        "machine": asdict(machine),
        "packages": old.public["packages"] if old else source.pins(about["packages"]),
        "phases": [name for name in about["phases"] if name != "report"],
        "protocol": about["protocol"],
    }
    named = anchored(protocol), model and anchored(model)
    plan = Plan(out, ledger, Notebook(checkout, out.name), *named, public)
    if old:
        require_same_study(old, plan)
    heading = {"Protocol SHA-256": about["sha256"], "Model": about["protocol"]["model"]["id"]}
    page = notebook.page(
        f"Plan of {out.name}",
        f"Made at {public['planned']}. [plan.json](plan.json) holds the whole protocol.",
        notebook.table(["", ""], (heading | {"Image": machine.image} | facts).items()),
    )
    plan.notebook.publish({"plan.json": encode(public), "plan.md": page}, "Publish the plan")
    plan.save()
    plan.require_published(about["sha256"])
