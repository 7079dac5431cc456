"""Time the study's workloads beside transformers, and check that no batch changes a bit.

Exit status: 0 done, 1 a bit changed or the two sides disagree, 2 refused.
"""

import argparse
import json
import sys
from collections.abc import Sequence

import torch

from qwen_lesion import fixtures, qwen3, readout
from qwen_lesion.prereg import Json
from qwen_lesion.prereg.design import protocol
from qwen_lesion.prereg.design.protocol import Protocol
from qwen_lesion.prereg.measure import engine
from qwen_lesion.readout import Reader
from qwen_lesion.runner import console, machine
from qwen_lesion.tools.bench import estimate, plan, shapes, workloads

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM_REPLY = 4  # tokens. Random weights never stop, so they get a right answer's usual length.
# Equal replies; 1 − the relative error of the labels' probabilities; the cosine of attributions.
# bfloat16 turns close calls either way, as it does between two batch sizes of transformers.
AGREEMENT = {"answers": 0.5, "confidence": 0.8, "history": 0.8, "attribution": 0.95}


def open_reader(args: argparse.Namespace, study: Protocol | None) -> Reader:
    on, name = machine.device(args.device), args.model or (None if study else DEFAULT_MODEL)
    wanted = args.dtype or (study["model"]["dtype"] if study else "auto")
    dtype = getattr(torch, machine.best_dtype(on) if wanted == "auto" else wanted)
    if name in shapes.SHAPES:
        model, chat = shapes.random_model(shapes.SHAPES[name], on, dtype), shapes.stand_in_chat()
    else:
        if study and not name:  # refuse before a download that this machine cannot use
            resolved = study | {
                "model": study["model"] | {"dtype": str(dtype).removeprefix("torch.")}
            }
            machine.inspect(resolved, {"device": args.device, "model": None})
        source, revision = machine.source(study or protocol.registered(), name)
        model = qwen3.load(source, on, dtype, revision)
        chat = readout.Chat.load(qwen3.locate(source, revision, weights=False))
    return Reader(model, chat, args.batch_size or machine.batch_size(model))


def reply_limit(args: argparse.Namespace, study: Protocol) -> int:
    return RANDOM_REPLY if args.model in shapes.SHAPES else int(study["items"]["max_new_tokens"])


