"""A tower's weights. Whatever stores them, they go by one set of names, close to an mmproj file's."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from ...checkpoint.formats.interface import StoredTensor
from ...checkpoint.schemes import Tensors
from ..weights import Role, StoredModule, Weight
from .spec import Family, Tower

BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_STORED_PREFIX = re.compile(r"^((model|vision_tower|vision_model|visual|encoder|v)\.)+")
_LAYER = re.compile(r"(?:layers|blocks|blk)\.(\d{1,3})\.(.*)", re.DOTALL)
_END = re.compile(rf"(.*?)(?:\.linear)?(\.weight(?:\.1)?|\.bias|\.(?:{'|'.join(BOUNDS)}))?", re.DOTALL)
_OURS = {
    "patch_embd": ("patch_embed.proj", "embeddings.patch_embedding", "patch_embedder.input_proj"),
    "position_embd": ("pos_embed", "embeddings.position_embedding"),
    "position_embd.weight": ("patch_embedder.position_embedding_table",),
    "post_ln": ("post_layernorm", "merger.norm"),
    "merger_in": ("merger.linear_fc1", "mm.0"),
    "merger_norm": ("multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm"),
    "merger_out": (
        *("merger.linear_fc2", "connector.modality_projection.proj", "embed_vision.embedding_projection"),
        *("mm.2", "mm.model.fc", "mm.input_projection"),
    ),
    "merger_out.weight": ("multi_modal_projector.mm_input_projection_weight",),
    "ln1": ("norm1", "layer_norm1", "input_layernorm"),
    "ln2": ("norm2", "layer_norm2", "pre_feedforward_layernorm"),
    "attn_post_norm": ("post_attention_layernorm",),
    "ffn_post_norm": ("post_feedforward_layernorm",),
    "attn_qkv": ("attn.qkv",),
    **{f"attn_{part}": (f"self_attn.{part}_proj",) for part in "qkv"},
    **{f"attn_{part}_norm": (f"self_attn.{part}_norm",) for part in "qk"},
    "attn_out": ("attn.proj", "self_attn.out_proj", "self_attn.o_proj"),
    "ffn_gate": ("mlp.gate_proj",),
    "ffn_up": ("mlp.linear_fc1", "mlp.fc1", "mlp.up_proj"),
    "ffn_down": ("mlp.linear_fc2", "mlp.fc2", "mlp.down_proj"),
}
_RENAMED = {theirs: ours for ours, names in _OURS.items() for theirs in names}


def tower_tensors(family: Family, stored: Tensors, *, is_gguf: bool) -> dict[str, StoredTensor]:
    """Others are left out, or keep names that no weight asks for."""
    tensors = {}
    for whole_name, tensor in stored.items():
        if re.search(r"language_model\.|text_model\.|audio|^a\.|^mm\.a\.|^lm_head|^mtp\.", whole_name):
            continue
        name = _STORED_PREFIX.sub("", whole_name)
        if layer := _LAYER.fullmatch(name):
            name = layer[2]
        match = _END.fullmatch(name)
        assert match
        name = f"{layer[1]}." if layer else ""
        tensors[name + _RENAMED.get(match[1], match[1]) + (match[2] or "")] = tensor
    for name, tensor in tensors.items():
        if name.startswith("patch_embd.weight"):
            tensors[name] = replace(tensor, shape=(*tensor.shape[:1], math.prod(tensor.shape[1:])))
        elif name == "position_embd.weight":
            tensors[name] = replace(tensor, shape=(math.prod(tensor.shape[:-1]), *tensor.shape[-1:]))
        elif family == "gemma3" and name == "merger_out.weight":
            tensors[name] = replace(tensor, shape=tensor.shape[::-1], transposed=True)
        elif name == "merger_norm.weight" and not is_gguf:
            tensors[name] = replace(tensor, transform="minus_one")
    if "patch_embd.weight.1" in tensors:
        tensors["patch_embd_1.weight"] = tensors.pop("patch_embd.weight.1")
    return _with_mlps_in_order(tensors)


def _with_mlps_in_order(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """llama.cpp's converter once gave an MLP's two matrices each other's names."""
    up, down = (tensors.get(f"0.ffn_{name}.weight") for name in ("up", "down"))
    if not (up and down and up.shape < down.shape):
        return tensors
    swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {
        re.sub("|".join(swap), lambda found: swap[found[0]], name): each for name, each in tensors.items()
    }


