"""Overwrite the last position's residual at one site, and measure what later layers leave of it.

With no --model it is the published study, which needs a GPU. `analyze DIR` only summarises and
plots. The same command resumes. Exit status: 0 done, 2 refused.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qwen_lesion.runner import starting

with starting():
    from qwen_lesion.companions import options
    from qwen_lesion.companions.patching import analysis, corpus, settings, stages
    from qwen_lesion.companions.patching.settings import STAGES, Settings
    from qwen_lesion.prereg import Refusal
    from qwen_lesion.runner import console, journal, machine


def sample_name(text: str) -> tuple[str, int, int]:
    if not (found := re.fullmatch(r"(.+):([0-9]+):([0-9]+)", text.strip(" ,"))):
        raise argparse.ArgumentTypeError("needs SIZE:DOC:T, such as 8B:1234:300")
    return found[1], int(found[2]), int(found[3])


def analyze(argv: Sequence[str]) -> None:
    parser = console.Parser(prog=f"python -m {__package__} analyze")
    add = parser.add_argument
    add("folder", type=console.path, help="a run's, or the published files")
    add(
        "--out",
        metavar="DIR",
        type=console.path,
        help="for the summaries and plots (the same folder)",
    )
    add("--drop", metavar="SIZE:DOC:T", type=sample_name, nargs="+", default=[], help="samples")
    args = parser.parse_args(argv)
    analysis.analyse(args.folder, args.out or args.folder, args.drop)


def run(argv: Sequence[str]) -> None:
    parser = console.Parser(prog=f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add("--model", metavar="ID_OR_DIR", nargs="+", help="of the families in docs/models.md")
    add("--out", metavar="DIR", type=console.path, help="(runs/patching, or runs/patching-smoke)")
    add("--corpus", help="fineweb (default), sotu, a .parquet or .jsonl file, or a folder of .txt")
    add("--topics", metavar="FILE", help="to steer with (published, or sotu for that corpus)")
    add("--stages", nargs="+", choices=STAGES, help="(all, for a model that you name)")
    add("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
    add("--smoke", action="store_true", help="every stage at tiny counts, on SmolLM2-135M and sotu")
    options.declare(parser, Settings)
    args = parser.parse_args(argv)

    device = machine.device(args.device)
    names = args.model or [settings.SMOKE_MODEL] * args.smoke
    if not (names or args.device or device.type == "cuda"):
        raise Refusal("the published study needs a GPU: try --smoke, or name a --model")
    models = dict.fromkeys(names, STAGES) or settings.PUBLISHED
    chosen = replace(settings.SMOKE if args.smoke else Settings(), **options.given(args, Settings))
    if chosen.length < settings.FIRST + 2:
        raise Refusal(f"--length must be at least {settings.FIRST + 2}")
    if chosen.means_dtype == "auto":
        chosen = replace(chosen, means_dtype=machine.best_dtype(device))
    source = args.corpus or ("sotu" if args.smoke else "fineweb")
    topics = settings.read_topics(args.topics or ("sotu" if source == "sotu" else "published"))
    text, out = (
        corpus.open_corpus(source),
        args.out or Path("runs/patching" + "-smoke" * args.smoke),
    )

    runs = [
        stages.prepare(name, args.stages or own, text, chosen, topics, out, device)
        for name, own in models.items()
    ]
    if len({each.size for each in runs}) < len(runs):
        raise Refusal("two of these models would share their file names: give each its own --out")
    out.mkdir(parents=True, exist_ok=True)
    with journal.lock(out):
        for each in runs:
            stages.perform(each)
        analysis.analyse(out, out)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["analyze"]:
        analyze(words[1:])
    else:
        run(words)
    return console.DONE


if __name__ == "__main__":
    sys.exit(console.guarded(main))
