"""From a GGUF file's keys to the config that Hugging Face's format would have."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ....errors import BadCheckpoint, Unsupported, brief
from ...block_types import BY_NAME
from ...config import Config
from ..interface import StoredTensor
from .bert import bert_config

Values = dict[str, Any]
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_NEVER = 1e29  # divides a frequency that does not rotate
_PLAIN_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "routed_scaling_factor": "expert_weights_scale",
    "first_k_dense_replace": "leading_dense_block_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "final_logit_softcapping": "final_logit_softcapping",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "full_attention_interval": "full_attention_interval",
    "gguf_pooling_type": "pooling_type",
}
# What llama.cpp assumes where a key is absent. transformers would assume DeepSeek-V3's own values.
_MOE_DEFAULTS = {
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1,
    "first_k_dense_replace": 0,
    "n_shared_experts": 0,
}
_SCALING_KEYS = {
    "original_max_position_embeddings": ("original_context_length",),
    "beta_fast": ("yarn_beta_fast", "beta_fast"),  # the second is Ollama's
    "beta_slow": ("yarn_beta_slow", "beta_slow"),
    "truncate": ("yarn_truncate",),
}


@dataclass(frozen=True)
class _File:
    keys: Config  # without the architecture's prefix
    tensors: Mapping[str, StoredTensor]
    read: Callable[[StoredTensor], list[float]]

    @property
    def layers(self) -> int:
        """Any further blocks are an MTP head."""
        count = self.keys.integer("block_count", most=1024)
        return count - self.keys.integer("nextn_predict_layers", 0, least=0, most=count - 1)

    @property
    def head_dim(self) -> int:
        usual = self.keys.integer("embedding_length") // self.largest("attention.head_count")
        return self.keys.integer("attention.key_length", usual)

    def has(self, name: str) -> bool:
        """Whether any layer has this tensor."""
        return any(f"blk.{layer}.{name}" in self.tensors for layer in range(self.layers))

    def by_layer(self, key: str) -> list[Any]:
        """A key may have one value, or one for each layer."""
        value = self.keys.values.get(key)
        if not isinstance(value, list):
            return [value] * self.layers
        if len(value) < self.layers:
            raise self.keys.complaint(key, f"one value, or one for each of the {self.layers} layers")
        return value[: self.layers]

    def largest(self, key: str) -> int:
        return (
            max(self.keys.overridden(**{key: each}).integer(key, least=0) for each in self.by_layer(key)) or 1
        )

    def factors(self, name: str) -> list[float]:
        return [min(factor, _NEVER) for factor in self.read(self.tensors[f"{name}.weight"])]

    def rope(self, theta: float = 10_000) -> Values:
        keys = self.keys
        rope: Values = {"rope_theta": keys.number("rope.freq_base", theta)}
        for name, spellings in _SCALING_KEYS.items():
            for key in filter(keys.has, (f"rope.scaling.{each}" for each in spellings)):
                rope[name] = keys.values[key]
        # 0 means no scaling. The second key is from 2023.
        if factor := keys.number(
            "rope.scaling.factor", keys.number("rope.scale_linear", 0, above=-1), above=-1
        ):
            rope["factor"] = factor
        if "rope_freqs.weight" in self.tensors:
            return rope | {"rope_type": "divided", "factors": self.factors("rope_freqs")}
        kind = keys.text("rope.scaling.type", "linear")
        return rope | {
            "rope_type": "default" if kind == "none" or (kind == "linear" and not factor) else kind
        }

    def partial_rope(self) -> Values:
        rotated = self.keys.integer("rope.dimension_count", self.head_dim)
        return {"partial_rotary_factor": (rotated + 0.5) / self.head_dim} if rotated != self.head_dim else {}

    def window(self) -> int | None:
        return self.keys.integer("attention.sliding_window", 0, least=0, most=1 << 30) or None


def _llama(file: _File) -> Values:
    if file.keys.integer("expert_count", 0, least=0):
        return {"model_type": "mixtral", "rope_interleave": True, "sliding_window": None}
    biases = {"attention_bias": file.has("attn_output.bias"), "mlp_bias": file.has("ffn_down.bias")}
    return {"model_type": "llama", "rope_interleave": True, **biases}


def _mistral3(file: _File) -> Values:
    keys, rope = file.keys, file.rope()
    beta = keys.values.get("attention.temperature_scale", keys.values.get("rope.scaling_beta"))
    strength = keys.values.get(
        "rope.scaling.yarn_log_multiplier", keys.values.get("rope.scaling.mscale_all_dim")
    )
    rope |= {"llama_4_scaling_beta": beta, "mscale": 1.0, "mscale_all_dim": strength}
    return {"model_type": "ministral3", "rope_interleave": True, "rope_parameters": rope}


def _phi3(file: _File) -> Values:
    rope = file.rope() | file.partial_rope()
    original = file.keys.values.get("rope.scaling.original_context_length")
    if {"rope_factors_long.weight", "rope_factors_short.weight"} <= file.tensors.keys():
        rope |= {f"{kind}_factor": file.factors(f"rope_factors_{kind}") for kind in ("long", "short")}
        rope |= {
            "rope_type": "longrope",
            "attention_factor": file.keys.values.get("rope.scaling.attn_factor"),
        }
    values = {"rope_parameters": rope, "original_max_position_embeddings": original}
    return {"model_type": "phi3", "sliding_window": file.window(), **values}


def _qwen(model_type: str) -> Callable[[_File], Values]:
    def values(file: _File) -> Values:
        dense = [layer for layer in range(file.layers) if f"blk.{layer}.ffn_down.weight" in file.tensors]
        bias = file.has("attn_output.bias")
        return {
            "model_type": model_type,
            "norm_topk_prob": True,
            "mlp_only_layers": dense,
            "attention_bias": bias,
        }

    return values


def _qwen3_5(model_type: str, *, tiled: bool = True) -> Callable[[_File], Values]:
    def values(file: _File) -> Values:
        keys, linear = file.keys, (f"blk.{layer}.ssm_a" in file.tensors for layer in range(file.layers))
        return _qwen(model_type)(file) | {
            "layer_types": [_LINEAR if each else _FULL for each in linear],
            "linear_value_head_dim": keys.integer("ssm.inner_size") // keys.integer("ssm.time_step_rank"),
            "mrope_section": keys.values.get("rope.dimension_sections"),
            "linear_qkvz_split": not file.has("ssm_in.weight"),
            "linear_value_heads_tiled": keys.boolean("ssm.v_head_reordered", tiled),
            "rope_parameters": file.rope() | {"partial_rotary_factor": 1.0} | file.partial_rope(),
        }

    return values


def is_ollamas_gemma3(keys: Config, prefix: str = "gemma3.") -> bool:
    """Its converter leaves out the chat template and RoPE's scaling, and writes keys of its own."""
    own = ("mm.tokens_per_image", "vision.block_count", "rope.global.freq_base", "rope.local.freq_base")
    return any(keys.has(prefix + key) for key in own)


