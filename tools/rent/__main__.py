"""Rent one GPU on Runpod, run the study inside its budget, and prove that the pod is gone.

The API key is read from RUNPOD_API_KEY. Exit status: 0 done, 2 refused or cut short, 3 stopped by
a gate, 4 a pod may still be billing.
"""

import argparse
import os
import re
import shlex
import shutil
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import NoReturn, TypeVar

from qwen_lesion.runner import starting

with starting():
    from qwen_lesion.prereg import Refusal
    from qwen_lesion.tools.rent import DONE, REFUSED, STRANDED, say, state_folder
    from qwen_lesion.tools.rent.ledger import Ledger
    from qwen_lesion.tools.rent.settings import WORKING_SHARE, Limits, Machine

    try:
        from qwen_lesion.tools.rent import control, plan, pods, study, verifier
        from qwen_lesion.tools.rent.provider import Provider
    except ModuleNotFoundError as missing:
        say(f"error: {missing.name} is missing: install the project's `rent` extra", error=True)
        sys.exit(REFUSED)

Settings = TypeVar("Settings", Limits, Machine)
COMMAND = f"python -m {__package__}"
PROGRAMS = ("git", "rsync", "ssh", "ssh-keygen", "ssh-keyscan")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message} (see --help)")


def path(text: str | Path) -> Path:
    return Path(os.path.expanduser(text)).resolve()  # noqa: PTH111  (pathlib raises on ~nobody)


def protocol(text: str) -> str:
    """A file as it reads from any folder, or else the name of a shipped protocol."""
    return str(path(Path(text).parent) / Path(text).name) if path(text).is_file() else text


def model(text: str) -> str:
    return str(path(text)) if text and path(text).is_dir() else text


