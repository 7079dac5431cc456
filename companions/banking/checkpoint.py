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
        c, found = self.dense, dict[str, tuple[int, ...]]()
        for index in range(c.layers):
            layer = self.mixer_shapes(index) | {
                "input_layernorm.weight": (c.hidden,),
                "post_attention_layernorm.weight": (c.hidden,),
                "mlp.gate_proj.weight": (c.neurons, c.hidden),
                "mlp.up_proj.weight": (c.neurons, c.hidden),
                "mlp.down_proj.weight": (c.hidden, c.neurons),
            }
            found |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        tables = ["model.embed_tokens.weight"] + ["lm_head.weight"] * (not c.tied)
        found |= dict.fromkeys(tables, (c.vocabulary, c.hidden))
        return found | {"model.norm.weight": (c.hidden,)}

    def mixer_shapes(self, index: int) -> dict[str, tuple[int, ...]]:
        c, n = self.dense, self.linear
        if n and index in n.layers:
            values = n.value_heads * n.value_dim
            mixed = 2 * n.key_heads * n.key_dim + values
            return {
                "linear_attn.in_proj_qkv.weight": (mixed, c.hidden),
                "linear_attn.in_proj_z.weight": (values, c.hidden),
                "linear_attn.in_proj_a.weight": (n.value_heads, c.hidden),
                "linear_attn.in_proj_b.weight": (n.value_heads, c.hidden),
                "linear_attn.conv1d.weight": (mixed, 1, n.kernel),
                "linear_attn.A_log": (n.value_heads,),
                "linear_attn.dt_bias": (n.value_heads,),
                "linear_attn.norm.weight": (n.value_dim,),
                "linear_attn.out_proj.weight": (c.hidden, values),
            }
        queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
        return {
            "self_attn.q_proj.weight": (queries * (2 if n else 1), c.hidden),
            "self_attn.k_proj.weight": (keys, c.hidden),
            "self_attn.v_proj.weight": (keys, c.hidden),
            "self_attn.o_proj.weight": (c.hidden, queries),
            **{f"self_attn.{part}_norm.weight": (c.head_dim,) for part in "qk" * c.qk_norm},
        }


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
