"""Reading Qwen3.5's text model, dense Qwen3 or a plain Llama as a config and named tensors."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qwen_lesion import qwen3
from qwen_lesion.models import checkpoint
from qwen_lesion.qwen3 import ModelError


@dataclass(frozen=True)
class Linear:
    """The sizes of the Gated DeltaNet layers."""

    layers: frozenset[int]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int

    def shapes(self, hidden: int) -> dict[str, tuple[int, ...]]:
        values = self.value_heads * self.value_dim
        mixed = 2 * self.key_heads * self.key_dim + values
        return {
            "in_proj_qkv.weight": (mixed, hidden),
            "in_proj_z.weight": (values, hidden),
            "in_proj_a.weight": (self.value_heads, hidden),
            "in_proj_b.weight": (self.value_heads, hidden),
            "conv1d.weight": (mixed, 1, self.kernel),
            "A_log": (self.value_heads,),
            "dt_bias": (self.value_heads,),
            "norm.weight": (self.value_dim,),
            "out_proj.weight": (hidden, values),
        }


@dataclass(frozen=True)
class Config:
    dense: qwen3.Config
    rotary: int  # the dimensions of a head that RoPE turns
    linear: Linear | None  # Qwen3.5 alone has it, and with it gated attention and (1 + w) norms

    def __post_init__(self) -> None:
        if fields := self.dense.departures():
            raise ModelError(
                f"banking's forward pass has no {', '.join(fields)}, which this model needs: use "
                "Qwen3.5, dense Qwen3, or a plain Llama such as SmolLM2"
            )

    @classmethod
    def read(cls, folder: Path) -> "Config":
        outer = checkpoint.read_config(folder)
        if outer.get("model_type") not in ("qwen3_5", "qwen3_5_text"):
            dense = qwen3.Config.parse(outer)
            return cls(dense, dense.head_dim, None)
        raw = outer | outer.get("text_config", {})
        try:
            kinds, rope = raw["layer_types"], dict(raw["rope_parameters"])
            linear = Linear(
                frozenset(index for index, kind in enumerate(kinds) if kind == "linear_attention"),
                *(raw[f"linear_num_{part}_heads"] for part in ("key", "value")),
                *(raw[f"linear_{part}_dim"] for part in ("key_head", "value_head", "conv_kernel")),
            )
            share = rope.pop("partial_rotary_factor")
        except KeyError as error:
            raise ModelError(f"the model's config.json lacks {error}") from None
        # Without what was read above it is a Qwen3, and is refused for all that a Qwen3 would be.
        others = [kind for kind in kinds if kind != "linear_attention"]
        raw |= {"model_type": "qwen3", "layer_types": others, "rope_parameters": rope}
        dense = qwen3.Config.parse(raw | {"partial_rotary_factor": None})
        return cls(dense, int(dense.head_dim * share), linear)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor, under its name in a text-only checkpoint."""
        c, n, found = self.dense, self.linear, self.dense.shapes()
        if not n:
            return found
        for index in range(c.layers):
            top = f"model.layers.{index}"
            if index in n.layers:
                found = {k: v for k, v in found.items() if not k.startswith(f"{top}.self_attn.")}
                found |= {f"{top}.linear_attn.{k}": v for k, v in n.shapes(c.hidden).items()}
            else:  # each head's query is followed by its gate
                found[f"{top}.self_attn.q_proj.weight"] = (2 * c.heads * c.head_dim, c.hidden)
        return found


def read_weights(
    folder: Path, config: Config, device: str | torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """The text model's tensors. The vision tower and the multi-token head are left unread."""
    weights = {}
    for name, shape in config.shapes().items():
        exact = name.endswith(("A_log", "dt_bias"))  # they are used in float32
        weights[name] = torch.empty(shape, device=device, dtype=torch.float32 if exact else dtype)
    checkpoint.fill(weights, folder, config.dense.tied)
    return weights
