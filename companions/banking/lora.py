"""LoRA, and its files in peft's layout."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_lesion.prereg import stored
from qwen_lesion.runner import journal
from qwen_lesion.runner.tensors import load

RANK, ALPHA, DROPOUT = 32, 64, 0.05
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
WEIGHTS = "adapter_model.safetensors"


@dataclass(frozen=True)
class Adapter:
    """Its tensors are float32, whatever the model's are, and have peft's names."""

    tensors: dict[str, Tensor]
    dropout: float = 0.0

    @classmethod
    def start(cls, weights: Mapping[str, Tensor]) -> "Adapter":
        """One to train, which changes nothing yet: A is as in a new linear layer, and B is 0."""
        tensors = {}
        for name, weight in sorted(weights.items()):
            if (module := name.removesuffix(".weight")).rpartition(".")[2] in TARGETS:
                (rows, columns), on = weight.shape, weight.device
                tensors[key(module, "A")] = ((2 * torch.rand(RANK, columns) - 1) / columns**0.5).to(
                    on
                )
                tensors[key(module, "B")] = torch.zeros(rows, RANK, device=on)
        return cls({name: tensor.requires_grad_() for name, tensor in tensors.items()}, DROPOUT)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> "Adapter":
        tensors = load((folder / WEIGHTS).read_bytes(), folder / WEIGHTS)
        return cls({name: tensor.to(device) for name, tensor in tensors.items()})

    def add(self, module: str, x: Tensor, out: Tensor) -> Tensor:
        if key(module, "A") not in self.tensors:
            return out
        x = thinned(x.float(), self.dropout) if self.dropout else x.float()
        low = F.linear(x, self.tensors[key(module, "A")]) * (ALPHA / RANK / (1 - self.dropout))
        return (out + F.linear(low, self.tensors[key(module, "B")])).to(out.dtype)

    def save(self, folder: Path, base: str) -> None:
        """The weights go last, so they mark a finished adapter."""
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": RANK,
            "lora_alpha": ALPHA,
            "lora_dropout": DROPOUT,
            "bias": "none",
            "target_modules": TARGETS,
        }
        journal.write(folder / "adapter_config.json", stored.pretty(config))
        tensors = {name: tensor.detach().cpu() for name, tensor in self.tensors.items()}
        journal.write(folder / WEIGHTS, safetensors.torch.save(tensors, {"format": "pt"}))


def thinned(x: Tensor, share: float) -> Tensor:
    """Dropout without its rescaling. Draws are slow on a CPU, so each one serves four values."""
    draws = x.new_empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    chance = draws.view(torch.int16)[: x.numel()].view(x.shape)
    return x * chance.float().ge_(2**16 * (share - 0.5))


def is_zero(folder: Path) -> bool:
    """Whether there is an adapter that changes nothing, as one does before it is trained."""
    if not (folder / WEIGHTS).exists():
        return False
    tensors = Adapter.load(folder, torch.device("cpu")).tensors
    return not any(tensor.any() for name, tensor in tensors.items() if ".lora_B." in name)


def key(module: str, part: str) -> str:
    return f"base_model.model.{module}.lora_{part}.weight"