def commitment(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", text := text.strip().lower()):
        raise argparse.ArgumentTypeError("needs the 64 hex digits that `verify.py --init` printed")
    return text


def arguments() -> argparse.Namespace:
    parser = Parser(prog=COMMAND, description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {
        name: commands.add_parser(name, help=meaning, description=meaning)
        for name, meaning in {
            "plan": "show the prices and the lease, and publish the plan; spends nothing",
            "run": "run the planned study on a pod, or resume it",
            "verify": "score a bundle once, measuring on a pod",
            "status": "show the ledger, and whether a pod is left",
            "stop": "fetch what there is, delete the pod, and confirm it",
        }.items()
    }
    for name in ("plan", "run"):
        add = parsers[name].add_argument
        add(
            "--protocol",
            metavar="FILE",
            type=protocol,
            help="a protocol file, or the name of a shipped one",
        )
        add("--model", metavar="ID_OR_DIR", type=model, help="another model than the protocol's")
        add("--out", metavar="DIR", type=path, help="the run folder (runs/PROTOCOL)")
    add = parsers["plan"].add_argument
    add("--notebook", metavar="DIR", type=path, help="a git checkout with a remote, to publish in")
    add = parsers["run"].add_argument
    add("--commitment", metavar="HEX", type=commitment, required=True, help="the verifier's")
    add("--correction", nargs=2, metavar=("PHASE", "WHY"), help="go on after a fix to the code")
    add = parsers["verify"].add_argument
    add("bundle", type=path, help="the run's bundle.tar")
    add("--home", metavar="DIR", type=path, default="~/.qwen-lesion", help="(%(default)s)")
    add("--out", metavar="DIR", type=path, default="sealed", help="for results.json (%(default)s)")
    add("--model", metavar="DIR", help="a copy of the bundle's model, if that was a local folder")
    add = parsers["stop"].add_argument
    add("--now", action="store_true", help="delete at once, without a last sync")
    add("--same-account", action="store_true", help="this key sees the pods of the ledger's keys")

    for name in ("plan", "verify", "status", "stop"):
        add = parsers[name].add_argument
        add("--ledger", metavar="FILE", type=path, help="one for both accounts")
    for name in ("plan", "verify"):
        add = parsers[name].add_argument_group("settings").add_argument
        for field in (*fields(Limits), *fields(Machine)):
            option, meaning = f"--{field.name.replace('_', '-')}", field.metadata["help"]
            if field.type is bool:
                add(option, action=argparse.BooleanOptionalAction, help=meaning)
            else:
                add(
                    option,
                    type=field.type,
                    metavar="N" if field.type is not str else "",
                    help=meaning,
                )
    return parser.parse_args()


def settings(args: argparse.Namespace, defaults: Settings) -> Settings:
    given = {field.name: getattr(args, field.name) for field in fields(defaults)}
    given = {name: value for name, value in given.items() if value is not None}
    if isinstance(defaults, Limits) and "budget" in given:
        given.setdefault("no_new_work", min(defaults.no_new_work, WORKING_SHARE * args.budget))
    return replace(defaults, **given)


def make_plan(args: argparse.Namespace, provider: Provider) -> None:
    """What is not given stays as it was last planned, so that no limit rises unasked."""
    old = plan.Plan.find(args.out)
    limits = settings(args, old.limits if old else Limits())
    machine = settings(args, old.machine if old else Machine())
    ledger = old.ledger if old and not args.ledger else ledger_of(args)
    checkout = args.notebook or (old.notebook.checkout if old else None)
    plan.make(provider, args.out, ledger, checkout, args.protocol, args.model, limits, machine)
    if checkout:
        command = f"{COMMAND} run --out {shlex.quote(str(args.out))} --commitment HEX"
        say("The plan is published, and nothing was spent. To rent:", f"  {command}")
    else:
        say("Nothing was spent or published. Before `run`, plan again with --notebook DIR.")


def ledger_of(args: argparse.Namespace) -> Ledger:
    return Ledger(args.ledger or state_folder() / "ledger.jsonl")


def dispatch(args: argparse.Namespace, key: str) -> int:
    if args.command in ("plan", "run", "verify"):
        if lacking := [program for program in PROGRAMS if not shutil.which(program)]:
            raise Refusal(f"install {' and '.join(lacking)} first")
        args.out = args.out or path(Path("runs", Path(args.protocol or "registered").stem))
    if args.command == "run":
        if not (found := plan.Plan.find(args.out)):
            raise Refusal(
                f"{args.out} has no plan: begin with `plan`, or name its folder with --out"
            )
        options = args.protocol, args.model, args.commitment, args.correction
        return study.run(Provider(key), found, *options)

    ledger = ledger_of(args)
    if args.command == "plan":
        make_plan(args, Provider(key))
    elif not ledger.path.exists():  # a new one would hide what was spent, and any pod
        raise Refusal(f"there is no ledger {ledger.path}: give the --ledger that `plan` was given")
    elif args.command == "verify":
        # The image is never taken from the ledger: the researcher must not choose who sees items.
        studies = [a for a in ledger.read().attempts.values() if a.purpose == "study"]
        limits = settings(args, studies[-1].limits if studies else Limits())
        like = Machine(gpu=studies[-1].machine.gpu) if studies else Machine()
        places = args.bundle, args.home, args.out, args.model
        verifier.verify(Provider(key), ledger, *places, limits, settings(args, like))
    elif args.command == "status":
        control.status(ledger, Provider(key) if key else None)
    else:
        control.stop(ledger, Provider(key), args.now, args.same_account)
    return DONE


def main() -> int:
    key = os.environ.pop("RUNPOD_API_KEY", "").strip()  # so that no child inherits it
    try:
        return dispatch(arguments(), key)
    except pods.Stranded as alarm:
        say(*alarm.args, error=True)
        return STRANDED
    except (Refusal, OSError) as error:
        say(f"error: {error}", error=True)
        return REFUSED
    except KeyboardInterrupt:  # while this process holds a pod, Ctrl-C is put off and never raised
        say("Stopped. `status` shows whether an earlier pod is left.", error=True)
        return 130


if __name__ == "__main__":
    sys.exit(main())
