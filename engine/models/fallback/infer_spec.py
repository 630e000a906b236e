"""A spec for an unknown architecture, from the usual keys of a config and the shapes in its headers."""

import math
import re
from collections import Counter
from dataclasses import replace

from ....kernels.interface import Routing
from ...checkpoint.config import Config
from ...checkpoint.schemes import Tensors
from ..architectures.common import FULL, LINEAR, MOST_LAYERS, SLIDING
from ..architectures.qwen3_5 import gated_delta_net
from ..spec import MLA, MLP, Attention, GatedDeltaNet, Layer, Mixer, ModelSpec, MoE, Rope
from ..tensors import text_name
from .weight_sizes import LAYER, TABLE, has_head

_TEXT_SECTIONS = ("text_config", "language_config", "llm_config")
_HIDDEN_SIZE = ("hidden_size", "n_embd", "n_embed", "d_model", "model_dim", "dim")
_LAYERS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "num_transformer_layers",
)
_HEADS = (
    *("num_attention_heads", "n_head", "n_heads", "num_query_heads"),
    *("attention_heads", "decoder_attention_heads", "num_heads"),
)
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "multi_query_group_num")
_CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")
_STATE = ("state_size", "mamba_d_state", "ssm_state_size", "d_state")
_KIND_LISTS = ("layer_types", "layers_block_type")
_UNSTATED_CONTEXT = 2048
_NO_CACHE = "none"
_KINDS = {
    **dict.fromkeys((SLIDING, "chunked_attention"), SLIDING),
    **dict.fromkeys((LINEAR, "mamba", "conv", "recurrent"), LINEAR),
    **dict.fromkeys(("mlp", "moe"), _NO_CACHE),
}
_PROJECTION = re.compile(
    r"\.((?P<part>[kv])_proj\.weight(_packed)?|(qkv_proj|query_key_value|c_attn|Wqkv)\.weight)$"
)


def _size(config: Config, default: int, *keys: str, most: int = 1 << 20) -> int:
    """Under the first key that is set. 0 and -1 leave it unset; of a list, the largest counts."""
    for key in keys:
        value = config.values.get(key)
        listed = value if isinstance(value, list) and 0 < len(value) <= MOST_LAYERS else [value]
        size = max(config.overridden(**{key: one}).integer(key, 0, least=-1, most=most) for one in listed)
        if size > 0:
            return size
    return default


def _required(config: Config, from_headers: int, *keys: str, most: int = 1 << 20) -> int:
    size = _size(config, from_headers, *keys, most=most)
    if not 0 < size <= most:
        key = next((key for key in keys if key in config.values), keys[0])
        raise config.complaint(key, "a language model's size, as there are no weights that show it")
    return size