def benchmark(args: argparse.Namespace) -> Json:
    from qwen_lesion.tools.bench import compare

    reader = open_reader(args, None)
    model, gpu = reader.model, reader.model.device.type == "cuda"
    items = workloads.draw(args.items or (600 if gpu else 36))
    count, sizes = (96, (64, 256)) if gpu else (16, (32,))
    other, cut = compare.twin(model), workloads.some_lesion(model.config)
    rate = workloads.matmul_rate(model.device, model.dtype)
    found: Json = machine.describe(model.device) | {
        "model": args.model or DEFAULT_MODEL,
        "dtype": str(model.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "batch_size": reader.batch_size,
        "matmul_rate": rate,
    }
    print(
        f"{found['model']}, {found['dtype']}, {found['device']}: matmul {rate / 1e9:,.0f} GFLOP/s"
    )

    # The protocol whose prompts suit the model comes first, and gives the headline.
    names = ["quick", "registered"][:: 1 if reader.chat.format == "smollm2" else -1]
    weights, rows, works = plan.weights(protocol.registered()), dict[tuple[object, ...], Json](), {}
    found["prompts"] = {}
    for name in names:
        study = protocol.load(name)
        works[name] = [
            workloads.workload(k, study, items, reply_limit(args, study)) for k in workloads.KINDS
        ]
        for work in works[name]:
            if (key := (work.kind, work.frame)) not in rows:
                few = work.take(work.spread(min(len(items), 512 if gpu else 6)))
                workloads.perform(reader, few, cut)  # to warm up
                # Attribution is a two-hundredth of the study, and costs transformers much memory.
                share = (16, ()) if work.kind == "attribution" else (count, sizes)
                rows[key] = compare.measure(other, reader, work, cut, *share)
        table = {work.kind: rows[work.kind, work.frame] for work in works[name]}
        found["prompts"][name] = summary(table, weights, rate)
        show(name, found["prompts"][name], rate)

    mates = [work.take(work.spread(len(items) if gpu else 48)) for work in works[names[0]][:3]]
    changed = workloads.changed_items(reader, mates, cut, 48 if gpu else 18)
    agree = all(row["agreement"] >= AGREEMENT[str(kind)] for (kind, _), row in rows.items())
    print(
        f"\n{changed} items differ in any bit among batch sizes 1, 7, 16 and 256 or when shuffled."
    )
    print(f"The two sides {'agree' if agree else 'DISAGREE'}.")
    headline = {key: found["prompts"][names[0]][key] for key in ("speedup", "ceiling_share")}
    return found | headline | {"changed_items": changed, "passed": agree and changed == 0}


def summary(table: dict[str, Json], weights: dict[str, float], rate: float) -> Json:
    def total(key: str) -> float:
        return float(sum(weights[kind] * row[key] for kind, row in table.items()))

    return {
        "workloads": table,
        "speedup": total("baseline_seconds") / total("seconds"),
        "speedup_over_best_batch": total("best_seconds") / total("seconds"),
        "ceiling_share": total("flops") / total("seconds") / rate,
    }


def show(name: str, found: Json, rate: float) -> None:
    print(f"\nThe {name} protocol's prompts; times are ms an item")
    print("workload     tokens    ours  transformers at 16   at its best  of matmul  agreement")
    for kind, row in found["workloads"].items():
        ours, theirs, best = (1e3 * row[k] for k in ("seconds", "baseline_seconds", "best_seconds"))
        print(
            f"{kind:<12}{row['tokens']:7.1f}{ours:8.2f}{theirs:12.2f} ({theirs / ours:4.1f}×)"
            f"{best:8.2f} ({row['best_batch']:>3}){row['flops'] / row['seconds'] / rate:11.0%}"
            f"{row['agreement']:11.3f}"
        )
    print(
        f"Weighted as in the registered study: {found['speedup']:.1f}× transformers at batch 16, "
        f"{found['speedup_over_best_batch']:.1f}× at its best, "
        f"{found['ceiling_share']:.0%} of the matmul rate",
        flush=True,
    )


def preflight(args: argparse.Namespace) -> Json:
    """Every kind of pass that a run makes. Without invariance a run is right, only slow."""
    reader, study = open_reader(args, None), protocol.registered()
    check, items = (
        engine.invariance(study, reader),
        workloads.draw(200 if reader.model.device.type == "cuda" else 4),
    )
    cut = workloads.some_lesion(reader.model.config)
    for kind in workloads.KINDS:
        work = workloads.workload(kind, study, items, study["items"]["max_new_tokens"])
        workloads.perform(reader, work, cut)
    list(readout.losses(reader, fixtures.paragraphs(), cut))
    found = machine.describe(reader.model.device) | {"batch_size": reader.batch_size}
    if reader.model.device.type == "cuda":
        found["peak_gb"] = round(torch.cuda.max_memory_reserved(reader.model.device) / 1e9, 1)
    print(f"Every kind of pass ran ({found}).")
    print(f"The batch changes {'no bit' if check['invariant'] else 'THE NUMBERS'} here.")
    return found | {"passed": check["invariant"]}


def expect(args: argparse.Namespace) -> Json:
    study = protocol.load(args.estimate)
    reader = open_reader(args, study)
    engine.invariance(study, reader)  # as a run does first; it warms the device up too
    phases = estimate.estimate(reader, study, reply_limit(args, study))
    dev = [found for phase, found in phases.items() if phase != "verify"]
    totals = {"run.py": {key: sum(found[key] for found in dev) for key in ("tokens", "seconds")}}
    totals["verify.py"] = phases.pop("verify")
    print(f"{'phase':<10}{'tokens':>12}{'minutes':>9}")
    for phase, found in (phases | totals).items():
        print(f"{phase:<10}{found['tokens']:12,.0f}{found['seconds'] / 60:9.1f}")
    print("This is the model's time alone, for a study that runs to its end.")
    return {"phases": phases, "totals": totals, "passed": True}


def main(argv: Sequence[str] | None = None) -> int:
    parser = console.Parser(prog="python -m tools.bench", description=__doc__)
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--model", help=f"a hub id, a folder, or random weights: {', '.join(shapes.SHAPES)}")
    mode("--estimate", metavar="PROTOCOL", help="print each phase's tokens and expected time")
    mode("--preflight", action="store_true", help="only check that a study can run on this device")
    add("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
    add("--dtype", choices=("auto", "bfloat16", "float32"))
    add("--batch-size", metavar="N", type=console.positive, help="(what fits)")
    add("--items", metavar="N", type=int, choices=range(16, 3001, 2), help="a task; even, 16-3000")
    add("--json", action="store_true", help="end with one line of JSON")
    args = parser.parse_args(argv)
    found = (expect if args.estimate else preflight if args.preflight else benchmark)(args)
    if args.json:
        print(json.dumps(found))
    return 0 if found["passed"] else 1


if __name__ == "__main__":
    sys.exit(console.guarded(main))
