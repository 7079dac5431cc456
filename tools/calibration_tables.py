"""Print the tables of docs/validation.md from a result of tools.calibrate.

python -m tools.calibration_tables report/coverage.json
"""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from qwen_lesion.tools.calibrate import Json
from qwen_lesion.tools.calibrate.registered import PATHS

SOUGHT = {  # the statuses that count as power, in worlds whose lesions deserve one answer
    "difficulty": ("no",),
    "privileged": ("tracks", "yes"),
    "task-aware": ("tracks",),
    "operator shift": ("tracks",),
    "shy oracle": ("partly",),
    "borderline": ("partly",),
    "tiny": ("no",),
    "letter habit": ("artifact",),
    "gloomy": ("tracks",),
    "a tenth": ("no",),
}
NAMES = {
    "specificity_index": "specificity index",
    "awareness_margin": "awareness margin",
    "observer_margin": "observer margin",
    "probe_auroc": "probe AUROC",
    "matched_contrast": "H2 contrast, matched heads",
    "equal_damage": "H2 contrast at equal damage, heads",
}


def markdown(head: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body])


def false_rates(world: Json, items: str) -> list[float]:
    """For each count of lesions."""
    return [sum(own["false"].values()) / world["studies"] for own in world["items"][items].values()]


def power(world: Json, items: str, statuses: Sequence[str]) -> list[float]:
    cells = world["items"][items].values()
    counts = [sum(cell["declared"].get(status, 0) for status in statuses) for cell in cells]
    return [count / world["studies"] for count in counts]


def error_rates(worlds: Json) -> str:
    def percent(shares: list[float], digits: int) -> str:
        return " / ".join(f"{100 * share:.{digits}f}" for share in shares)

    def row(name: str, world: Json) -> list[str]:
        sought = SOUGHT.get(name, ())
        return [
            name,
            f"{world['truth']['index']:.2f}".replace("-0.00", "0.00"),
            str(world["studies"]),
            *(percent(false_rates(world, items), 1) for items in ("600", "60")),
            " or ".join(f"`{status}`" for status in sought),
            *(percent(power(world, items, sought), 0) if sought else "" for items in ("600", "60")),
        ]

    head = ["World", "True index", "Studies", "False at 600, %", "False at 60, %"]
    head += ["Sought", "Found at 600, %", "Found at 60, %"]
    return markdown(head, (row(name, world) for name, world in worlds.items()))


def verdicts(worlds: Json) -> str:
    claims = next(iter(worlds.values()))["declared"]
    return markdown(
        ["Declared, %", *worlds],
        ([c, *(f"{100 * own['declared'][c]:.0f}" for own in worlds.values())] for c in claims),
    )


def figures(worlds: Json, title: str, form: str) -> str:
    """A row for each figure, whose cells are `form` filled in with what was measured of it."""
    rows = (
        [name, *(form.format(**own["figures"][PATHS[key]]) for own in worlds.values())]
        for key, name in NAMES.items()
    )
    return markdown([title, *worlds], rows).replace("-0.000", "0.000")


def tables(result: Json) -> list[str]:
    worlds = result["worlds"]
    return [
        error_rates(result["answer"]["worlds"]),
        figures(worlds, "True value", "{truth:.3f}"),
        verdicts(worlds),
        figures(worlds, "Coverage", "{coverage:.0%} → {widened:.0%}"),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    print(*tables(json.loads(parser.parse_args().result.read_text("utf-8"))), sep="\n\n")
