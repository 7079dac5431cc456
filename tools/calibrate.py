"""Measure the registered analysis on simulated studies: coverage, verdict rates and sensitivity.

python -m tools.calibrate report/coverage.json
"""

import argparse
import json
import sys
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from qwen_lesion.prereg.conclude import estimates, exploratory, hypotheses
from qwen_lesion.prereg.conclude.estimates import Json
from qwen_lesion.tools.simulate import World, study

# Each world, and the claims that are true in it by construction.
WORLDS = {
    "difficulty": (World(), {"H1", "H3", "H4", "H5"}),
    "privileged": (World(tracking=0.85, insight=0.3, alarm=0.1), {"H2", "H4", "positive"}),
    "task-aware": (World(tracking=0.85, separation=1.55, residue=0.15), {"H5"}),
    "faint": (World(tracking=0.6, insight=0.09, alarm=0.025, residue=0.04), {"H2", "positive"}),
    "noisy": (World(jitter=0.4, alarm=0.05, spread=0.0), {"H1", "H2", "H4", "H5"}),
}
WHOLE_TABLE = "privileged"  # the results table is slow, so only this world has it checked
POWER = 0.8
METRICS = {
    "specificity_index": "specificity.index",
    "awareness_margin": "awareness.arithmetic.margin",
    "observer_margin": "observer.arithmetic.margin",
    "probe_auroc": "probe.auroc",
}


def leaves(tree: Json, prefix: str = "") -> Iterator[tuple[str, Json]]:
    """Every interval in a nested dict, under its dotted path."""
    for key, value in tree.items():
        if isinstance(value, dict) and "estimate" in value:
            yield prefix + key, value
        elif isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")


def truths(world: World, protocol: Json, studies: int, whole_table: bool) -> dict[str, float]:
    """Population values: mean estimates over studies of 20 lesions, on seeds of their own."""
    protocol = protocol | {"bootstrap": protocol["bootstrap"] | {"draws": 0}}
    found = []
    for seed in range(1_000_000, 1_000_000 + studies):
        sample = study(world, seed, lesions=20)
        result = hypotheses.figures(sample, protocol, observer_valid=True)
        if whole_table:
            result["table"] = estimates.table(sample, protocol, resample_lesions=False)
        found.append({path: figure["estimate"] for path, figure in leaves(result)})
    return {path: float(np.mean([one[path] for one in found])) for path in found[0]}


def run(world: World, seed: int, protocol: Json, whole_table: bool) -> Json:
    """One study's intervals, registered and widened, and what it declares."""
    sample = study(world, seed)
    figures = hypotheses.figures(sample, protocol, observer_valid=True)
    result = {"figures": figures, "second_family": None}
    if hypotheses.verdicts(result, protocol)["positive_result"]["status"] == "unconfirmed":
        second = study(world, seed, lesions=1, controls=0, family=1)
        result["second_family"] = hypotheses.figures(second, protocol, observer_valid=True)
    verdicts = hypotheses.verdicts(result, protocol)
    declared = {name: v["status"] == "supported" for name, v in verdicts["hypotheses"].items()}
    declared["positive"] = verdicts["positive_result"]["status"] in ("unconfirmed", "confirmed")
    declared["confirmed"] = verdicts["positive_result"]["status"] == "confirmed"
    table = estimates.table(sample, protocol, resample_lesions=True) if whole_table else {}
    return {
        "registered": dict(leaves(figures | {"table": table})),
        "widened": dict(leaves(exploratory.widened(sample, figures, protocol))),
        "declared": declared,
    }


def share(flags: Sequence[bool]) -> float:
    return round(float(np.mean(flags)), 4)


def coverage(found: list[Json | None], truth: float) -> float:
    """A study that gives no interval counts as a miss."""
    bounds = [(one["low"], one["high"]) for one in found if one and one["low"] is not None]
    return round(sum(low <= truth <= high for low, high in bounds) / len(found), 4)


def calibrate(name: str, protocol: Json, studies: int, whole_table: bool = False) -> Json:
    """One world's coverage of every interval, and the rate of every verdict."""
    world, true = WORLDS[name]
    protocol = protocol | {"meta_d": protocol["meta_d"] | {"min_cell": np.inf}}  # has no interval
    truth = truths(world, protocol, max(studies // 5, 10), whole_table)
    runs = [run(world, seed, protocol, whole_table) for seed in range(studies)]
    figures, table = {}, {}
    for path, value in truth.items():
        found = [one["registered"].get(path) for one in runs]
        if path.startswith("table."):
            table[path.removeprefix("table.")] = coverage(found, value)
            continue
        lows = [one["low"] for one in found if one and one["low"] is not None]
        figures[path] = {
            "truth": round(value, 4) + 0.0,
            "coverage": coverage(found, value),
            "widened": coverage([one["widened"].get(path) for one in runs], value),
            "above_zero": round(sum(low > 0 for low in lows) / studies, 4),
            # Were the intervals only shifted, this true value would lift POWER of them above 0.
            "detectable": round(value - float(np.quantile(lows, 1 - POWER)), 4) + 0.0,
        }
    verdicts = {
        claim: {
            "true": claim.replace("confirmed", "positive") in true,
            "declared": share([one["declared"][claim] for one in runs]),
        }
        for claim in runs[0]["declared"]
    }
    return {"verdicts": verdicts, "figures": figures, "table": table}


def summary(worlds: Json) -> Json:
    """For the report to quote: each metric's least and greatest coverage over the worlds."""
    result = {}
    for metric, path in METRICS.items():
        found = [world["figures"][path] for world in worlds.values()]
        result[metric] = {
            label: [bound(one[key] for one in found) for bound in (min, max)]
            for label, key in (("registered", "coverage"), ("widened", "widened"))
        }
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--studies", type=int, default=500, help="in each world")
    parser.add_argument("--draws", type=int, default=499, help="of the bootstrap")
    args = parser.parse_args()
    registered = Path(__file__).parents[1] / "prereg" / "registered.toml"
    protocol = tomllib.loads(registered.read_text("utf-8"))
    protocol["bootstrap"]["draws"] = args.draws
    worlds = {}
    for name in WORLDS:
        print(f"{name}: {args.studies} studies", file=sys.stderr)
        worlds[name] = calibrate(name, protocol, args.studies, name == WHOLE_TABLE)
    sizes = {"studies": args.studies, "draws": args.draws, "level": protocol["bootstrap"]["level"]}
    result = {"format": 1, **sizes, "metrics": summary(worlds), "worlds": worlds}
    args.out.write_text(json.dumps(result, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main()
