"""What each layer of an unknown architecture is, in transformers' words for it."""

from collections.abc import Callable

from ...checkpoint.config import Config
from ..architectures.common import FULL, LINEAR, SLIDING
from .config_keys import listed, size

KIND_LISTS = ("layer_types", "layers_block_type")
CHUNKED, INDEXED, CONV = "chunked_attention", "indexed_attention", "conv"
HYBRID, HYBRID_SLIDING = "hybrid", "hybrid_sliding"  # attention and a recurrent state, side by side
ONLY_MLP, ONLY_MOE = "mlp", "moe"  # in a model whose layers each have a single block
WINDOWED = (SLIDING, CHUNKED, HYBRID_SLIDING)
KNOWN = (FULL, INDEXED, LINEAR, CONV, HYBRID, ONLY_MLP, ONLY_MOE, *WINDOWED)

_SYNONYMS = {
    **dict.fromkeys(("attention", "full", "global"), FULL),
    **dict.fromkeys(("sliding", "local", "sliding_window"), SLIDING),
    **dict.fromkeys(("mamba", "mamba2", "linear"), LINEAR),
    **dict.fromkeys(("deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse"), INDEXED),
    "recurrent": CONV,  # its state is a vector too
}
# Keys with an entry or a letter for each layer, which repeat if they run out.
_PATTERNS: dict[str, dict[object, str]] = {
    "hybrid_override_pattern": {"*": FULL, "M": LINEAR, "-": ONLY_MLP, "E": ONLY_MOE},
    "hybrid_layer_pattern": {0: FULL, 1: SLIDING},
    "attn_type_list": {0: LINEAR, 1: FULL},
    "sliding_window_pattern": {"G": FULL, "L": SLIDING},
}
# Keys that list the layers with full attention: the number of the first layer, and what the others are.
_FULL_LAYERS = {
    "full_attn_idxs": (0, CONV),
    "attn_layer_indices": (0, LINEAR),
    "gqa_layers": (0, LINEAR),
    "full_attn_layers": (1, LINEAR),
    "global_attn_idx": (0, SLIDING),
}
# Keys that make every Nth layer a full one, and what the others are.
_PERIODS = {
    **dict.fromkeys(("sliding_window_pattern", "global_attn_every_n_layers"), SLIDING),
    **dict.fromkeys(("full_attention_interval", "layer_group_size", "attn_layer_period"), LINEAR),
}


def layer_kinds(config: Config, count: int) -> list[str] | None:
    """None if the config does not say. A kind that is not `KNOWN` keeps its own name."""
    for key in filter(config.has, KIND_LISTS):
        kinds, drafting = config.texts(key), size(config, 0, "num_nextn_predict_layers")
        if len(kinds) not in (count, count + drafting):
            raise config.complaint(key, f"a kind for each of the {count} layers")
        names = _SYNONYMS | ({"attention": SLIDING} if config.has("attention_window_size") else {})
        return [names.get(kind, kind) for kind in kinds[:count]]
    rule = _rule(config)
    return [*map(rule, range(count))] if rule else None


def _rule(config: Config) -> Callable[[int], str] | None:
    """For a config that only the checkpoint's own code reads."""
    for key, names in _PATTERNS.items():
        if (pattern := config.values.get(key)) and isinstance(pattern, str | list):
            kinds = [names.get(each if isinstance(each, str | int) else None, key) for each in pattern]
            return lambda layer: kinds[layer % len(kinds)]
    for key, (first, other) in _FULL_LAYERS.items():
        if (full := listed(config, key)) is not None:
            return lambda layer: FULL if layer + first in full else other
    for key, other in _PERIODS.items():
        if type(config.values.get(key)) is int and (period := size(config, 0, key)):
            offset = config.integer("attn_layer_offset", period - 1, least=0)
            return lambda layer: FULL if layer % period == offset else other
    return None


def has_experts(config: Config, layer: int) -> bool:
    """Whether this layer of a mixture of experts has them, or else a dense MLP."""
    if (kinds := listed(config, "mlp_layer_types", "moe_layer_freq")) and layer < len(kinds):
        return kinds[layer] not in ("dense", 0)
    if (sparse := listed(config, "moe_layers")) is not None:
        return layer in sparse
    dense = ("first_k_dense_replace", "num_dense_layers", "num_dense_blocks", "moe_layer_start_index")
    period = size(config, 1, "expert_layer_period", "decoder_sparse_step", "interleave_moe_layer_step")
    return (
        layer >= size(config, 0, *dense)
        and layer not in (listed(config, "mlp_only_layers") or ())
        and layer % period == config.integer("expert_layer_offset", period - 1, least=0)
    )
