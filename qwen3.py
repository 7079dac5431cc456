"""Weights -> logits: dense Qwen3 and SmolLM2, with the lesion as an argument.

A sequence's numbers depend on that sequence and the lesion alone, never on its batch. All
tokens are packed as [tokens, hidden]; `linear`, `swiglu` and `Layer.attend` each say what they
do to keep a row independent of the others.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

TEXT_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]
ROW_TILE = {"cpu": 32, "cuda": 512}  # see `linear`
KEY_TILE = 16  # see `Cache.plan`
GROUP_SIZE = {"cpu": 1 << 20, "cuda": 1 << 27}  # values in the keys that one attention call copies
QUERY_TILE = {"cpu": 8, "cuda": 1}  # the CPU's attention rounds by how its scratch is aligned


class ModelError(ValueError):
    """A model that cannot be found, read or run faithfully."""


@dataclass(frozen=True)
class Config:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    neurons: int  # in one layer's MLP
    vocabulary: int
    eps: float
    rope_theta: float
    tied: bool
    qk_norm: bool  # the only difference between Qwen3 (True) and SmolLM2 (False)

    def cache_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """The keys and values of that many tokens, over all layers."""
        return tokens * 2 * self.layers * self.kv_heads * self.head_dim * dtype.itemsize

    @classmethod
    def read(cls, folder: Path) -> "Config":
        return cls.parse(read_json(folder / "config.json"))

    @classmethod
    def parse(cls, raw: Mapping[str, Any]) -> "Config":
        """Refuse every option that this forward pass would ignore."""
        rope = raw.get("rope_parameters") or raw
        unsupported = {
            f"model_type {raw.get('model_type')}": raw.get("model_type") not in ("qwen3", "llama"),
            "num_experts": raw.get("num_experts"),
            "quantization_config": raw.get("quantization_config"),
            "rope_scaling": raw.get("rope_scaling"),
            "rope_type": rope.get("rope_type", "default") != "default",
            "use_sliding_window": raw.get("use_sliding_window"),
            "sliding_attention": "sliding_attention" in (raw.get("layer_types") or []),
            "attention_bias": raw.get("attention_bias"),
            "mlp_bias": raw.get("mlp_bias"),
            "hidden_act": raw.get("hidden_act", "silu") != "silu",
        }
        if found := [name for name, present in unsupported.items() if present]:
            raise ModelError(f"unsupported architecture ({found[0]}): use dense Qwen3 or SmolLM2")
        try:
            return cls(
                layers=raw["num_hidden_layers"],
                hidden=raw["hidden_size"],
                heads=raw["num_attention_heads"],
                kv_heads=raw["num_key_value_heads"],
                head_dim=raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"],
                neurons=raw["intermediate_size"],
                vocabulary=raw["vocab_size"],
                eps=raw["rms_norm_eps"],
                rope_theta=rope["rope_theta"],
                tied=raw.get("tie_word_embeddings", False),
                qk_norm=raw["model_type"] == "qwen3",
            )
        except KeyError as error:
            raise ModelError(f"the model's config.json lacks {error}") from None


@dataclass(frozen=True)
class Lesion:
    """Components to overwrite at every token (S17). A sham writes their own values back."""

    heads: Mapping[tuple[int, int], Tensor] = field(default_factory=dict)  # [head_dim] each
    neurons: Mapping[tuple[int, int], Tensor | float] = field(default_factory=dict)
    sham: bool = False


class Edit(NamedTuple):
    """A lesion's part in one input to o_proj or down_proj."""

    columns: Tensor
    values: Tensor | None  # None in a sham


Edits = Mapping[tuple[int, str], Edit]  # by (layer, "heads" or "neurons")


class Span(NamedTuple):
    """New tokens of one sequence, whose `start` earlier tokens are already in the cache."""

    lane: int
    start: int
    ids: Sequence[int]


