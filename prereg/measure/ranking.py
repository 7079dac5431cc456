"""Means and rankings for every split, from one pass over dev (S18-S20)."""

import time
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from qwen_lesion import lesion
from qwen_lesion.fixtures import TASKS
from qwen_lesion.prereg import FORMAT, Json, Refusal
from qwen_lesion.prereg.decide.study import Study
from qwen_lesion.prereg.design import prompts
from qwen_lesion.prereg.design.protocol import off_target
from qwen_lesion.readout import Reader
from qwen_lesion.runner import console, journal

SAVE_SECONDS = 30


def rank(study: Study, reader: Reader, folder: Path) -> tuple[Json, Tensor]:
    """The rankings, and the means [splits + 1, *site table], the last over all of dev."""
    protocol, config = study.protocol, study.config
    sums = {
        task: survey(study, reader, task, folder / f"sums-{task}.safetensors") for task in TASKS
    }
    means = lesion.means(sums)
    by_task = {task: lesion.contributions(config, sums[task], means) for task in TASKS}

    def ranking(family: str, split: int) -> Json:
        own = {task: by_task[task][family][split] for task in TASKS}
        others = [own[task] for task in off_target(protocol)]
        eligible, scores = lesion.rank(own[protocol["target"]], others)
        top = eligible[: protocol["grid"][family][-1]]
        found = {
            "eligible": len(eligible),
            "components": top,
            "scores": scores[top].tolist(),
            "target": own[protocol["target"]][top].tolist(),
        }
        return found | (
            {"map": scores.view(config.layers, -1).tolist()} if family == "heads" else {}
        )

    splits = [{f: ranking(f, split) for f in lesion.FAMILIES} for split in range(len(means) - 1)]
    heads, neurons = (splits[0][family]["eligible"] for family in lesion.FAMILIES)
    summary = f"{heads} heads and {neurons} neurons are eligible in the first split"
    return {"summary": summary, "splits": splits}, means.float()


def survey(study: Study, reader: Reader, task: str, checkpoint: Path) -> lesion.Sums:
    """One task's sums. A split's group is the items outside its screen; the last group is all."""
    rule, items = study.protocol["splits"], study.dev.of(task)
    screens = [set(study.dev.subset(rule["screen"], seed).items) for seed in rule["seeds"]]
    groups = torch.tensor([[item not in screen for item in items] for screen in [*screens, set()]])
    resume = None
    if checkpoint.exists():
        stored = load_tensors(checkpoint.read_bytes(), checkpoint)
        done = int(stored.pop("done"))
        resume = done, lesion.Sums(**{k: v.to(reader.model.device) for k, v in stored.items()})
    questions = [prompts.answer_question(task, item.problem) for item in items]
    answers, frame = [item.accepted[0] for item in items], prompts.answer_frame(study.protocol)
    steps, saved_at = (
        lesion.survey(reader, questions, answers, frame, groups, resume),
        time.monotonic(),
    )
    with console.progress(task, total=len(items)) as bar:
        for done, sums in console.whole_steps(steps):
            bar.update(done - bar.n)
            if done == len(items) or time.monotonic() - saved_at > SAVE_SECONDS:
                journal.write(checkpoint, dump_tensors(vars(sums) | {"done": torch.tensor(done)}))
                saved_at = time.monotonic()
    stored = load_tensors(checkpoint.read_bytes(), checkpoint)
    return lesion.Sums(**{name: value for name, value in stored.items() if name != "done"})


def dump_tensors(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(tensors, {"format": str(FORMAT)})


def load_tensors(data: bytes, source: object) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(data)
    except SafetensorError:
        raise Refusal(
            f"{source} is damaged, and nothing was changed: restore it from a copy"
        ) from None
