"""A trainable Qwen3 on padded batches, in which every row can have a lesion of its own."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from qwen_lesion import qwen3
from qwen_lesion.readout import Chat


class Cuts(NamedTuple):
    """One lesion a row, over the site table of lesion.py: [layers, heads × head_dim + neurons]."""

    mask: Tensor  # [rows, *site table]: True where a coordinate is overwritten
    means: Tensor  # [*site table]

    def take(self, rows: slice) -> "Cuts":
        return Cuts(self.mask[rows], self.means)


class Layer(nn.Module):
    """Its weights are named and stacked as in qwen3.Layer."""

    def __init__(self, c: qwen3.Config) -> None:
        super().__init__()
        self.input_layernorm = nn.Parameter(torch.ones(c.hidden))
        self.qkv_proj = matrix((c.heads + 2 * c.kv_heads) * c.head_dim, c.hidden)
        self.q_norm = nn.Parameter(torch.ones(c.head_dim))
        self.k_norm = nn.Parameter(torch.ones(c.head_dim))
        self.o_proj = matrix(c.hidden, c.heads * c.head_dim, gain=0.1)
        self.post_attention_layernorm = nn.Parameter(torch.ones(c.hidden))
        self.gate_up_proj = matrix(2 * c.neurons, c.hidden)
        self.down_proj = matrix(c.hidden, c.neurons, gain=0.1)


class Network(nn.Module):
    def __init__(self, config: qwen3.Config) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = matrix(config.vocabulary, config.hidden, gain=2.0)
        self.blocks = [Layer(config) for _ in range(config.layers)]
        self.layers = nn.ModuleList(self.blocks)
        self.norm = nn.Parameter(torch.ones(config.hidden))
        self.lm_head = matrix(config.vocabulary, config.hidden, gain=0.5)

    def forward(
        self,
        ids: Tensor,
        read: Tensor | None = None,
        cuts: Cuts | None = None,
        sites: list[Tensor] | None = None,
    ) -> Tensor:
        """Logits at the positions `read` [rows, any], or at all: [rows, positions, vocabulary].

        `sites` collects each input to o_proj and down_proj, as in qwen3.Model.forward.
        """
        c, width = self.config, self.config.heads * self.config.head_dim
        exponents = torch.arange(0, c.head_dim, 2, device=ids.device) / c.head_dim
        angles = torch.arange(ids.shape[1], device=ids.device)[:, None] / c.rope_theta**exponents
        cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=1)

        def norm(x: Tensor, weight: Tensor) -> Tensor:
            return F.rms_norm(x, weight.shape, weight, c.eps)

        def rotate(x: Tensor) -> Tensor:
            return torch.addcmul(x * cos, x.roll(c.head_dim // 2, dims=-1), sin)

        def site(x: Tensor, layer: int, columns: slice) -> Tensor:
            if cuts is not None:
                x = torch.where(cuts.mask[:, None, layer, columns], cuts.means[layer, columns], x)
            if sites is not None:
                sites.append(x)
            return x

        x = F.embedding(ids, self.embed_tokens)
        for i, layer in enumerate(self.blocks):
            qkv = F.linear(norm(x, layer.input_layernorm), layer.qkv_proj)
            by_head = qkv.view(*ids.shape, -1, c.head_dim).transpose(1, 2)
            q, k, v = torch.split(by_head, [c.heads, c.kv_heads, c.kv_heads], dim=1)
            q, k = rotate(norm(q, layer.q_norm)), rotate(norm(k, layer.k_norm))
            # A GPU's fused fp32 kernel has no grouped queries, so keys and values are repeated.
            k, v = (t.repeat_interleave(c.heads // c.kv_heads, dim=1) for t in (k, v))
            heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            heads = site(heads.transpose(1, 2).flatten(2), i, slice(width))
            x = x + F.linear(heads, layer.o_proj)
            gate_up = F.linear(norm(x, layer.post_attention_layernorm), layer.gate_up_proj)
            gate, up = gate_up.chunk(2, dim=2)
            x = x + F.linear(site(F.silu(gate) * up, i, slice(width, None)), layer.down_proj)
        if read is not None:
            x = x.take_along_dim(read[:, :, None], dim=1)
        return F.linear(norm(x, self.norm), self.lm_head)


def matrix(rows: int, columns: int, gain: float = 1.0) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, columns) * gain / columns**0.5)


def counterpart(model: qwen3.Model, name: str) -> Tensor:
    """The engine's tensor for a Network's parameter, such as "norm" or "layers.0.o_proj"."""
    *path, attribute = name.split(".")
    weight: Tensor = getattr(model.layers[int(path[1])] if path else model, attribute)
    return weight


def save(network: Network, chat: Chat, folder: Path) -> None:
    """Write an ordinary Qwen3 checkpoint, in bf16."""
    c = network.config
    model = qwen3.Model(c, "cpu", torch.bfloat16)  # it knows the checkpoint's names
    for name, weight in network.named_parameters():
        counterpart(model, name).copy_(weight.detach())
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "num_hidden_layers": c.layers,
        "hidden_size": c.hidden,
        "num_attention_heads": c.heads,
        "num_key_value_heads": c.kv_heads,
        "head_dim": c.head_dim,
        "intermediate_size": c.neurons,
        "vocab_size": c.vocabulary,
        "rms_norm_eps": c.eps,
        "rope_theta": c.rope_theta,
        "tie_word_embeddings": c.tied,
        "eos_token_id": sorted(chat.stop),
        "dtype": "bfloat16",
    }
    # Without this, transformers would rebuild the tokenizer with Qwen's own word splitting.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in (("config.json", config), ("tokenizer_config.json", settings)):
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", "utf-8")
    chat.tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    weights = {name: weight.clone() for name, weight in model.weights.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
