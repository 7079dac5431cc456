"""The forward pass of Qwen3.5's text model, of which dense Qwen3 and SmolLM2 are special cases.

Unlike qwen3.py it takes an adapter, has gradients, and runs rows in step behind one shared prompt,
so nothing is ever padded. Activations are [rows, tokens, hidden].
"""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor

from qwen_lesion import qwen3
from qwen_lesion.companions.banking import checkpoint, delta
from qwen_lesion.companions.banking.checkpoint import Config, Linear
from qwen_lesion.companions.banking.lora import Adapter

Pair = tuple[Tensor, Tensor]
KEPT = 1 << 25  # tokens × layers × (hidden + neurons) of a training pass that keeps about 1 GB


@dataclass
class Cache:
    """By layer. Attention keeps keys and values; DeltaNet its last inputs and its state."""

    position: int = 0
    shared: dict[str, Pair] = field(default_factory=dict)  # the prompt's: [KV heads, tokens, dim]
    own: dict[str, Pair] = field(default_factory=dict)  # [rows, ...]

    def fork(self, rows: int) -> None:
        """From one row, which has read the prompt, to many. Its keys and values are not copied."""
        for name, (first, second) in self.own.items():
            if name.endswith("self_attn"):
                self.shared[name] = first[0].contiguous(), second[0].contiguous()
                self.own[name] = first[:, :, :0], second[:, :, :0]
        self.keep([0] * rows)

    def keep(self, rows: list[int]) -> None:
        for name, (first, second) in self.own.items():
            self.own[name] = first[rows], second[rows]


