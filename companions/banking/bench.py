"""Time the samples of one task beside transformers' `generate`, with the same weights and dtype.

Both sides draw the same number of tokens with the think settings, and no row stops early.
"""

import json
import random
import sys
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from qwen_lesion import qwen3
from qwen_lesion.companions.banking import prompts, sampling, tasks
from qwen_lesion.companions.banking.network import Network
from qwen_lesion.companions.banking.settings import SMOKE
from qwen_lesion.runner import console, machine
from qwen_lesion.tools import reference
from qwen_lesion.tools.bench.workloads import timed


def main(argv: Sequence[str] | None = None) -> int:
    parser = console.Parser(prog=f"python -m {__package__}.bench", description=__doc__)
    add = parser.add_argument
    add("--model", metavar="ID_OR_DIR", default=SMOKE.model, help="(%(default)s)")
    add("--samples", metavar="N", type=console.positive, default=16, help="(%(default)s)")
    add("--tokens", metavar="N", type=console.positive, default=128, help="a sample (%(default)s)")
    add("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
    args = parser.parse_args(argv)
    on, folder = machine.device(args.device), qwen3.locate(args.model)
    dtype = getattr(torch, machine.best_dtype(on))
    network, other = Network.load(folder, on, dtype), reference.load(folder, on, dtype)
    question = prompts.question(tasks.schedule([1], [], ())[0][0])
    shown = prompts.Prompts.load(folder)
    ids = shown.opening(prompts.SOLVER, question, think=True)

    def ours(tokens: int) -> None:
        rows = [sampling.Row(ids, random.Random(seed)) for seed in range(args.samples)]
        sampling.decode(network, rows, sampling.THINK, tokens, ())

    def theirs(tokens: int) -> None:
        settings: Any = transformers.GenerationConfig
        config = settings(
            do_sample=True,
            top_k=sampling.TOP_K,
            **sampling.THINK._asdict(),
            num_return_sequences=args.samples,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            pad_token_id=0,
        )
        other.generate(**reference.padded(other, [ids]), generation_config=config)

    for side in (ours, theirs):
        side(2)  # to warm up
    seconds, baseline = (
        timed(on, lambda: ours(args.tokens))[1],
        timed(on, lambda: theirs(args.tokens))[1],
    )
    found = {"seconds": seconds, "transformers_seconds": baseline, "speedup": baseline / seconds}
    about = {"dtype": str(dtype), "threads": torch.get_num_threads(), "prompt_tokens": len(ids)}
    print(json.dumps(about | {name: round(value, 2) for name, value in found.items()}))
    return console.DONE


if __name__ == "__main__":
    sys.exit(console.guarded(main))
