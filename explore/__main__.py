"""Look inside a run: how the effect of its lesion grows, other skills, and other ways of asking.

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
    from qwen_lesion.explore import output, page, questions, told
    from qwen_lesion.lab.readouts import FORMATS
    from qwen_lesion.lab.results import open_either
    from qwen_lesion.report.document import Figure
    from qwen_lesion.report.page import render
    from qwen_lesion.runner import console, journal


def arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = console.Parser(prog="python -m explore", description=__doc__)
    add, small, large = parser.add_argument, questions.SMALL.items, questions.LARGE.items
    add(
        "run", metavar="RUN", type=console.path, help="the folder of a run or of a published result"
    )
    add("--out", metavar="DIR", type=console.path, help="where to write (default: RUN/explore)")
    add(
        "--items",
        metavar="N",
        type=console.positive,
        help=f"items of each task in the plots (default: {small}, or {large} on a GPU)",
    )
    add(
        "--format",
        choices=FORMATS,
        default="system",
        help="what the model is shown beside the two yes/no questions (default: a system line)",
    )
    add(
        "--plots",
        choices=("svg", "pdf"),
        action="append",
        default=[],
        help="save the plots in this file type as well as in PNG; it can be given twice",
    )
    add("--short-csv", action="store_true", help="list only the plots' items in items.csv")
    add("--model", metavar="ID_OR_DIR", help="a copy of the run's model, if that has moved")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--dtype", choices=("auto", "bfloat16", "float32"), help="default: the run's")
    add(
        "--batch-size",
        metavar="N",
        type=console.positive,
        help="prompts at a time, which changes no result (default: as many as fit)",
    )
    return parser.parse_args(argv)


def plotted(
    found: questions.Findings, kinds: Sequence[str]
) -> tuple[dict[str, Figure], dict[str, bytes]]:
    """The plots for the page, and their files by name."""
    if not find_spec("matplotlib"):
        return {}, {}
    from qwen_lesion.explore import plots

    return plots.draw(found, kinds)


def publish(found: questions.Findings, kinds: Sequence[str], out: output.Output) -> None:
    plots, files = plotted(found, kinds)
    files[output.FIGURES] = output.marked(page.figures(found))
    files[output.TOLD] = output.marked(told.table(found.told))
    files[output.PAGE] = render(page.build(found, plots)).encode()
    paths = {name: out.write(name, data) for name, data in files.items()}
    out.keep_only(paths.values())
    console.say(f"The page is {paths[output.PAGE]}.")


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments(argv)
    if args.plots and not find_spec("matplotlib"):
        raise lab.Refusal('--plots needs matplotlib: pip install "qwen-lesion[plots]"')
    run = open_either(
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
        console.say(f"Exploring {args.run} on {effort.items} dev items of each task.")
        found = questions.ask(questions.Setting(run, effort, args.format), console.say)
        out = output.Output(folder)
        publish(found, args.plots, out)

        # The table comes last, as it may take longest. What the run itself recorded goes in it.
        if not args.short_csv:
            run.adopt_rows()
        listed = found.setting.items if args.short_csv else dev
        answers = run.model.ask(listed, found.listed_lesions)
        path = out.write(output.ITEMS, output.marked(answers))
        count = sum(len(own.items) for own in listed)
        console.say(f"The replies to {count} dev items are in {path}.")
    return console.DONE


if __name__ == "__main__":
    sys.exit(console.guarded(main))
