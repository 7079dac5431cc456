"""Time one sample, patched at every site, beside a loop over sites in transformers with hooks."""

import json
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from qwen_lesion import qwen3
from qwen_lesion.companions.patching import reference, stream
from qwen_lesion.companions.patching.settings import SMOKE_MODEL
from qwen_lesion.runner import console, machine
from qwen_lesion.tools.bench import compare, shapes, workloads


def main(argv: Sequence[str] | None = None) -> int:
    parser = console.Parser(prog=f"python -m {__package__}.bench", description=__doc__)
    add = parser.add_argument
    add("--model", default=SMOKE_MODEL, help=f"an id, a folder, or {', '.join(shapes.SHAPES)}")
    add(
        "--context", metavar="N", type=int, choices=range(2, 4097), default=256, help="tokens (256)"
    )
    add("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
    args = parser.parse_args(argv)
    on = machine.device(args.device)
    if args.model in shapes.SHAPES:
        model = shapes.random_model(shapes.SHAPES[args.model], on, torch.float32)
    else:
        model = qwen3.load(args.model, on)
    other, chance = compare.twin(model), torch.Generator().manual_seed(0)
    *ids, swapped = torch.randint(
        model.config.vocabulary, (args.context + 1,), generator=chance
    ).tolist()
    donor = stream.last_residual(model, [*ids[:-1], swapped])

    def ours() -> Tensor:
        return stream.patch(model, ids, donor.new_zeros(1), donor[None])[1].logits[0]

    def loop(cached: bool) -> Tensor:
        past, logits = None, []
        if cached:
            past = other.model(torch.tensor([ids[:-1]], device=on), use_cache=True).past_key_values
        for site in range(-1, len(donor)):  # -1 is the clean run
            new = ids[-1:] if cached else ids
            logits.append(reference.trace(other, new, site, donor[site].type_as, past).logits)
            if past:
                past.crop(-1)
        return torch.stack(logits[1:])

    def measure(work: Callable[[], Tensor], repeats: int) -> tuple[Tensor, float]:
        runs = [workloads.timed(on, work) for _ in range(repeats)]
        return runs[0][0], statistics.median(seconds for _, seconds in runs)

    logits, seconds = measure(ours, 5)
    found = {"seconds": seconds, "threads": torch.get_num_threads(), "largest_difference": 0.0}
    for name, cached, repeats in (("loop", False, 1), ("cached_loop", True, 3)):
        expected, spent = measure(partial(loop, cached), repeats)
        found |= {f"{name}_seconds": spent, f"speedup_over_{name}": spent / seconds}
        difference = (logits - expected).abs().max().item()
        found["largest_difference"] = max(found["largest_difference"], difference)
    print(json.dumps({name: float(f"{value:.3g}") for name, value in found.items()}))
    return 0 if found["largest_difference"] < 0.01 else 1


if __name__ == "__main__":
    sys.exit(console.guarded(main))