def _matrix(
    name: str, modules: list[str], rows: int, columns: int, bias: bool, role: Role = "linear"
) -> Weight:
    sources = tuple(StoredModule(module, rows, columns) for module in modules)
    return Weight(f"vision.{name}", role, sources, rows * len(sources), columns, bias)


def _vector(tensor: str, size: int) -> Weight:
    return Weight(
        f"vision.{tensor.removesuffix('.weight')}",
        "plain",
        (StoredModule(tensor, size, None, suffix=""),),
        size,
        None,
    )


def _norm(name: str, size: int, *, bias: bool) -> Iterator[Weight]:
    yield from (_vector(f"{name}.{part}", size) for part in ("weight", "bias")[: 1 + bias])


def tower_weights(tower: Tower) -> Iterator[Weight]:
    size, merged, plain = tower.hidden_size, tower.hidden_size * tower.merge**2, not tower.gated
    yield _matrix("patch_embd", ["patch_embd"], size, tower.patch_width, plain)
    if tower.frames_apart:
        yield _matrix("patch_embd_1", ["patch_embd_1"], size, tower.patch_width, False)
    yield _matrix("position_embd", ["position_embd"], tower.table_rows, size, False, "table")
    for index in range(tower.layers):
        yield from _gemma_layer(tower, index) if tower.gated else _plain_layer(tower, index)
    if plain:
        yield from _norm("post_ln", size, bias=True)
    if tower.standardises:
        yield from (_vector(name, size) for name in ("std_bias", "std_scale"))
    if tower.family == "gemma3":
        yield from _norm("merger_norm", size, bias=False)
    if is_qwen := tower.family == "qwen3_5":
        yield _matrix("merger_in", ["merger_in"], merged, merged, True)
    columns = size if tower.family.startswith("gemma") else merged
    yield _matrix("merger_out", ["merger_out"], tower.output_size, columns, is_qwen)


def _plain_layer(tower: Tower, index: int) -> Iterator[Weight]:
    size, inner = tower.hidden_size, tower.intermediate_size
    parts = ["qkv"] if tower.family == "qwen3_5" else [*"qkv"]
    yield _matrix(
        f"{index}.attn_qkv", [f"{index}.attn_{p}" for p in parts], 3 * size // len(parts), size, True
    )
    for name, shape in {"attn_out": (size, size), "ffn_up": (inner, size), "ffn_down": (size, inner)}.items():
        yield _matrix(f"{index}.{name}", [f"{index}.{name}"], *shape, True)
    for name in ("ln1", "ln2"):
        yield from _norm(f"{index}.{name}", size, bias=True)


def _gemma_layer(tower: Tower, index: int) -> Iterator[Weight]:
    """Its matrices stay apart, because each may clamp its input in its own way."""
    size, inner = tower.hidden_size, tower.intermediate_size
    matrices = {f"attn_{part}": (size, size, at * size) for at, part in enumerate("qkv")}
    matrices |= {"attn_out": (size, size, 0), "ffn_down": (size, inner, 0)}
    matrices |= {"ffn_gate": (inner, size, 0), "ffn_up": (inner, size, inner)}
    for name, (rows, columns, first) in matrices.items():
        yield replace(
            _matrix(f"{index}.{name}", [f"{index}.{name}"], rows, columns, False), first_output=first
        )
        yield from (_vector(f"{index}.{name}.{bound}", 1) for bound in BOUNDS if tower.clamps)
    for name in ("ln1", "attn_post_norm", "ln2", "ffn_post_norm"):
        yield from _norm(f"{index}.{name}", size, bias=False)
    for name in ("attn_q_norm", "attn_k_norm"):
        yield from _norm(f"{index}.{name}", tower.head_dim, bias=False)