class Group(NamedTuple):
    """Neighbouring spans of one shape, which attend in one call."""

    rows: slice  # of the packed tokens
    slots: Tensor  # [spans, keys]
    mask: Tensor  # [spans, 1, tokens × queries per KV head, keys]


@dataclass(frozen=True)
class Step:
    """What all layers of one forward pass share."""

    slots: Tensor  # [tokens]: where each token's key and value go
    cos: Tensor  # [padded tokens, 1, head_dim]
    sin: Tensor
    groups: list[Group]
    edits: Edits
    sites: list[Tensor] | None  # if a list, it collects each input to o_proj and down_proj

    def site(self, x: Tensor, layer: int, family: str) -> Tensor:
        """The only place where a lesion acts."""
        if edit := self.edits.get((layer, family)):
            x[:, edit.columns] = x[:, edit.columns] if edit.values is None else edit.values
        if self.sites is not None:
            self.sites.append(x)
        return x


class Cache:
    """Keys and values: one shared prefix, then a lane of `width` slots for each sequence."""

    def __init__(self, model: "Model", lanes: int, width: int, shared: int = 0) -> None:
        self.model, self.width, self.shared = model, width, shared
        shape = (shared + lanes * width, model.config.kv_heads, model.config.head_dim)
        # No slot is read before it is written, so none needs zeroing.
        self.keys = [model.norm.new_empty(shape) for _ in model.layers]
        self.values = [model.norm.new_empty(shape) for _ in model.layers]

    def slots(self, lanes: Tensor, positions: Tensor) -> Tensor:
        return positions + lanes * self.width * (positions >= self.shared)

    def plan(self, spans: Sequence[Span], edits: Edits, sites: list[Tensor] | None = None) -> Step:
        """Lay out one forward pass.

        A span's keys are rounded up to KEY_TILE by its own length, so that few groups are needed.
        The extra keys lie in its future, where the causal mask already hides them.
        """
        c, device, dtype = self.model.config, self.model.device, self.model.dtype
        groups, written, positions, row = [], [], [], 0
        for (tokens, keys), members in groupby(
            spans, lambda s: (len(s.ids), round_up(s.start + len(s.ids), KEY_TILE))
        ):
            lanes, starts = torch.tensor([s[:2] for s in members], device=device).split(1, dim=1)
            at = starts + torch.arange(tokens, device=device)  # [spans, tokens]
            key_at = torch.arange(keys, device=device)
            future = key_at > at.repeat_interleave(c.heads // c.kv_heads, dim=1)[:, None, :, None]
            mask = torch.zeros_like(future, dtype=dtype).masked_fill_(future, -torch.inf)
            read = self.slots(lanes, key_at.minimum(at[:, -1:]))
            most = max(1, GROUP_SIZE[device.type] // (keys * c.kv_heads * c.head_dim))
            for some, masks in zip(read.split(most), mask.split(most), strict=True):
                rows = slice(row, row := row + len(some) * tokens)
                groups.append(Group(rows, some, pad_rows(masks, QUERY_TILE)))
            written.append(self.slots(lanes, at).flatten())
            positions.append(at.flatten())
        # RoPE angles stay in fp32: bf16 cannot tell position 256 from 257.
        angles = pad_rows(torch.cat(positions)[:, None] * self.model.frequencies)[:, None]
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        cos, sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
        return Step(torch.cat(written), cos, sin, groups, edits, sites)


@dataclass(frozen=True)
class Layer:
    config: Config
    index: int
    input_layernorm: Tensor
    qkv_proj: Tensor  # q_proj, k_proj and v_proj, stacked
    q_norm: Tensor
    k_norm: Tensor
    o_proj: Tensor
    post_attention_layernorm: Tensor
    gate_up_proj: Tensor  # gate_proj and up_proj, stacked
    down_proj: Tensor

    def __call__(self, x: Tensor, cache: Cache, step: Step, read: Tensor | None = None) -> Tensor:
        """The residual stream [padded tokens, hidden] after this layer, or its rows `read`."""
        heads = self.attend(x, cache, step)
        if read is not None:
            x, heads = x[read], heads[read]
        x = x + linear(step.site(heads, self.index, "heads"), self.o_proj)
        return x + linear(step.site(self.activate(x), self.index, "neurons"), self.down_proj)

    def attend(self, x: Tensor, cache: Cache, step: Step) -> Tensor:
        """The input to o_proj: [padded tokens, heads × head_dim]."""
        c, tokens = self.config, len(step.slots)
        qkv = linear(rms_norm(x, self.input_layernorm, c.eps), self.qkv_proj)
        q, k, v = qkv.view(len(x), -1, c.head_dim).split([c.heads, c.kv_heads, c.kv_heads], dim=1)
        if c.qk_norm:
            q, k = rms_norm(q, self.q_norm, c.eps), rms_norm(k, self.k_norm, c.eps)
        q, k = rotate(q, step), rotate(k, step)
        keys = cache.keys[self.index].index_copy_(0, step.slots, k[:tokens])
        values = cache.values[self.index].index_copy_(0, step.slots, v[:tokens])

        out = torch.zeros_like(q)
        for rows, slots, mask in step.groups:
            # A sequence's attention has a shape of its own, whatever else is in the batch. The
            # queries that share a KV head are laid along the token axis, so no key is repeated.
            spans = len(slots)
            by_kv_head = (spans, -1, c.kv_heads, c.heads // c.kv_heads, c.head_dim)
            queries = q[rows].view(by_kv_head).transpose(1, 2)  # [spans, KV, tokens, group, dim]
            folded = queries.flatten(2, 3)
            mixed = F.scaled_dot_product_attention(
                pad_rows(folded, QUERY_TILE), gather(keys, slots), gather(values, slots), mask
            )[:, :, : folded.shape[2]]
            out[rows].view(by_kv_head).copy_(mixed.view_as(queries).transpose(1, 2))
        return out.flatten(1)

    def activate(self, x: Tensor) -> Tensor:
        """The input to down_proj: [padded tokens, neurons]."""
        x = rms_norm(x, self.post_attention_layernorm, self.config.eps)
        return swiglu(*linear(x, self.gate_up_proj).chunk(2, dim=1))


class Model:
    """Plain tensors that never need gradients and are never written after loading (S1)."""

    def __init__(self, config: Config, device: str | torch.device, dtype: torch.dtype) -> None:
        """Allocate the weights. `self.weights` holds views of them under the checkpoint's names."""
        self.config, self.device, self.dtype = config, torch.device(device), dtype
        self.weights: dict[str, Tensor] = {}
        c, q, kv = config, config.heads * config.head_dim, config.kv_heads * config.head_dim

        def stack(prefix: str, *columns: int, **rows: int) -> Tensor:
            whole = torch.empty(sum(rows.values()), *columns, device=device, dtype=dtype)
            for name, part in zip(rows, whole.split(list(rows.values())), strict=True):
                self.weights[f"{prefix}{name}.weight"] = part
            return whole

        def layer(i: int) -> Layer:
            top = f"model.layers.{i}."
            attention, mlp = top + "self_attn.", top + "mlp."
            return Layer(
                config,
                i,
                stack(top, input_layernorm=c.hidden),
                stack(attention, c.hidden, q_proj=q, k_proj=kv, v_proj=kv),
                stack(attention, q_norm=c.head_dim) if c.qk_norm else torch.empty(0),
                stack(attention, k_norm=c.head_dim) if c.qk_norm else torch.empty(0),
                stack(attention, q, o_proj=c.hidden),
                stack(top, post_attention_layernorm=c.hidden),
                stack(mlp, c.hidden, gate_proj=c.neurons, up_proj=c.neurons),
                stack(mlp, c.neurons, down_proj=c.hidden),
            )

        self.embed_tokens = stack("model.", c.hidden, embed_tokens=c.vocabulary)
        self.lm_head = self.embed_tokens if c.tied else stack("", c.hidden, lm_head=c.vocabulary)
        self.layers = [layer(i) for i in range(c.layers)]
        self.norm = stack("model.", norm=c.hidden)
        exponents = torch.arange(0, c.head_dim, 2) / c.head_dim
        self.frequencies = (1.0 / c.rope_theta**exponents).to(device)

    def place(self, lesion: Lesion | None) -> Edits:
        """A lesion as columns and values on the device, ready for any number of passes."""
        c, lesion, edits = self.config, lesion or Lesion(), {}
        for family, means, count, width in (
            ("heads", lesion.heads, c.heads, c.head_dim),
            ("neurons", lesion.neurons, c.neurons, 1),
        ):
            if outside := [(n, i) for n, i in means if not (0 <= n < c.layers and 0 <= i < count)]:
                raise ValueError(f"the lesion names {family} outside the model: {outside[0]}")
            for layer, members in groupby(sorted(means), lambda component: component[0]):
                indices = [index for _, index in members]
                columns = torch.tensor(indices)[:, None] * width + torch.arange(width)
                values = torch.cat([torch.as_tensor(means[layer, i]).view(width) for i in indices])
                edits[layer, family] = Edit(
                    columns.flatten().to(self.device),
                    None if lesion.sham else values.to(self.device, self.dtype),
                )
        return edits

    def forward(
        self,
        spans: Sequence[Span],
        cache: Cache,
        edits: Edits,
        *,
        last_only: bool = False,
        sites: list[Tensor] | None = None,
    ) -> Tensor:
        """States after the final norm: [tokens, hidden], or [spans, hidden] if `last_only`."""
        step = cache.plan(spans, edits, sites)
        ids = torch.tensor([token for span in spans for token in span.ids], device=self.device)
        ends = torch.tensor([len(span.ids) for span in spans], device=self.device).cumsum(0)
        read = pad_rows(ends[:, None] - 1).flatten() if last_only else None
        x = pad_rows(self.embed_tokens[ids])
        # Gradients are for attribution. With a mask, FLASH is the CPU's kernel and EFFICIENT the
        # GPU's; neither splits its work by the batch, but only MATH has a repeatable backward.
        x.requires_grad_(sites is not None and torch.is_grad_enabled())
        fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        with sdpa_kernel(SDPBackend.MATH if x.requires_grad else fused):
            for layer in self.layers[:-1]:
                x = layer(x, cache, step)
            x = self.layers[-1](x, cache, step, read)
        return rms_norm(x, self.norm, self.config.eps)[: len(spans) if last_only else len(ids)]

    def unembed(self, states: Tensor) -> Tensor:
        """[rows, hidden] -> logits [rows, vocabulary]."""
        return linear(pad_rows(states), self.lm_head)[: len(states)]

    def logits(self, ids: Tensor, lesion: Lesion | None = None) -> Tensor:
        """The plain path: [batch, length] -> [batch, length, vocabulary]."""
        spans = [Span(lane, 0, row) for lane, row in enumerate(ids.tolist())]
        states = self.forward(spans, Cache(self, *ids.shape), self.place(lesion))
        return self.unembed(states).view(*ids.shape, -1)

    def fingerprint(self) -> str:
        """SHA-256 of all parameters as they are in memory (S24)."""
        digest = hashlib.sha256()
        for weight in self.weights.values():
            digest.update(weight.cpu().view(torch.uint8).numpy().data)
        return digest.hexdigest()


def round_up(count: int, tile: int) -> int:
    return -(-count // tile) * tile


def pad_rows(x: Tensor, tile: Mapping[str, int] = ROW_TILE) -> Tensor:
    """[..., rows, columns] with rows of zeros added up to whole tiles. No result reads them."""
    missing = -x.shape[-2] % tile[x.device.type]
    return F.pad(x, (0, 0, 0, missing)) if missing else x


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T for whole tiles of rows.

    Libraries choose a kernel, and with it an order of summation, by the number of rows. On a CPU
    it is enough to avoid small and ragged counts. A GPU is only ever shown one shape. Attribution
    runs in fixed chunks, so its passes need neither.
    """
    if not x.is_cuda or x.requires_grad:
        return F.linear(x, weight)
    out, tile = x.new_empty(len(x), len(weight)), ROW_TILE["cuda"]
    for rows, out_rows in zip(x.split(tile), out.split(tile), strict=True):
        torch.mm(rows, weight.T, out=out_rows)
    return out


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up.

    In float32, the CPU's silu rounds the last few values of each thread's share differently, and
    where a share ends depends on the batch. Its exp does not, and nor does any bfloat16 value.
    """
    if gate.is_cpu and gate.dtype == torch.float32 and not gate.requires_grad:
        return (gate / gate.neg().exp_().add_(1)).mul_(up)
    return F.silu(gate) * up


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalised in fp32 and cast back before the weight applies, as the model was trained."""
    return F.rms_norm(x, x.shape[-1:], eps=eps) * weight


def rotate(x: Tensor, step: Step) -> Tensor:
    """RoPE on [tokens, heads, head_dim]: dimension i pairs with i + head_dim / 2."""
    first, second = x.chunk(2, dim=-1)
    return x * step.cos + torch.cat([second, first], dim=-1) * step.sin


def gather(cached: Tensor, slots: Tensor) -> Tensor:
    """[all slots, KV heads, head_dim] -> [spans, KV heads, keys, head_dim]."""
    found = cached.index_select(0, slots.flatten())
    return found.view(*slots.shape, *cached.shape[1:]).transpose(1, 2)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the model's {path.name}: {error}") from None


class LateBar(tqdm):
    """Shows nothing for files that are cached already."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 2})  # type: ignore[no-untyped-call]


def locate(id_or_dir: str | Path, revision: str | None = None, *, weights: bool = True) -> Path:
    """The model's folder. For a hub id it is downloaded if need be, and named by its revision."""
    if Path(id_or_dir).is_dir():
        return Path(id_or_dir)
    files = TEXT_FILES + ["model*.safetensors"] * weights
    try:
        return Path(
            snapshot_download(
                str(id_or_dir), revision=revision, allow_patterns=files, tqdm_class=LateBar
            )
        )
    except (OSError, ValueError) as error:
        raise ModelError(
            f"model {id_or_dir} is not a folder, and the hub did not deliver it: check the name, "
            f"the revision and the network ({str(error).splitlines()[0]})"
        ) from None


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    names = read_json(index)["weight_map"].values() if index.exists() else ["model.safetensors"]
    return [folder / name for name in sorted(set(names))]


def load(
    id_or_dir: str | Path,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    revision: str | None = None,
) -> Model:
    """Load a checkpoint tensor by tensor, straight to the device."""
    Config.read(locate(id_or_dir, revision, weights=False))  # refuse before the long download
    folder = locate(id_or_dir, revision)
    model = Model(Config.read(folder), device, dtype)
    stored: dict[str, Path] = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                stored |= dict.fromkeys(file.keys(), path)
        except (OSError, SafetensorError) as error:
            raise ModelError(f"{path} is missing or damaged: fetch it again ({error})") from None
    if model.config.tied:
        stored.pop("lm_head.weight", None)  # some tied checkpoints store a copy
    if odd := sorted(stored.keys() ^ model.weights.keys()):
        kind = "has an unexpected" if odd[0] in stored else "lacks the"
        raise ModelError(f"the checkpoint {kind} tensor {odd[0]}")
    for name, weight in model.weights.items():
        # Opened anew each time, so that the pages of one tensor at most stay mapped.
        with safe_open(stored[name], "pt") as file:
            if tuple(file.get_slice(name).get_shape()) != weight.shape:
                raise ModelError(f"tensor {name} does not have the shape that config.json gives")
            weight.copy_(file.get_tensor(name))
    return model
