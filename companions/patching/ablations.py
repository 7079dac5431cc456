"""The main, robust and noise runs, and their files."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from qwen_lesion.companions.patching import files, measures, stream
from qwen_lesion.companions.patching.corpus import Document
from qwen_lesion.companions.patching.means import Means
from qwen_lesion.companions.patching.measures import Record
from qwen_lesion.companions.patching.plan import Sample
from qwen_lesion.companions.patching.settings import NOISE_SCALES
from qwen_lesion.qwen3 import Model

# From a sample, its donor's residuals and the means: each condition's vectors [S, hidden]. Those
# whose name starts with add_ are added to the residual, and the others replace it.
Conditions = Callable[[Sample, Tensor, Means], dict[str, Tensor]]


def replacements(sample: Sample, donor: Tensor, means: Means) -> dict[str, Tensor]:
    return {"mean": means.of(sample.token), "resample": donor, "global": means.global_mean}


def noise(sample: Sample, donor: Tensor, means: Means) -> dict[str, Tensor]:
    context = donor - (mean := means.of(sample.token))
    kinds = {
        "context": context,
        "random": measures.direction(context, 1000 * sample.doc + sample.T),
    }
    added = {f"add_{kind}_x{s:g}": s * v for kind, v in kinds.items() for s in NOISE_SCALES}
    return {"mean": mean, "resample": donor} | added


def run(
    model: Model,
    means: Means,
    tests: Sequence[Document],
    samples: Sequence[Sample],
    conditions: Conditions,
    path: Path,
    about: dict[str, str],
    activations: tuple[Path, int] | None = None,
) -> None:
    """Write the metrics; with `activations`, that file too, whole for so many samples."""
    massive, names = means.massive_dims(), list(conditions(samples[0], means.global_mean, means))

    def add(state: dict[str, list[Record]], sample: Sample) -> None:
        *ids, following = tests[sample.doc].ids[: sample.T + 2].tolist()
        donor = stream.last_residual(
            model, tests[sample.donor_doc].ids[: sample.donor_T + 1].tolist()
        )
        vectors = torch.stack(list(conditions(sample, donor, means).values()))
        keep = vectors.new_tensor([name.startswith("add_") for name in names])
        clean, patched = stream.patch(model, ids, keep, vectors)
        found = measures.ablation(clean, patched, means.of(sample.token), donor, massive, following)
        state["metrics"].append(measures.stored(found))
        if activations:
            state["clean"].append({"clean": clean.residual.bfloat16().cpu()})
        if activations and len(state["patched"]) < activations[1]:
            rows = torch.cat(
                [clean.residual.expand(len(names), 1, -1, -1), patched.residual], dim=1
            )
            state["patched"].append({"patched": rows.bfloat16().cpu()})

    state = files.fold(path, samples, {"metrics": [], "clean": [], "patched": []}, add)
    places = {name: [getattr(sample, name) for sample in samples] for name in Sample._fields}
    if activations:
        ids = [torch.tensor(tests[s.doc].ids[: s.T + 2]).long() for s in samples]
        rest = {"ids": ids, "doc": places["doc"], "T": places["T"], "model": about["model"]}
        tensors = measures.columns(state["clean"]) | measures.columns(state["patched"])
        files.save(activations[0], {**tensors, **rest, "ablations": names})
    labels = {"ablations": names, "massive_dims": massive.cpu()}
    files.finish(path, {**measures.columns(state["metrics"]), **places, **labels, **about})
