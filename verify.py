"""Check a bundle, rehearse it on a public seed, or score it once on secret items.

It runs only the code beside this file, never a bundle's. Exit status: 0 done, 2 refused.
"""

import argparse
import json
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from qwen_lesion.fixtures import Item
from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.prereg.conclude import holdout, results
from qwen_lesion.prereg.decide.study import Study
from qwen_lesion.prereg.design import items
from qwen_lesion.prereg.measure.source import Measure, RowSource
from qwen_lesion.prereg.seal import audit
from qwen_lesion.prereg.seal import shot as seal
from qwen_lesion.prereg.seal.bundle import Bundle
from qwen_lesion.runner import console, journal, remote


def check(frozen: Bundle, study: Study, path: Path | None) -> None:
    """Say what `audit.check` found, and hold a result against it."""
    found = results.from_bundle(frozen, study)
    result = path and results.read(path, frozen.sha256)
    if path and result:
        results.require(path, result, json.loads(json.dumps(found)), "the bundle")
        sealable = found["provenance"]["commitment"] and not study.failed
        kinds = ["rehearsal"] + ["sealed"] * bool(sealable) if study.complete else ["development"]
        if result.get("kind") not in kinds or (result["figures"] is None) == study.complete:
            raise Refusal(f"{path} claims a kind of result that this bundle cannot give")
    lines = [
        f"{name:<9} {found['provenance'][f'{name}_sha256']}"
        for name in ("bundle", "code", "protocol")
    ]
    lines += [f"commitment {found['provenance']['commitment'] or 'none: it can only be rehearsed'}"]
    for name, gate in found["gates"].items():
        lines.append(
            f"{name:<9} {gate['status'].replace('_', ' ')}: {gate.get('summary', '')}".rstrip(": ")
        )
    lines += [
        f"deviation: {d['key']} is {d['used']!r}, registered {d['registered']!r}"
        for d in found["deviations"]
    ]
    lines += [
        f"correction of {c['phase']} in {', '.join(c['files'])}: {c['why']}"
        for c in found["corrections"]
    ]
    lines += ["It went on past a failed gate, so it is exploratory."] * study.exploratory
    lines += ["Every hash holds, and every decision follows from the rows."]
    if result:
        lines += [*results.lines(result), "The result is this bundle's, and its verdicts follow."]
    for line in lines:
        console.say(line)


def rehearse(frozen: Bundle, study: Study, measure: Measure, facts: Json) -> Json:
    """S39: the whole evaluation on public items, on a device that reproduces the dev rows."""
    facts = facts | {"replay": audit.replay_closely(study, measure)}
    lab = RowSource(study.protocol, journal.RowStore(), measure)
    evaluation = holdout.evaluate(study, lab, study.public.rehearsal)
    return results.build(frozen, study, "rehearsal", evaluation, facts)


def score(frozen: Bundle, study: Study, home: Path, options: Json) -> Json:
    """S40: the one shot. Everything that can refuse comes before it is spent."""
    secret = seal.read(home)
    seal.require_protected_code(home)
    seal.require_sealable(frozen, study, secret)
    with journal.lock(home):
        shot, began = seal.admit(home, frozen), time.monotonic()
        if not (home / "result.json").exists():
            with remote.connect(frozen, study, options) as (measure, facts):
                execution = rehearse(frozen, study, measure, facts)["execution"]
                seal.spend(home, shot, facts["bits"])
                with discreet(home), journal.RowStore(home / "rows.jsonl") as store:
                    lab = RowSource(study.protocol, store, measure)
                    evaluation = holdout.evaluate(study, lab, held_out(study, home, secret))
            evaluation["audit"]["bundles"] = shot["bundles"]  # more than one after a correction
            execution["seconds"] = {"verify": round(time.monotonic() - began, 1)}
            result = results.build(frozen, study, "sealed", evaluation, execution)
            journal.save(home / "result.json", {"results": result})
        return dict(journal.load(home / "result.json")["results"])


def held_out(study: Study, home: Path, secret: str) -> items.Partition:
    """Drawn once and kept, so that not even corrected code can draw a second set."""
    if not (path := home / "items.json").exists():
        allocation, size = study.results["pilot"]["allocation"], study.protocol["items"]["holdout"]
        drawn = items.draw(study.protocol, allocation, "holdout", size, secret, study.public.hashes)
        journal.save(path, {name: list(map(vars, part)) for name, part in vars(drawn).items()})
    return items.Partition(
        **{name: [Item(**item) for item in part] for name, part in journal.load(path).items()}
    )


@contextmanager
def discreet(home: Path | None) -> Iterator[None]:
    """A crash's message could quote a held-out item, so only its kind and place are shown."""
    try:
        yield
    except console.EXPECTED:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        if home:
            journal.write(home / "crash.txt", traceback.format_exc().encode(), mode=0o600)
        raise Refusal(
            f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}. The rows so "
            "far are kept: run this bundle again, or one with a recorded correction"
        ) from None


def arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = console.Parser(description=__doc__)
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("bundle", nargs="?", type=Path, help="a run's bundle.tar; with no mode it is scored, once")
    mode("--init", action="store_true", help="make the secret and print its commitment")
    mode("--check", action="store_true", help="recompute every decision; needs no model or secret")
    mode("--rehearse", action="store_true", help="evaluate on the public seed; spends nothing")
    mode("--measure", action="store_true", help="be the far end of --measure-with")
    add("--home", metavar="DIR", type=Path, default="~/.qwen-lesion", help="(%(default)s)")
    add("--out", metavar="DIR", type=Path, help="for results.json (sealed, or rehearsal)")
    add("--results", metavar="FILE", type=Path, help="with --check, a results.json to check too")
    add("--model", metavar="ID_OR_DIR", help="where the bundle's model is, if not where it says")
    add("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
    add("--batch-size", metavar="N", type=console.positive, help="changes no number (what fits)")
    add("--measure-with", metavar="COMMAND", help="one that runs `verify.py bundle.tar --measure`")
    args = parser.parse_args(argv)
    if args.init == bool(args.bundle):
        parser.error("give either a bundle or --init")
    if args.results and not args.check:  # or a forgotten --check would spend the shot
        parser.error("--results goes with --check")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments(argv)
    home, options = args.home.expanduser(), vars(args)
    if args.init:
        print(seal.create(home))
        return console.DONE
    frozen, study = audit.check(args.bundle)
    if args.check:
        check(frozen, study, args.results)
        return console.DONE
    if not study.complete:
        raise Refusal("a gate stopped this study, so its bundle can be checked but never scored")
    if args.measure:
        with discreet(None):
            remote.serve(frozen, study, options)
        return console.DONE

    out = (args.out or Path("rehearsal" if args.rehearse else "sealed")) / "results.json"
    if args.rehearse:
        if out.exists() and b'"kind": "sealed"' in out.read_bytes():
            raise Refusal(
                f"{out} is a sealed result, which a rehearsal must not replace: change --out"
            )
        with remote.connect(frozen, study, options) as (measure, facts):
            result = rehearse(frozen, study, measure, facts)
    else:
        result = score(frozen, study, home, options)
    journal.write(out, journal.pretty(result))
    for line in [*results.lines(result), f"Wrote {out}"]:
        console.say(line)
    return console.DONE


def command() -> int:
    return console.guarded(main)


if __name__ == "__main__":
    sys.exit(command())
