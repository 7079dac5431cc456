"""Measure how often the answer is wrong, and print the tables of docs/validation.md."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from qwen_lesion.prereg import protocol as protocols
from qwen_lesion.tools.validate import null, random_lesions, rates

DRAWS = 500  # of the bootstrap in a simulated study


def show(table: Iterator[list[str]]) -> None:
    """As Markdown, each row as soon as it is known."""
    header = next(table)
    for row in header, ["---"] * len(header):
        print(" | ".join(row))
    for row in table:
        print(" | ".join(row), flush=True)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number, 1 or more")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.validate", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, about in {
        "worlds": "the answers that simulated models get",
        "coverage": "how often the answer's intervals hold the true value",
        "power": "how often a protocol's sizes give the right answer",
    }.items():
        simulated = commands.add_parser(name, help=about)
        simulated.add_argument(
            "--studies", type=count, default=100, help="for each setting (default: 100)"
        )
    commands.choices["power"].add_argument("protocol", help="a file, or a shipped one's name")
    real = commands.add_parser("null", help="random lesions of SmolLM2-135M, which it downloads")
    real.add_argument("rows", type=Path, help="a JSON Lines file to write, or to continue")
    args = parser.parse_args(argv)

    if args.command == "null":
        random_lesions.measure(args.rows)
        show(null.table(args.rows))
    elif args.command == "power":
        sized = protocols.load(args.protocol)
        sized["bootstrap"]["draws"] = DRAWS
        show(rates.power_table(args.studies, sized))
    else:
        table = rates.answer_table if args.command == "worlds" else rates.coverage_table
        show(table(args.studies, protocols.resolve({"bootstrap.draws": DRAWS})))


if __name__ == "__main__":
    main()