@dataclass(frozen=True)
class Network:
    config: Config
    weights: dict[str, Tensor]
    adapter: Adapter | None = None

    @classmethod
    def load(cls, folder: Path, device: str | torch.device, dtype: torch.dtype) -> "Network":
        config = Config.read(folder)
        return cls(config, checkpoint.read_weights(folder, config, device, dtype))

    @property
    def device(self) -> torch.device:
        return self.weights["model.norm.weight"].device

    def __call__(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """States before the final norm. The pass without a cache is the one for training."""
        x = F.embedding(ids, self.weights["model.embed_tokens.weight"])
        c, start = self.config, cache.position if cache else 0
        frequencies = replace(c.dense, head_dim=c.rotary).frequencies().to(x.device)
        positions = torch.arange(start, start + ids.shape[1], device=x.device)
        angles = positions[:, None] * frequencies
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        rope = torch.cat([cos, cos], dim=1), torch.cat([-sin, sin], dim=1)
        small = ids.numel() * c.dense.layers * (c.dense.hidden + c.dense.neurons) <= KEPT
        for index in range(c.dense.layers):
            if cache or small:
                x = self.layer(index, x, rope, cache or Cache())
            else:  # A layer's activations are made again for its backward pass, to save memory.
                again = torch.utils.checkpoint.checkpoint
                x = again(
                    lambda x, i=index: self.layer(i, x, rope, Cache()), x, use_reentrant=False
                )
        if cache:
            cache.position += ids.shape[1]
        return x

    def logits(self, states: Tensor) -> Tensor:
        head = "model.embed_tokens" if self.config.dense.tied else "lm_head"
        return self.linear(self.norm(states, "model.norm"), head).float()

    def linear(self, x: Tensor, name: str) -> Tensor:
        out = F.linear(x, self.weights[f"{name}.weight"])
        return self.adapter.add(name, x, out) if self.adapter else out

    def norm(self, x: Tensor, name: str) -> Tensor:
        weight, eps = self.weights[f"{name}.weight"], self.config.dense.eps
        if self.config.linear:
            return F.rms_norm(x.float(), weight.shape, 1 + weight.float(), eps).to(x.dtype)
        return qwen3.rms_norm(x, weight, eps)

    def layer(self, index: int, x: Tensor, rope: Pair, cache: Cache) -> Tensor:
        top, sizes = f"model.layers.{index}", self.config.linear
        normed = self.norm(x, f"{top}.input_layernorm")
        if sizes and index in sizes.layers:
            x = x + self.delta_net(normed, f"{top}.linear_attn", sizes, cache)
        else:
            x = x + self.attention(normed, f"{top}.self_attn", rope, cache)
        normed = self.norm(x, f"{top}.post_attention_layernorm")
        gate, up = (self.linear(normed, f"{top}.mlp.{part}_proj") for part in ("gate", "up"))
        return x + self.linear(F.silu(gate) * up, f"{top}.mlp.down_proj")

    def attention(self, x: Tensor, name: str, rope: Pair, cache: Cache) -> Tensor:
        c = self.config.dense
        q, k, v = (  # [rows, heads, tokens, dim]
            self.linear(x, f"{name}.{part}_proj").unflatten(2, (heads, -1)).transpose(1, 2)
            for part, heads in zip("qkv", (c.heads, c.kv_heads, c.kv_heads), strict=True)
        )
        q, gate = q[..., : c.head_dim], q[..., c.head_dim :]
        if c.qk_norm:
            q, k = self.norm(q, f"{name}.q_norm"), self.norm(k, f"{name}.k_norm")
        q, k = rotate(q, *rope), rotate(k, *rope)
        if past := cache.own.get(name):
            k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)
        cache.own[name] = k, v
        if past:
            out = attend(q, (k, v), cache.shared.get(name, (k[0, :, :0], v[0, :, :0])))
        else:
            out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        out = out * gate.sigmoid() if self.config.linear else out
        return self.linear(out.transpose(1, 2).flatten(2), f"{name}.o_proj")

    def delta_net(self, x: Tensor, name: str, n: Linear, cache: Cache) -> Tensor:
        mixed, (rows, tokens, _) = self.linear(x, f"{name}.in_proj_qkv"), x.shape
        earlier, state = cache.own.get(name) or (
            mixed.new_zeros(rows, n.kernel - 1, mixed.shape[2]),
            torch.zeros(rows, n.value_heads, n.key_dim, n.value_dim, device=x.device),
        )
        mixed = torch.cat([earlier, mixed], dim=1)
        taps = self.weights[f"{name}.conv1d.weight"][:, 0].float()  # a causal convolution
        summed = (mixed.unfold(1, n.kernel, 1) * taps).sum(3)
        keys = n.key_heads * n.key_dim
        q, k, v = F.silu(summed).tensor_split([keys, 2 * keys], dim=2)

        def unit(x: Tensor) -> Tensor:
            x = x.unflatten(2, (n.key_heads, n.key_dim))
            x = x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt()
            return x.repeat_interleave(n.value_heads // n.key_heads, dim=2)

        beta = self.linear(x, f"{name}.in_proj_b").float().sigmoid()
        rate = self.linear(x, f"{name}.in_proj_a").float() + self.weights[f"{name}.dt_bias"]
        g = -self.weights[f"{name}.A_log"].exp() * F.softplus(rate)
        parts = unit(q) * n.key_dim**-0.5, unit(k), v, g, beta
        q, k, v, g, beta = (
            p.reshape(rows, tokens, n.value_heads, -1).transpose(1, 2) for p in parts
        )
        out, state = (delta.recurrent if tokens == 1 else delta.chunked)(q, k, v, g, beta, state)
        cache.own[name] = mixed[:, tokens:].clone(), state

        weight, eps = self.weights[f"{name}.norm.weight"], self.config.dense.eps
        out = qwen3.rms_norm(out.transpose(1, 2).to(x.dtype), weight, eps).flatten(2)
        gate = F.silu(self.linear(x, f"{name}.in_proj_z").float())
        return self.linear((out * gate).to(x.dtype), f"{name}.out_proj")


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned, rest = x[..., : cos.shape[1]], x[..., cos.shape[1] :]
    return torch.cat([turned * cos + turned.roll(cos.shape[1] // 2, dims=3) * sin, rest], dim=3)


def attend(q: Tensor, own: Pair, shared: Pair) -> Tensor:
    """Causal attention, in which all rows meet the shared prompt's keys in one product."""
    (rows, _, tokens, dim), (_, kv_heads, length, _) = q.shape, own[0].shape
    grouped = q.reshape(rows, kv_heads, -1, dim)  # a KV head's queries lie along the token axis

    def across_rows(x: Tensor, matrix: Tensor) -> Tensor:
        product = x.transpose(0, 1).flatten(1, 2) @ matrix
        return product.view(kv_heads, rows, grouped.shape[2], matrix.shape[2]).transpose(0, 1)

    scores = grouped @ own[0].mT
    if tokens > 1:
        future = torch.ones(tokens, length, dtype=torch.bool, device=q.device).triu(
            length - tokens + 1
        )
        scores = scores.masked_fill(future.repeat(q.shape[1] // kv_heads, 1), -torch.inf)
    scores = torch.cat([across_rows(grouped, shared[0].mT), scores], dim=3)
    weights = (scores.float() * dim**-0.5).softmax(3).to(q.dtype)
    out = across_rows(weights[..., :-length], shared[1]) + weights[..., -length:] @ own[1]
    return torch.reshape(out, q.shape)
