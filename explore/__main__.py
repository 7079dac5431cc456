"""Look inside a run: dose and response, which skill, other readouts, and every dev item.

It reads dev items only, and all that it finds is exploratory. The same command resumes it.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

from qwen_lesion.runner import starting

with starting():
    from qwen_lesion import lab
    from qwen_lesion.explore import output, page, questions
    from qwen_lesion.report.document import Figure
    from qwen_lesion.runner import console, journal


def arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = console.Parser(prog="python -m explore", description=__doc__)
    add, small, large = parser.add_argument, questions.SMALL.items, questions.LARGE.items
    add("run", metavar="RUN", type=console.path, help="a run's folder")
    add("--out", metavar="DIR", type=console.path, help="a folder of its own (RUN/explore)")
    add(
        "--items",
        metavar="N",
        type=console.positive,
        help=f"a task, in the plots ({small} on a CPU; {large} on a GPU, or for a tiny model)",
    )
    add("--short-csv", action="store_true", help="list the plots' items, and not all of dev")
    add("--model", metavar="ID_OR_DIR", help="a copy of the run's model, if that has moved")
    add("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
    add("--dtype", choices=("auto", "bfloat16", "float32"), help="another than the run's")
    add("--batch-size", metavar="N", type=console.positive, help="changes no number (what fits)")
    return parser.parse_args(argv)


def plotted(found: questions.Findings) -> dict[str, Figure]:
    if not find_spec("matplotlib"):
        return {}
    from qwen_lesion.explore import plots

    return plots.draw(found)


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments(argv)
    run = lab.open_run(
        args.run, model=args.model, device=args.device, dtype=args.dtype, batch_size=args.batch_size
    )
    folder = args.out or args.run / "explore"
    output.require_own(folder, run)
    dev = list(run.dev.values())
    effort = questions.effort(run, args.items)

    output.claim(folder, run)
    with journal.lock(folder):
        run.model.bench = replace(run.model.bench, folder=output.workplace(folder, run))
        if run.same_conditions():
            run.adopt_rows()
        console.say(f"Exploring {args.run} on {effort.items} dev items a task.")
        found = questions.ask(run, effort, console.say)
        output.publish(folder, page.build(found, plotted(found)), page.figures(found))
        console.say(f"The page is {folder / output.PAGE}.")

        # The table comes last, as it may take longest. What the run itself recorded goes in it.
        if not args.short_csv:
            run.adopt_rows()
        listed = found.setting.items if args.short_csv else dev
        answers = run.model.ask(listed, found.listed_lesions)
        output.marked(answers).to_csv(folder / output.ITEMS)
        count = sum(len(own.items) for own in listed)
        console.say(f"The replies to {count} dev items are in {folder / output.ITEMS}.")
    return console.DONE


if __name__ == "__main__":
    sys.exit(console.guarded(main))
