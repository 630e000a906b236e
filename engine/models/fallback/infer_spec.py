"""A spec for an architecture that we lack, from its config and the shapes in its headers."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ....kernels.layouts import round_up
from ...checkpoint.config import Config
from ...checkpoint.schemes import Tensors
from ...errors import brief
from ..architectures.common import FULL, LINEAR, MOST_LAYERS, SLIDING
from ..spec import MLA, MLP, Attention, GatedDeltaNet, Layer, Mixer, ModelSpec, MoE, Rope
from ..tensors import text_name
from ..weights import StoredModule, Weight, weights
from . import blocks
from . import config_keys as keys
from . import layer_kinds as kinds
from .config_class import completed
from .config_keys import listed, size
from .weight_sizes import LAYER, TABLE, has_head

_UNSTATED_CONTEXT = 2048
_NESTED = ("attn_config", "ffn_config")
_PROJECTION = re.compile(
    r"\.((?P<part>[kv])_proj\.weight(_packed)?|(qkv_proj|query_key_value|c_attn|Wqkv)\.weight)$"
)
# What a spec has in place of a block that a layer lacks. They have no weights and no KV cache.
_NO_MIXER, _NO_MLP = Attention(1, 1, 64, 1.0, Rope(()), kv_shared_with=0), MLP(64)


class Inferred(NamedTuple):
    spec: ModelSpec
    weights: tuple[Weight, ...]  # as many numbers as the config suggests, though not in their real shapes
    assumed: list[str]  # in clauses
    guess: str = ""  # why the layers' kinds, and so the KV cache, may be far from the truth


@dataclass(frozen=True)
class _Layer:
    config: Config
    kind: str
    mixer: Mixer | None
    feed_forward: MLP | MoE | None
    index_too: bool = False  # it caches its indexer's keys

    @property
    def cached(self) -> Mixer:
        if self.index_too and isinstance(self.mixer, Attention | MLA):
            return blocks.with_index(self.mixer, self.config)
        return self.mixer or _NO_MIXER


def infer_spec(whole: Config, stored: Tensors, asked_context: int | str | None) -> Inferred:
    written = next((whole.section(key) for key in keys.TEXT_SECTIONS if whole.has(key)), whole)
    size(written, 0, *keys.LAYERS, most=MOST_LAYERS)  # checked before a class builds lists of that length
    by_class = completed(whole, written)
    config = _flattened(by_class or written)
    tensors = {name: tensor for key, tensor in stored.items() if (name := text_name(key))}
    tables = (tensor.shape for name, tensor in tensors.items() if TABLE.search(name))
    rows, columns = max((shape for shape in tables if len(shape) == 2), default=(0, 0))
    last = max((int(layer[1]) for name in tensors if (layer := LAYER.search(name))), default=-1)
    hidden_size = _required(config, columns, *keys.HIDDEN_SIZE)
    count = len(listed(config, *kinds.KIND_LISTS) or ()) or last + 1
    count = _required(config, count, *keys.LAYERS, most=MOST_LAYERS)
    vocab_size = _required(config, rows, "vocab_size", "padded_vocab_size", most=1 << 24)

    assumed: list[str] = []
    layers = _layers(config, count, hidden_size, tensors, assumed, by_class=bool(by_class))
    counts = Counter(_described(layer.cached) for layer in layers).most_common(4)
    assumed.insert(0, "it has " + " and ".join(f"{n} layer{'s' * (n > 1)} {kind}" for kind, n in counts))
    if not (limit := size(config, 0, *keys.CONTEXT, most=1 << 30)):
        limit = asked_context if isinstance(asked_context, int) else _UNSTATED_CONTEXT
        assumed.append(f"it can take {limit:,} tokens")
    tied = whole.boolean("tie_word_embeddings", config.boolean("tie_word_embeddings", True))
    assumed.append(
        "its weights are those in its headers" if tensors else "its matrices have the usual shapes"
    )
    spec = ModelSpec(
        architecture=whole.text("model_type"),
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        layers=tuple(Layer(layer.cached, layer.feed_forward or _NO_MLP) for layer in layers),
        norm_epsilon=1e-6,
        tied_embeddings=not has_head(tensors) if tensors else tied,
        max_model_len=max(2, limit),
    )
    guess = "" if by_class else "transformers cannot read its config"
    if strange := [layer.kind for layer in layers if layer.kind not in kinds.KNOWN]:
        guess = f"snugllm does not know what a layer of the kind {brief(strange[0])} holds"
    return Inferred(spec, tuple(_weights(spec, layers)), assumed, guess)


def _required(config: Config, from_headers: int, *names: str, most: int = 1 << 20) -> int:
    found = size(config, from_headers, *names, most=most)
    if not 0 < found <= most:
        key = next((key for key in names if key in config.values), names[0])
        raise config.complaint(key, "a language model's size, as there are no weights that show it")
    return found


def _part(config: Config, *path: str) -> dict[str, Any]:
    """An object inside the config, or an empty one."""
    values: Any = config.values
    for key in path:
        values = values.get(key) if isinstance(values.get(key), dict) else {}
    return dict(values)


def _flattened(config: Config) -> Config:
    linear = _part(config, "linear_attn_config")
    lifted = {f"linear_{key}": linear.get(key) for key in ("num_heads", "head_dim")}
    lifted["full_attn_layers"] = linear.get("full_attn_layers")
    for name in _NESTED:
        lifted |= _part(config, name)
    return config.with_defaults(**lifted)


def _of_layer(config: Config, layer: int, kind: str, hidden_size: int) -> Config:
    """The config, with whatever it says of this layer in particular."""
    own = {key[4:]: value for key, value in config.values.items() if key.startswith("swa_") and value}
    own = own if kind in kinds.WINDOWED else {}
    for key in (*keys.HEADS, "num_attention_heads_per_layer", *keys.KV_HEADS, *keys.MLP_SIZE):
        if (values := listed(config, key)) and layer < len(values):
            own[key.removesuffix("_per_layer")] = values[layer]
    if kind == kinds.CHUNKED:
        own["sliding_window"] = config.values.get("attention_chunk_size")
    config = config.overridden(**own | _part(config, "per_layer_config", str(layer)))
    searched = listed(config, "block_configs") or []  # the result of NVIDIA's architecture search
    if layer < len(searched) and isinstance(block := searched[layer], dict):
        attention, ffn = (replace(config, values=block).section(key) for key in ("attention", "ffn"))
        group, multiple = size(attention, 0, "n_heads_in_group"), ffn.values.get("ffn_mult")
        width = multiple and round_up(int(2 * ffn.number("ffn_mult") * hidden_size / 3), 256)
        own = {
            "num_key_value_heads": group and size(config, group, *keys.HEADS) // group,
            "sliding_window": attention.values.get("window_length"),
            "intermediate_size": width,
        }
        lacks = {"attention": attention, "mlp": ffn}
        own["skip"] = [
            name for name in lacks if any(map(lacks[name].boolean, ("no_op", "replace_with_linear")))
        ]
        config = config.overridden(**{key: value for key, value in own.items() if value})
    return config


def _projected_rows(tensors: Tensors, query_width: int) -> dict[int, int]:
    """How many keys and values each layer makes of a token, where the headers show it."""
    rows: dict[int, dict[str, int]] = {}
    for name, tensor in tensors.items():
        if len(tensor.shape) == 2 and (matrix := _PROJECTION.search(name)) and (layer := LAYER.search(name)):
            # One that is fused with the queries' may be stored transposed.
            found = tensor.shape[0] if matrix["part"] else (max(tensor.shape) - query_width) // 2
            if min(*tensor.shape, found) > 1 and not re.search(r"\bmtp|cross_attn|indexer", name):
                rows.setdefault(int(layer[1]), {})[matrix["part"]] = found
    return {layer: 2 * sum(found.values()) // len(found) for layer, found in rows.items()}


def _layers(
    config: Config, count: int, hidden_size: int, tensors: Tensors, assumed: list[str], *, by_class: bool
) -> list[_Layer]:
    """A layer that has both attention and a state counts as two, and its state comes after all the others."""
    usual, stated = blocks.attention(config, hidden_size), kinds.layer_kinds(config, count)
    rows = _projected_rows(tensors, usual.query_width if isinstance(usual, Attention) else hidden_size)
    if rows and not isinstance(usual, MLA):
        head_dim = math.gcd(128, *(both // 2 for both in rows.values()))
        usual = usual or Attention(max(1, hidden_size // 128), 1, head_dim, 1.0, Rope(()))
        assumed.append("keys and values are as wide as their matrices in the headers")
    # Where a class lists no kinds, transformers' cache gives the window to every layer.
    unstated = SLIDING if by_class or config.has("block_configs") else FULL
    if _window(config) and not stated and unstated == FULL:
        assumed.append("no layer uses its window, since the config does not say which do")
    single_blocks = bool({kinds.ONLY_MLP, kinds.ONLY_MOE}.intersection(stated or ())) or not usual
    owners = count - size(config, 0, "num_kv_shared_layers", most=count)

    def entry(key: str, index: int) -> object:
        return next(iter((listed(config, key) or [])[index:]), None)

    layers, states = list[_Layer](), list[_Layer]()
    for index in range(count):
        kind = stated[index] if stated else unstated
        own = _of_layer(config, index, kind, hidden_size)
        skipped = listed(own, "skip") or ()
        if kind in (kinds.ONLY_MLP, kinds.ONLY_MOE) or "attention" in skipped:
            mixer: Mixer | None = None
        elif kind == kinds.CONV:
            mixer = blocks.convolution(own, hidden_size)
        elif usual is None or kind == LINEAR or (rows and not (stated or by_class) and index not in rows):
            mixer = blocks.recurrence(own, hidden_size)
        else:
            shares = index >= owners or entry("kv_sharing_modes", index) == "reuse"
            shares |= index in (listed(config, "cross_attention_layers") or ())
            mixer = _cache_of(blocks.attention(own, hidden_size) or usual, own, kind, rows.get(index), shares)
        if kind in (kinds.HYBRID, kinds.HYBRID_SLIDING):
            states.append(_Layer(own, LINEAR, blocks.recurrence(own, hidden_size), None))
        feed_forward: MLP | MoE | None = None
        if kind == kinds.ONLY_MOE or (not single_blocks and kinds.has_experts(config, index)):
            feed_forward = blocks.experts(own, hidden_size)
        if "mlp" not in skipped and (mixer is None or not single_blocks or not (stated or _has_state(own))):
            feed_forward = feed_forward or blocks.dense(own, hidden_size)
        index_too = kind == kinds.INDEXED and entry("indexer_types", index) != "shared"
        layers.append(_Layer(own, kind, mixer, feed_forward, index_too))
    return layers + states


def _has_state(config: Config) -> bool:
    return any(map(config.has, keys.STATE))


def _window(config: Config) -> int:
    return size(config, 0, *keys.WINDOW, most=1 << 30) * (
        config.values.get("use_sliding_window") is not False
    )


def _cache_of(mixer: Attention | MLA, config: Config, kind: str, rows: int | None, shares: bool) -> Mixer:
    window = _window(config) if kind in kinds.WINDOWED else 0
    if isinstance(mixer, MLA):
        if not (window or shares):
            return mixer
        mixer, rows = Attention(mixer.query_heads, 1, -(-mixer.head_dim // 2), 1.0, Rope(())), None
    return replace(
        mixer,
        kv_heads=-(-(rows or mixer.kv_cache_width) // (2 * mixer.head_dim)),
        sliding_window=window or None,
        kv_shared_with=0 if shares else None,
    )


def _described(mixer: Mixer) -> str:
    if isinstance(mixer, GatedDeltaNet):
        return "with a state of fixed size"
    if not mixer.kv_cache_width:
        return "with no KV cache"
    reach = f"of the last {mixer.sliding_window:,} tokens" if mixer.sliding_window else "token"
    return f"caching {mixer.kv_cache_width:,} numbers for each {reach}"


def _weights(spec: ModelSpec, layers: list[_Layer]) -> Iterator[Weight]:
    hidden_size = spec.hidden_size
    shaped = tuple(
        Layer(
            layer.mixer or _NO_MIXER,
            blocks.as_gated(layer.feed_forward or _NO_MLP, layer.config, hidden_size),
        )
        for layer in layers
    )
    for weight in weights(replace(spec, layers=shaped)):
        index, _, name = weight.name.partition(".")
        layer = layers[int(index)] if index.isdigit() else None
        if not layer or (layer.mixer if name.startswith("mixer.") else layer.feed_forward):
            yield weight
    for at in (at for at, layer in enumerate(layers) if layer.kind == kinds.CONV):  # it has a second gate
        gate = StoredModule(f"model.layers.{at}.conv.gate", hidden_size, hidden_size)
        yield Weight(f"{at}.mixer.second_gate", "linear", (gate,), hidden_size, hidden_size)
