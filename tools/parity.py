"""Check a real checkpoint's prompt ids and logits against transformers, before paying for a GPU.

Exit status: 0 they agree, 1 they do not, 2 refused.
"""

import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Any
from unittest import mock

import torch
import transformers

from qwen_lesion import fixtures, qwen3, readout
from qwen_lesion.models.chat import FORMATS
from qwen_lesion.prereg import prompts, protocol
from qwen_lesion.runner import console, machine
from qwen_lesion.tools import reference
from qwen_lesion.tools.bench import workloads

# Of the root mean square difference, over that of the logits. bfloat16 keeps 8 bits a number, and
# two right implementations that sum in different orders drift apart by a few per cent.
TOLERANCE = {"float32": 1e-4, "bfloat16": 0.1}


def conversations() -> list[tuple[readout.Frame, str]]:
    """An item of each task in every kind of prompt that the study writes."""
    study = protocol.load("quick")
    items = [fixtures.draw(t, fixtures.mix(t, 2), 0, "parity")[0] for t in fixtures.TASKS]
    history = workloads.right_history(study, items)
    cases = []
    for item in items:
        for frame in (readout.Frame(), prompts.answer_frame(study)):
            cases.append((frame, item.question))
        for number in prompts.formats(study):
            for past, expert in [("", False), (history, False), ("", True)]:
                frame = prompts.confidence_frame(study, number, past, expert)
                cases.append((frame, prompts.confidence_question(study, item.problem, expert)))
    return cases


def template_ids(
    tokenizer: Any, chat: readout.Chat, frame: readout.Frame, question: str
) -> list[int]:
    """transformers' ids for the same turns, on the same date."""
    turns = [{"role": role, "content": content} for role, content in chat.messages(frame, question)]
    options = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.fromisoformat(chat.date)
        return list(tokenizer.apply_chat_template(turns, **options))


def prompt_ids(chat: readout.Chat, frame: readout.Frame, question: str) -> list[int]:
    """As the study reads them."""
    prefix, [rest] = chat.prompts(frame, [question])
    return prefix + rest


def main(argv: Sequence[str] | None = None) -> int:
    parser = console.Parser(prog="python -m tools.parity", description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
    parser.add_argument("--dtype", choices=TOLERANCE, default="float32", help="(%(default)s)")
    parser.add_argument("--revision", help="of a hub id (its newest)")
    parser.add_argument("--chat", choices=FORMATS, help="for a model with no template")
    parser.add_argument(
        "--samples", type=int, default=3, help="prompts whose logits to compare (3)"
    )
    args = parser.parse_args(argv)
    on, dtype = machine.device(args.device), getattr(torch, args.dtype)
    folder = qwen3.locate(args.model, args.revision, weights=False)
    qwen3.Config.read(folder)  # refuse before the long download
    chat = readout.Chat.load(folder, args.chat)
    folder = qwen3.locate(args.model, args.revision)

    tokenizer, cases = transformers.AutoTokenizer.from_pretrained(folder), conversations()
    ours = [prompt_ids(chat, *case) for case in cases]
    wrong = 0
    if tokenizer.chat_template:
        written = [template_ids(tokenizer, chat, *case) for case in cases]
        wrong = sum(a != b for a, b in zip(ours, written, strict=True))
        print(f"prompts: {wrong} of {len(cases)} differ from the template's ids")
    else:
        print("prompts: not checked, because the model has no chat template")

    # One model at a time is in memory.
    samples = [torch.tensor([ids]) for ids in ours[:: len(ours) // 3 + 1][: max(1, args.samples)]]
    model = qwen3.load(folder, on, dtype)
    c = model.config
    cut = qwen3.Lesion(
        {(1 % c.layers, 1): torch.full((c.head_dim,), 0.1)}, {(c.layers - 1, 1): 1.0}
    )
    conditions = {"healthy": None, "lesioned": cut}
    found = {n: [model.logits(ids, k)[0].cpu() for ids in samples] for n, k in conditions.items()}
    del model
    # An 8B model has 33 GB of weights in float32.
    theirs, errors = reference.load(folder, on, dtype, room=machine.memory(on) // 3), []
    for name, lesion in conditions.items():
        with reference.lesioned(theirs, lesion):
            expected = torch.cat([theirs(ids.to(on)).logits[0].cpu() for ids in samples]).float()
        difference = torch.cat(found[name]) - expected
        errors.append(float((difference.square().mean() / expected.square().mean()).sqrt()))
        print(
            f"{name} logits: relative error {errors[-1]:.1e} (needs ≤ {TOLERANCE[args.dtype]:.0e}),"
            f" largest difference {difference.abs().max():.1e}"
        )
    agree = wrong == 0 and all(error <= TOLERANCE[args.dtype] for error in errors)
    print("They agree." if agree else "They do NOT agree: do not run the study on this model.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(console.guarded(main))
