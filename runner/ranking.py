"""Means and rankings for every split, from one pass over dev (S18-S20). It needs the weights."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from qwen_lesion import lesion
from qwen_lesion.prereg import Record, Refusal, prompts
from qwen_lesion.prereg.rows import FAMILIES, Family, LesionSpec
from qwen_lesion.prereg.stored import sha256
from qwen_lesion.prereg.study import Study
from qwen_lesion.qwen3 import Config
from qwen_lesion.readout import Reader
from qwen_lesion.runner import console, journal, tensors

Progress = tuple[int, lesion.Sums]  # the items done, and their sums
Survey = Callable[[Progress | None], Iterator[Progress]]  # from the start, or from part way
SUM_SECONDS = 30  # the most work that a kill loses


def rank(study: Study, reader: Reader, folder: Path) -> tuple[Record, bytes]:
    """The rankings, and the stored means [splits + 1, *site table], the last over all of dev."""
    protocol, config = study.protocol, reader.model.config
    stem = folder / f"sums-{study.source.device[:12]}"  # S61: no other device goes on from these
    finish = partial(finish_survey, stem, len(study.target), reader.model.device)
    sums = {task: finish(task, partial(survey, study, reader, task)) for task in study.plan.tasks}
    means = lesion.means(sums)
    by_task = {task: lesion.contributions(config, own, means) for task, own in sums.items()}

    def ranking(family: Family, split: int) -> Record:
        target = by_task[protocol["target"]][family][split]
        others = [by_task[task][family][split] for task in protocol["off_target"]]
        eligible, scores = lesion.rank(target, others)
        top = eligible[: protocol["grid"][family][-1]]
        found: Record = {"eligible": len(eligible), "components": top}
        found |= {"scores": scores[top].tolist(), "target": target[top].tolist()}
        if family == "heads":
            found["map"] = scores.view(config.layers, -1).tolist()
        return found

    splits = [{f: ranking(f, split) for f in FAMILIES} for split in range(len(means) - 1)]
    heads, neurons = (splits[0][family]["eligible"] for family in FAMILIES)
    summary = f"{heads} heads and {neurons} neurons are eligible in the first split"
    stored = tensors.dump({"means": means.float()})
    return {"summary": summary, "splits": splits, "means_sha256": sha256(stored)}, stored


def survey(study: Study, reader: Reader, task: str, resume: Progress | None) -> Iterator[Progress]:
    """S18: a split's group is the items outside its screen, and the last group is all of them."""
    rule, items = study.protocol["splits"], study.dev.of(task)
    screens = [set(study.dev.subset(rule["screen"], seed).items) for seed in rule["seeds"]]
    groups = torch.tensor([[item not in screen for item in items] for screen in [*screens, set()]])
    questions, answers = [item.question for item in items], [item.accepted[0] for item in items]
    frame = prompts.answer_frame(study.protocol)
    return lesion.survey(reader, questions, answers, frame, groups, resume)


def finish_survey(
    stem: Path, items: int, device: torch.device, task: str, survey: Survey
) -> lesion.Sums:
    """Run a survey of `items` to its end, from wherever the last one got to."""
    checkpoint = Path(f"{stem}-{task}.safetensors")

    def restore(on: torch.device | str) -> Progress:
        stored = tensors.load(checkpoint.read_bytes(), checkpoint)
        done = int(stored.pop("done"))
        return done, lesion.Sums(**{name: value.to(on) for name, value in stored.items()})

    try:
        steps, saved_at = survey(restore(device)), time.monotonic()
    except (FileNotFoundError, Refusal):
        steps, saved_at = survey(None), time.monotonic()
    with console.progress(task, total=items) as bar:
        for done, sums in console.whole_steps(steps):
            bar.update(done - bar.n)
            if done == items or time.monotonic() - saved_at > SUM_SECONDS:
                journal.write(checkpoint, tensors.dump(vars(sums) | {"done": torch.tensor(done)}))
                saved_at = time.monotonic()
    return restore("cpu")[1]


def needed(study: Study) -> tuple[Tensor, Tensor]:
    """An empty table of means, and the places in it that a frozen lesion or control reads (S19)."""
    config, groups = Config(**study.shape), len(study.protocol["splits"]["seeds"]) + 1
    table = torch.full((groups, config.layers, lesion.width(config)), torch.nan).float()
    places = torch.arange(table.numel()).view(table.shape)
    controls = [LesionSpec.parse(own["cut"]) for own in study.results["controls"]["controls"]]
    read = [
        lesion.coordinates(config, places[cut.means], cut.family)[list(cut.components)].flatten()
        for cut in study.lesions + study.second + controls
    ]
    return table, torch.cat(read).unique()


def pack_means(study: Study, means: Tensor) -> bytes:
    index = needed(study)[1]
    return tensors.dump({"index": index, "value": means.take(index)})


def unpack_means(study: Study, data: bytes) -> Tensor:
    """A bundle's table of means, with NaN wherever no frozen lesion reads it."""
    (table, index), stored = needed(study), tensors.load(data, "the bundle")
    if not torch.equal(stored["index"], index):
        raise Refusal("the bundle's means are not those of its lesions")
    return table.put_(index, stored["value"])