def _gemma3(file: _File) -> Values:
    keys, full = file.keys, file.rope(file.keys.number("rope.global.freq_base", 1e6))
    if is_ollamas_gemma3(keys, "") and keys.integer("context_length") >= 131_072 and "factor" not in full:
        full |= {"rope_type": "linear", "factor": 8}
    local = keys.number("rope.freq_base_swa", keys.number("rope.local.freq_base", 1e4))
    # No key says so, but the 27B scales its scores by hidden_size / heads.
    wide = keys.integer("embedding_length") // file.largest("attention.head_count")
    pattern = keys.values.get("attention.sliding_window_pattern")
    return {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": wide if file.layers == 62 else file.head_dim,
        "sliding_window": file.window(),
        "rope_parameters": {_FULL: full, _SLIDING: {"rope_theta": local}},
        **({"layer_types": _window_types(file)} if isinstance(pattern, list) else {}),
        **({"sliding_window_pattern": pattern} if isinstance(pattern, int) else {}),
    }


def _window_types(file: _File) -> list[str]:
    return [_SLIDING if each else _FULL for each in file.by_layer("attention.sliding_window_pattern")]


def _gemma4(file: _File) -> Values:
    keys, kinds = file.keys, _window_types(file)
    sizes, shared = (
        file.by_layer("feed_forward_length"),
        keys.integer("attention.shared_kv_layers", 0, least=0),
    )
    head_dims = {_FULL: file.head_dim, _SLIDING: keys.integer("attention.key_length_swa", file.head_dim)}
    layers = enumerate(zip(kinds, file.by_layer("attention.head_count_kv"), strict=True))
    inputs = file.tensors.get("per_layer_token_embd.weight")
    owners = range(max(0, file.layers - shared))
    return {
        "model_type": "gemma4_text",
        "layer_types": kinds,
        "sliding_window": file.window(),
        "per_layer_config": {
            str(layer): {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads}
            for layer, (kind, kv_heads) in layers
        },
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "num_kv_shared_layers": shared,
        "attention_k_eq_v": any(f"blk.{layer}.attn_v.weight" not in file.tensors for layer in owners),
        "use_bidirectional_attention": None if inputs else "vision",
        "enable_moe_block": file.has("ffn_gate_inp.weight"),
        "top_k_experts": keys.values.get("expert_used_count"),
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": inputs.shape[0] if inputs else 0,
        "rope_parameters": {
            _FULL: file.rope(1e6),
            _SLIDING: {"rope_theta": keys.number("rope.freq_base_swa", 1e4)},
        },
    }


