"""Each token's mean residual at each site, and what is read off that table."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qwen_lesion import readout
from qwen_lesion.companions.patching import files, stream
from qwen_lesion.companions.patching.plan import Counted
from qwen_lesion.companions.patching.settings import FIRST, MASSIVE_DIMS
from qwen_lesion.prereg import Refusal
from qwen_lesion.qwen3 import Model
from qwen_lesion.stats import Array

DOCUMENTS = {"cpu": 2, "cuda": 16}  # in a pass; the means do not depend on it


@dataclass(frozen=True)
class Means:
    token_ids: Tensor  # [K], ascending
    means: Tensor  # [S, K, hidden]
    global_mean: Tensor  # [S, hidden]

    @classmethod
    def load(cls, path: Path, counted: Counted, device: torch.device) -> "Means":
        found = files.load(path)
        if not all(np.array_equal(found[k], getattr(counted, k)) for k in ("token_ids", "counts")):
            raise Refusal(f"{path} was made from other text or counts: give a new --out")
        return cls(*(found[key].to(device) for key in ("token_ids", "means", "global_mean")))

    def of(self, tokens: int | Array) -> Tensor:
        """[S, hidden] for a token, or [S, tokens, hidden]. They must all have a mean."""
        wanted = torch.as_tensor(tokens).to(self.token_ids)
        return self.means[:, torch.searchsorted(self.token_ids, wanted)]

    def massive_dims(self) -> Tensor:
        return self.means.abs().amax((0, 1)).topk(MASSIVE_DIMS).indices


def compute(model: Model, counted: Counted, path: Path, about: dict[str, str]) -> None:
    """Only the kept tokens have a sum of their own; all others share the last row."""
    kept, on, size = len(counted.token_ids), model.device, DOCUMENTS[model.device.type]
    model.known([max(int(ids.max()) for ids in counted.documents)])  # or it has no row
    row_of = np.full(model.config.vocabulary, kept)
    row_of[counted.token_ids] = np.arange(kept)

    def add(state: dict[str, Any], batch: list[Array]) -> None:
        sums = state["sums"] = state["sums"].to(on)
        late = torch.tensor(np.concatenate([np.arange(len(ids)) >= FIRST for ids in batch])).to(on)
        rows = torch.tensor(row_of[np.concatenate(batch)]).to(on)[late]
        for total, x in zip(
            sums, stream.residuals(model, [d.tolist() for d in batch]), strict=True
        ):
            total.index_add_(0, rows, x[late].double())

    # In float32, adding one value half a million times would cost it its second digit.
    zeros = torch.zeros(model.config.layers + 1, kept + 1, model.config.hidden, dtype=torch.float64)
    batches = [counted.documents[i : i + size] for i in range(0, len(counted.documents), size)]
    sums = files.fold(path, batches, {"sums": zeros}, add)["sums"].cpu()
    readout.require_finite(sums)
    counts = torch.tensor(counted.counts)
    found = {
        "token_ids": torch.tensor(counted.token_ids),
        "counts": counts,
        "means": (sums[:, :kept] / counts[:, None]).float(),
        "global_mean": (sums.sum(1) / sum(len(d) - FIRST for d in counted.documents)).float(),
    }
    files.finish(path, found | about)
