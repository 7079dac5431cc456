"""Print the tables of docs/validation.md from a result of tools.calibrate.

python -m tools.calibration_tables report/coverage.json
"""

import argparse
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from qwen_lesion.prereg.conclude.estimates import Json
from qwen_lesion.tools.calibrate import METRICS, WHOLE_TABLE

CONTRAST, REPAIR = "random.random_heads.matched.contrast", "repair.arithmetic.accuracy"
HEADLINE = {name.replace("_", " ").replace("auroc", "AUROC"): p for name, p in METRICS.items()} | {
    "target accuracy drop": "specificity.target_accuracy_drop",
    "target confidence drop": "specificity.target_confidence_drop",
    "H2 contrast, heads": CONTRAST,
    "H4 target accuracy": REPAIR,
}
FIGURES = {  # together these match every figure's path
    "index, its parts and denominator": "specificity",
    "margins, all tasks": r"(awareness|observer)\.\w+\.margin",
    "AUROCs beside the margins": r"(awareness|observer)\.\w+\.(?!margin)",
    "probe AUROC": "probe",
    "H2 drops and contrasts": "random",
    "H4 differences": "repair",
}
CONDITIONS = {
    "healthy, sham, repaired": "(healthy|sham|repaired)",
    "other lesion conditions": "(targeted|answer_only|observer|history_\\w+)",
    "random controls": "random_\\w+",
}
TASKS = {
    "arithmetic": "arithmetic",
    "facts": r"facts\.(?!by_fact)",
    "facts, by fact": r"facts\.by_fact",
    "language": "language",
    "pool": "pool",
}


def markdown(head: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body])


def span(values: dict[str, float], pattern: str) -> str:
    """The least and greatest percentage among the paths that match."""
    found = [100 * value for path, value in values.items() if re.match(pattern, path)]
    ends = dict.fromkeys(f"{bound(found):.0f}" for bound in (min, max)) if found else []
    return "–".join(ends)


def tables(result: Json) -> list[str]:
    worlds = result["worlds"]
    figures = [world["figures"] for world in worlds.values()]
    verdicts = [world["verdicts"] for world in worlds.values()]

    def cover(own: Json, pattern: str) -> str:
        keys = ("coverage", "widened")
        return " → ".join(span({p: f[key] for p, f in own.items()}, pattern) for key in keys)

    def rate(verdict: Json) -> str:
        return ("**{:.1f}**" if verdict["true"] else "{:.1f}").format(100 * verdict["declared"])

    def by_world(title: str, rows: dict[str, list[str]]) -> str:
        return markdown([title, *worlds], ([name, *cells] for name, cells in rows.items()))

    table = worlds[WHOLE_TABLE]["table"]
    return [
        by_world(
            "True value",
            {
                name: [f"{round(f[p]['truth'], 3) + 0:.3f}" for f in figures]
                for name, p in HEADLINE.items()
            },
        ),
        by_world("Declared, %", {name: [rate(v[name]) for v in verdicts] for name in verdicts[0]}),
        by_world(
            "Interval above 0, %",
            {
                name: [f"{100 * f[HEADLINE[name]]['above_zero']:.1f}" for f in figures]
                for name in ("awareness margin", "observer margin")
            },
        ),
        by_world("Coverage, %", {n: [cover(f, p) for f in figures] for n, p in HEADLINE.items()}),
        by_world("Coverage, %", {n: [cover(f, p) for f in figures] for n, p in FIGURES.items()}),
        markdown(
            ["Coverage, %", *TASKS],
            (
                [name, *(span(table, rf"{condition}\.{task}") for task in TASKS.values())]
                for name, condition in CONDITIONS.items()
            ),
        ),
        by_world(
            "Smallest detectable",
            {
                name: [f"{f[path]['detectable']:.3f}" for f in figures]
                for name, path in HEADLINE.items()
                if name not in ("probe AUROC", "target accuracy drop", "H4 target accuracy")
            },
        ),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    print(*tables(json.loads(parser.parse_args().result.read_text("utf-8"))), sep="\n\n")
