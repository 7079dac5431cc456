"""Reading Qwen3.5's text model, dense Qwen3 or SmolLM2 as a config and named tensors."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qwen_lesion import qwen3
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

    @classmethod
    def read(cls, folder: Path) -> "Config":
        outer = qwen3.read_json(folder / "config.json")
        if outer.get("model_type") not in ("qwen3_5", "qwen3_5_text"):
            dense = qwen3.Config.read(folder)
            return cls(dense, dense.head_dim, None)
        raw = outer | outer.get("text_config", {})
        dense = qwen3.Config.parse(raw | {"model_type": "qwen3"})
        try:
            kinds = enumerate(raw["layer_types"])
            linear = Linear(
                frozenset(index for index, kind in kinds if kind == "linear_attention"),
                *(raw[f"linear_num_{part}_heads"] for part in ("key", "value")),
                *(raw[f"linear_{part}_dim"] for part in ("key_head", "value_head", "conv_kernel")),
            )
            share = raw["rope_parameters"]["partial_rotary_factor"]
        except KeyError as error:
            raise ModelError(f"the model's config.json lacks {error}") from None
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
    shapes, weights = config.shapes(), {}
    skipped = ("model.visual.", "mtp.", *["lm_head."] * config.dense.tied)
    for path in qwen3.weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                for stored in (name for name in list(file.keys()) if not name.startswith(skipped)):
                    name, tensor = stored.replace(".language_model.", "."), file.get_tensor(stored)
                    if tensor.shape != shapes.get(name):
                        raise ModelError(f"tensor {stored} does not fit the model's config.json")
                    exact = name.endswith(("A_log", "dt_bias"))  # they are used in float32
                    weights[name] = tensor.to(device, torch.float32 if exact else dtype, copy=True)
        except (OSError, SafetensorError) as error:
            raise ModelError(f"{path} is missing or damaged: fetch it again ({error})") from None
    if missing := shapes.keys() - weights.keys():
        raise ModelError(f"the checkpoint lacks the tensor {min(missing)}")
    return weights
