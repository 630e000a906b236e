"""From a config and its processor's, or from an mmproj file's keys, to a `Tower`."""

import math
from dataclasses import replace
from typing import Any

from ....kernels.interface import Ungated
from ...checkpoint.config import Config
from ...checkpoint.schemes import Tensors
from ...errors import NotNative, brief
from ..spec import ModelSpec
from .spec import Family, Tower

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "qwen3_5"),
    **dict.fromkeys(("idefics3", "smolvlm"), "smolvlm"),
    "gemma3": "gemma3",
    "gemma4": "gemma4",
}
# By the architecture that a GGUF model is read as: its family, and the projector_type of its mmproj file.
GGUF_FAMILIES: dict[str, tuple[Family, str]] = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), ("qwen3_5", "qwen3vl_merger")),
    "llama": ("smolvlm", "idefics3"),
    "gemma3_text": ("gemma3", "gemma3"),
    "gemma4_text": ("gemma4", "gemma4v"),
}
_ACTIVATIONS: dict[str, Ungated] = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_SIZES = {  # hidden, intermediate, layers and heads, where a config leaves them out
    "qwen3_5": (1152, 4304, 27, 16),
    "gemma3": (768, 3072, 12, 12),
    "gemma4": (768, 3072, 16, 12),
    "smolvlm": (1152, 3072, 12, 16),
}
_QWENS_TOKENS = 1024  # a megapixel. Its own processor allows sixteen