def _attention(config: Config, hidden_size: int) -> Attention | MLA | None:
    heads = _size(config, 0, *_HEADS, most=1024)
    if not heads or (config.values.get("model_type") == "mamba2"):
        return None
    size = _size(config, max(1, hidden_size // heads), "head_dim", "kv_channels", most=1 << 14)
    if rank := _size(config, 0, "kv_lora_rank", most=1 << 14):
        nope_dim, rope_dim, value = (
            _size(config, usual, key, most=1 << 14)
            for key, usual in (("qk_nope_head_dim", size), ("qk_rope_head_dim", 0), ("v_head_dim", size))
        )
        q_lora_rank, rope = _size(config, 0, "q_lora_rank") or None, Rope((1.0,) * (rope_dim // 2))
        return MLA(heads, rank, nope_dim, value, 1.0, rope, q_lora_rank, bias=False)
    one = config.values.get("multi_query") is True and not config.values.get("new_decoder_architecture")
    return Attention(heads, 1 if one else _size(config, heads, *_KV_HEADS, most=1024), size, 1.0, Rope(()))


def _state_space(config: Config, hidden_size: int) -> GatedDeltaNet:
    """A state-space layer holds as much as one Gated DeltaNet head with that many keys and values."""
    if config.has("linear_num_value_heads"):
        return gated_delta_net(config)
    state = _size(config, 0, *_STATE, most=1 << 14)
    inner = hidden_size * _size(config, 2 if state else 1, "expand", "mamba_expand", most=64)
    conv_kernel_size = _size(config, 4, "conv_kernel", "mamba_d_conv", "conv_L_cache", most=1024)
    return GatedDeltaNet(1, 1, state or 1, inner, conv_kernel_size)


def _feed_forward(config: Config, hidden_size: int) -> MLP | MoE:
    keys = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
    mlp = MLP(_size(config, 8 * hidden_size // 3, *keys))
    count = _size(
        config, 0, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", most=1 << 16
    )
    if count < 2:
        return mlp
    per_token = _size(config, 2, "num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk", most=count)
    each = _size(config, mlp.intermediate_size, "moe_intermediate_size", "expert_intermediate_size")
    shared = each * _size(config, 0, "n_shared_experts", "num_shared_experts", most=64)
    shared = _size(config, shared, "shared_expert_intermediate_size", "shared_intermediate_size")
    return MoE(count, per_token, each, Routing(renormalise=True), MLP(shared) if shared else None)


def _kinds(config: Config, count: int) -> list[str] | None:
    for key in filter(config.has, _KIND_LISTS):
        if len(listed := config.texts(key)) != count:
            raise config.complaint(key, f"a kind for each of the {count} layers")
        return [_KINDS.get(kind, FULL) for kind in listed]
    if type(config.values.get("sliding_window_pattern")) is int:
        pattern = _size(config, 1, "sliding_window_pattern")
        return [SLIDING if (layer + 1) % pattern else FULL for layer in range(count)]
    return None


def _projected_rows(tensors: Tensors, query_width: int) -> dict[int, int]:
    """How many keys and values each layer makes of a token, where the headers show it."""
    rows: dict[int, dict[str, int]] = {}
    for name, tensor in tensors.items():
        if len(tensor.shape) == 2 and (matrix := _PROJECTION.search(name)) and (layer := LAYER.search(name)):
            # One that is fused with the queries' may be stored transposed.
            size = tensor.shape[0] if matrix["part"] else (max(tensor.shape) - query_width) // 2
            if min(*tensor.shape, size) > 1:
                rows.setdefault(int(layer[1]), {})[matrix["part"]] = size
    return {layer: 2 * sum(found.values()) // len(found) for layer, found in rows.items()}


def _mixers(
    config: Config, count: int, hidden_size: int, tensors: Tensors, assumed: list[str]
) -> list[Mixer]:
    attention, kinds = _attention(config, hidden_size), _kinds(config, count)
    rows = _projected_rows(
        tensors, attention.query_width if isinstance(attention, Attention) else hidden_size
    )
    window = _size(config, 0, "sliding_window", "attention_chunk_size", most=1 << 30)
    window *= config.values.get("use_sliding_window") is not False
    if window and not kinds:
        assumed.append("no layer uses its window, since the config does not say which do")
    if rows and not isinstance(attention, MLA):
        size = math.gcd(128, *(both // 2 for both in rows.values()))
        attention = attention or Attention(max(1, hidden_size // 128), 1, size, 1.0, Rope(()))
        assumed.append("keys and values are as wide as their matrices in the headers")
    owners = count - _size(config, 0, "num_kv_shared_layers", most=count)

    def mixer(layer: int, kind: str) -> Mixer:
        if attention is None or kind == LINEAR or (rows and not kinds and layer not in rows):
            return _state_space(config, hidden_size)
        if isinstance(attention, MLA):
            return attention
        return replace(
            attention,
            kv_heads=-(-rows.get(layer, attention.kv_cache_width) // (2 * attention.head_dim)),
            sliding_window=window if window and kind == SLIDING else None,
            kv_shared_with=0 if layer >= owners or kind == _NO_CACHE else None,
        )

    return [mixer(layer, kind) for layer, kind in enumerate(kinds or [FULL] * count)]


def _described(mixer: Mixer) -> str:
    if isinstance(mixer, GatedDeltaNet):
        return "with a state of fixed size"
    if not mixer.kv_cache_width:
        return "with no KV cache"
    reach = f"of the last {mixer.sliding_window:,} tokens" if mixer.sliding_window else "token"
    return f"caching {mixer.kv_cache_width:,} numbers for each {reach}"


def infer_spec(
    whole: Config, stored: Tensors, asked_context: int | str | None
) -> tuple[ModelSpec, list[str]]:
    """The spec, and what it assumes, in clauses."""
    config = next((whole.section(key) for key in _TEXT_SECTIONS if whole.has(key)), whole)
    tensors = {name: tensor for key, tensor in stored.items() if (name := text_name(key))}
    tables = (tensor.shape for name, tensor in tensors.items() if TABLE.search(name))
    rows, columns = max((shape for shape in tables if len(shape) == 2), default=(0, 0))
    listed = max(len(config.texts(key)) for key in _KIND_LISTS)
    last = max((int(layer[1]) for name in tensors if (layer := LAYER.search(name))), default=-1)
    hidden_size = _required(config, columns, *_HIDDEN_SIZE)
    count = _required(config, listed or last + 1, *_LAYERS, most=MOST_LAYERS)
    vocab_size = _required(config, rows, "vocab_size", "padded_vocab_size", most=1 << 24)

    assumed: list[str] = []
    mixers, mlp = _mixers(config, count, hidden_size, tensors, assumed), _feed_forward(config, hidden_size)
    counts = Counter(map(_described, mixers)).most_common(4)
    assumed.insert(0, "it has " + " and ".join(f"{n} layer{'s' * (n > 1)} {kind}" for kind, n in counts))
    dense_layers = _size(config, 0, "first_k_dense_replace", most=MOST_LAYERS)
    dense = MLP(_size(config, 8 * hidden_size // 3, "intermediate_size"))
    if not (limit := _size(config, 0, *_CONTEXT, most=1 << 30)):
        limit = asked_context if isinstance(asked_context, int) else _UNSTATED_CONTEXT
        assumed.append(f"it can take {limit:,} tokens")
    tied = whole.boolean("tie_word_embeddings", config.boolean("tie_word_embeddings", True))
    assumed.append(
        "its weights are those in its headers" if tensors else "its matrices are shaped as a Llama's"
    )
    spec = ModelSpec(
        architecture=whole.text("model_type"),
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        layers=tuple(Layer(mixer, dense if at < dense_layers else mlp) for at, mixer in enumerate(mixers)),
        norm_epsilon=1e-6,
        tied_embeddings=not has_head(tensors) if tensors else tied,
        max_model_len=max(2, limit),
    )
    return spec, assumed
