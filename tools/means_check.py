"""Is a lesion's harm to ordinary text due to the values that it writes?

The study writes each neuron's mean over chat prompts, at every token. That value can be far from
any that the neuron takes in plain text, above all if it is huge at a sequence's first token. This
measures the top neurons of a study's first split on its dev items, with each of the two changed.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from qwen_lesion import fixtures, lab, lesion
from qwen_lesion.lab.results import open_either
from qwen_lesion.lab.studies import Recorded
from qwen_lesion.prereg import Refusal
from qwen_lesion.runner import console

HUGE = 100  # an activation, where most are below 1


def variants(cut: lab.Cut, text: Tensor) -> dict[str, lab.Cut]:
    """`text` holds a paragraph's activations."""
    first = lesion.coordinates(cut.config, text[0], "neurons")[:, 0]
    others = tuple(own for own in cut.components if abs(first[own[1]]) <= HUGE)
    plain = replace(cut.values, table=text[1:].mean(0))
    return {
        "without first-token neurons": replace(cut, components=others),
        "with means from plain text": replace(cut, values=plain),
    }


def compare(study: Recorded, neurons: int) -> lab.Table:
    *others, last = fixtures.paragraphs()
    if study.study.protocol["fluency"]["paragraphs"] > len(others):
        raise Refusal("this study scores every paragraph, so none is left to take means from")
    cut, bench = study.ranking().cut(neurons=neurons), study.model.bench
    if study.same_conditions():
        study.adopt_rows()
    target = study.dev[study.target]
    healthy = sum(bench.right(target, None))
    rows: list[list[str | float]] = []
    for name, own in variants(cut, bench.activations(bench.reader.chat.passage(last))).items():
        drop = (healthy - sum(bench.right(target, own))) / len(target.items)
        rows.append([name, len(own.components), drop, bench.perplexity_ratio(own)])
    return lab.Table(["lesion", "neurons", "target_drop", "perplexity_ratio"], rows)


def main(argv: Sequence[str] | None = None) -> int:
    parser = console.Parser(description=__doc__)
    parser.add_argument("folder", type=console.path, help="a run's, or a published result's")
    parser.add_argument("neurons", type=console.positive, help="how many to cut")
    parser.add_argument("--device", help="as in run.py")
    args = parser.parse_args(argv)
    try:
        table = compare(open_either(args.folder, device=args.device), args.neurons)
    except ValueError as error:  # the library's word for a wrong argument
        raise Refusal(str(error)) from None
    console.say(*table.to_text().splitlines())
    return console.DONE


if __name__ == "__main__":
    sys.exit(console.guarded(main))