def tower_of(family: Family, config: Config, processor: Config, text: ModelSpec) -> Tower:
    own, (hidden_size, intermediate_size, layers, heads) = config.section("vision_config"), _SIZES[family]
    activation = own.text("hidden_act", own.text("hidden_activation", "gelu_pytorch_tanh"))
    if activation not in _ACTIVATIONS or (family == "gemma4" and activation == "gelu"):
        raise NotNative(f"the activation {brief(activation)}")
    hidden_size = own.integer("hidden_size", hidden_size, most=1 << 14)
    heads = own.integer("num_attention_heads", own.integer("num_heads", heads), most=128)
    head_dim = own.integer("head_dim", max(1, hidden_size // heads), most=256)
    if heads * head_dim != hidden_size or own.integer("num_key_value_heads", heads) != heads or head_dim % 4:
        raise NotNative("heads that do not divide it evenly")
    shared: dict[str, Any] = {
        "family": family,
        "hidden_size": hidden_size,
        "layers": own.integer("num_hidden_layers", own.integer("depth", layers), most=256),
        "heads": heads,
        "intermediate_size": own.integer("intermediate_size", intermediate_size, most=1 << 17),
        "output_size": text.hidden_size,
        "epsilon": own.number("layer_norm_eps", own.number("rms_norm_eps", 1e-6)),
        "patch_size": own.integer("patch_size", 32 if family == "smolvlm" else 16, most=64),
        "activation": _ACTIVATIONS[activation],
    }
    if family != "gemma4":
        shared |= {name: _by_channel(processor, f"image_{name}") for name in ("mean", "std")}
    details = {"qwen3_5": _qwen3_5, "gemma4": _gemma4}.get(family, _siglip)
    return Tower(**shared, **details(config, processor, shared["patch_size"]))


def _by_channel(processor: Config, key: str) -> tuple[float, ...]:
    if len(values := processor.numbers(key) or [0.5] * 3) != 3 or (key == "image_std" and not all(values)):
        raise processor.complaint(key, "three numbers")
    return tuple(values)


def _theta(own: Config, usual: float) -> float:
    return own.section("rope_parameters").number("rope_theta", usual)


def _qwen3_5(config: Config, processor: Config, patch_size: int) -> dict[str, Any]:
    own, text = config.section("vision_config"), config.section("text_config")
    if own.values.get("deepstack_visual_indexes"):
        raise NotNative("DeepStack")
    sections = text.section("rope_parameters").numbers("mrope_section") or text.numbers("mrope_section")
    least = processor.integer("min_pixels", processor.section("size").integer("shortest_edge", 1 << 16))
    return {
        "merge": own.integer("spatial_merge_size", 2, most=8),
        "table_rows": own.integer("num_position_embeddings", 2304),
        "most_tokens": _QWENS_TOKENS,
        "least_pixels": least,
        "frames": own.integer("temporal_patch_size", 2, most=8),
        "rope_theta": _theta(own, 10_000),
        "mrope_sections": (*map(int, sections[:3]),) if sections[2:] else (11, 11, 10),
    }


def _gemma4(config: Config, processor: Config, patch_size: int) -> dict[str, Any]:
    own, text = config.section("vision_config"), config.section("text_config")
    return {
        "merge": own.integer("pooling_kernel_size", 3, most=8),
        "table_rows": 2 * own.integer("position_embedding_size", 10_240),
        "most_tokens": processor.integer("max_soft_tokens", 280, most=4096),
        "rope_theta": _theta(own, 100),
        "channels_last": True,
        "clamps": own.boolean("use_clipped_linears"),
        "standardises": own.boolean("standardize"),
        "both_ways": "sliding" if text.values.get("use_bidirectional_attention") == "vision" else "",
    }


def _siglip(config: Config, processor: Config, patch_size: int) -> dict[str, Any]:
    """Gemma 3's, or SmolVLM's."""
    side = config.section("vision_config").integer("image_size", 224, least=patch_size, most=2048)
    patches, is_gemma = side // patch_size, config.text("model_type") == "gemma3"
    if is_gemma:
        merge, tiles = patches // math.isqrt(config.integer("mm_tokens_per_image", 256)), 1
    else:
        across = processor.section("size").integer("longest_edge", 4 * side, most=4096) // side
        merge = config.integer("scale_factor", 2)
        tiles = 1 + across**2 * (across > 1 and processor.boolean("do_image_splitting", True))
    if not merge or patches % merge:
        raise NotNative("patches that its tokens do not divide evenly")
    return {
        "merge": merge,
        "table_rows": patches**2,
        "most_tokens": tiles * (patches // merge) ** 2,
        "tile_side": side,
        "both_ways": "all" if is_gemma else "",
    }


def tower_of_mmproj(family: Family, keys: Config, tensors: Tensors, config: Config, text: ModelSpec) -> Tower:
    """`config` is the language model's, and `tensors` have the names that `weights.py` gives them."""

    def key(name: str) -> Any:
        return keys.values.get(f"clip.vision.{name}")

    def count(name: str) -> int:
        return math.prod(tensors[name].shape) if name in tensors else 0

    size, merge = keys.integer("clip.vision.embedding_length"), key("projector.scale_factor")
    side, patch_size = keys.integer("clip.vision.image_size", least=0), keys.integer("clip.vision.patch_size")
    table_rows, layers = count("position_embd.weight") // size, key("is_deepstack_layers")
    vision = {
        "hidden_size": size,
        "intermediate_size": count("0.ffn_up.weight") // size,
        "num_hidden_layers": key("block_count"),
        "num_attention_heads": key("attention.head_count"),
        # For Qwen, the converter writes the language model's.
        "layer_norm_eps": None if family == "qwen3_5" else key("attention.layer_norm_epsilon"),
        "patch_size": patch_size,
        "image_size": side,
        "spatial_merge_size": key("spatial_merge_size"),
        "pooling_kernel_size": merge,
        "num_position_embeddings": table_rows,
        "position_embedding_size": table_rows // 2,
        "use_clipped_linears": "0.attn_q.input_min" in tensors,
        "standardize": "std_bias" in tensors,
        "deepstack_visual_indexes": isinstance(layers, list) and any(layers),
    }
    tokens = (side // patch_size // keys.integer("clip.vision.projector.scale_factor", 4)) ** 2
    whole: dict[str, Any] = {"model_type": family, "scale_factor": merge, "mm_tokens_per_image": tokens}
    whole |= {"vision_config": vision, "text_config": dict(config.values)}
    processor = {name: key(name) for name in ("image_mean", "image_std")}
    processor["size"] = {"longest_edge": key("preproc_image_size")}
    tower = tower_of(family, Config(keys.file, whole), Config(keys.file, processor), text)
    return replace(tower, frames_apart=tower.frames > 1, channels_last=False)