def _deepseek2(file: _File, head_suffix: str = "_mla") -> Values:
    """A head's sizes are under the keys with `head_suffix`, and the latent's under the others."""
    keys, rope, rotated = file.keys, file.rope(), file.keys.integer("rope.dimension_count")
    key_dim, value_dim = (
        keys.integer(f"attention.{side}_length{head_suffix}", keys.values.get(f"attention.{side}_length"))
        for side in ("key", "value")
    )
    if strength := 10 * keys.number("rope.scaling.yarn_log_multiplier", 0, above=-1):
        rope |= {"mscale": strength, "mscale_all_dim": strength}
    sigmoid, groups = file.has("exp_probs_b.bias"), keys.integer("expert_group_count", 1, least=0)
    return {
        "model_type": "deepseek_v3" if sigmoid else "deepseek_v2",
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_dim - rotated,
        "v_head_dim": value_dim,
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0, least=0) or None,
        "kv_b_proj_split": file.has("attn_k_b.weight"),
        "topk_method": "noaux_tc" if sigmoid else "group_limited_greedy" if groups > 1 else "greedy",
        "norm_topk_prob": keys.boolean("expert_weights_norm"),
        "rope_parameters": rope,
    }


def _glm4_moe(file: _File) -> Values:
    return {
        "model_type": "glm4_moe",
        "attention_bias": file.has("attn_q.bias"),
        "use_qk_norm": file.has("attn_q_norm.weight"),
        "norm_topk_prob": file.keys.boolean("expert_weights_norm"),
        "rope_parameters": file.rope() | {"partial_rotary_factor": 1.0} | file.partial_rope(),
    }


def _gpt_oss(file: _File) -> Values:
    down = file.tensors.get("blk.0.ffn_down_exps.weight")
    return {
        "model_type": "gpt_oss",
        "intermediate_size": down.shape[-1] if down else None,
        "sliding_window": file.window(),
        "rope_parameters": {"truncate": False} | file.rope(150_000) | {"rope_type": "yarn"},
    }


_ARCHITECTURES: dict[str, Callable[[_File], Values]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "qwen2": _qwen("qwen2"),
    "qwen3": _qwen("qwen3"),
    "qwen3moe": _qwen("qwen3_moe"),
    "qwen35": _qwen3_5("qwen3_5_text"),
    "qwen35moe": _qwen3_5("qwen3_5_moe_text"),
    "qwen3next": _qwen3_5("qwen3_next", tiled=False),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "deepseek2": _deepseek2,
    "glm4moe": _glm4_moe,
    "glm4moelite": partial(_deepseek2, head_suffix=""),  # Ollama's
    "gpt-oss": _gpt_oss,
    "gptoss": _gpt_oss,  # Ollama's
    "bert": lambda file: bert_config(file.keys, file.tensors),
}


def translate_config(
    all_keys: Config, tensors: Mapping[str, StoredTensor], read: Callable[[StoredTensor], list[float]]
) -> Config:
    """`read` gives a small tensor's numbers: RoPE's scaling is stored as one."""
    if (architecture := all_keys.text("general.architecture")) not in _ARCHITECTURES:
        raise Unsupported(
            f"{all_keys.file} has the architecture {brief(architecture)}, which cannot run from GGUF.",
            "Use the model's safetensors, which may run through transformers. "
            f"From GGUF, snugllm runs {', '.join(_ARCHITECTURES)}.",
        )
    if "token_embd.weight" not in tensors:
        found = f"{all_keys.file} has no token_embd.weight, so it is not a whole model."
        raise BadCheckpoint(found, "Give a model's GGUF file.")
    prefix = f"{architecture}."
    own = {
        key.removeprefix(prefix): value for key, value in all_keys.values.items() if key.startswith(prefix)
    }
    file = _File(Config(all_keys.file, own, prefix), tensors, read)
    plain = {
        name: file.largest(key) if isinstance(own[key], list) else own[key]
        for name, key in _PLAIN_KEYS.items()
        if key in own
    }
    values = (
        _MOE_DEFAULTS
        | plain
        | {
            "num_hidden_layers": file.layers,
            "num_key_value_heads": plain.get("num_key_value_heads", plain.get("num_attention_heads")),
            "head_dim": file.head_dim,
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in tensors,
            "rope_parameters": file.rope(),
            **quantization_of(tensors),
            **_ARCHITECTURES[architecture](file),
        }
    )
    return Config(all_keys.file, values, spellings={name: prefix + key for name, key in _PLAIN_KEYS.items()})


def quantization_of(tensors: Mapping[str, StoredTensor]) -> Values:
    """A file mixes block types. It goes by the one that holds the most bytes."""
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += tensor.size_bytes * bool(BY_NAME[tensor.dtype].quant)
    [(mostly, size_bytes)] = sizes.most_common(1)
    return {"quantization_config": {"quant_method": "gguf", "mostly": mostly}} if size_bytes else {}
