"""Mistral's `params.json`, translated into the config that transformers would have for its text model."""

import re
from typing import Any

from ...errors import Unsupported, brief
from ..config import Config
from .mistral_names import matrix_modules, module_name

_SIZES = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "intermediate_size": "hidden_dim",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
}
_OWN_KEYS = _SIZES | {
    "rms_norm_eps": "norm_eps",
    "num_local_experts": "moe.num_experts",
    "num_experts_per_tok": "moe.num_experts_per_tok",
}
# What Mixtral's experts amount to, in the keys of later models.
_PLAIN_EXPERTS = {
    "num_shared_experts": 0,
    "first_k_dense_replace": 0,
    "route_every_n": 1,
    "routed_scale": 1,
    "num_expert_groups": 1,
    "num_expert_groups_per_tok": 1,
}
_ACTIVATION_SCHEMES = {"TENSOR": "static", "NO_SCALES": "dynamic"}
_ORIGINAL = "original_max_position_embeddings"
_UNSTATED_CONTEXT = 131_072
_LONGEST = 1 << 30
_MOST_EXPERTS = 1 << 15


def translate_params(params: Config, sibling: Config) -> Config:
    """`sibling` is config.json, which may be empty. It knows the context limit and dtype better."""
    _refuse_other_architectures(params)
    values: dict[str, Any] = {key: params.integer(own) for key, own in _SIZES.items()}
    values |= {
        "model_type": "ministral3" if params.values.get("llama_4_scaling") else "mistral",
        "rms_norm_eps": params.number("norm_eps"),
        "tie_word_embeddings": params.boolean("tied_embeddings"),
        "max_position_embeddings": _context_limit(params, sibling),
        "rope_parameters": _rope_parameters(params),
    }
    values |= _windows(params) | _experts(params) | _dtype(sibling)
    if quantization := _quantization(params):
        values["quantization_config"] = quantization
    return Config(params.file, values, spellings=_OWN_KEYS)


def _unsupported(section: Config, key: str, what: str, fix: str = "Use another model.") -> Unsupported:
    found = f"In {section.file}, {section.prefix}{key} is {brief(section.values.get(key))}"
    return Unsupported(f"{found}, and snugllm cannot run {what} from Mistral's format.", fix)


def _refuse_other_architectures(params: Config) -> None:
    if params.text("model_type", "transformer").lower() != "transformer":
        raise _unsupported(params, "model_type", "anything but a transformer")
    for key, what in (("qk_nope_head_dim", "latent attention (MLA)"), ("lora", "an unmerged LoRA adapter")):
        if params.has(key):
            raise _unsupported(params, key, what)
    if not params.boolean("causal", True):
        raise _unsupported(params, "causal", "an encoder")


def _context_limit(params: Config, sibling: Config) -> int:
    stated = "max_position_embeddings"
    places = ((sibling.section("text_config"), stated), (sibling, stated), (params, stated))
    for config, key in (*places, (params, "max_seq_len")):
        if config.has(key):
            return config.integer(key, most=_LONGEST)
    return _UNSTATED_CONTEXT


def _dtype(sibling: Config) -> dict[str, Any]:
    stated = sibling.values.get("dtype") or sibling.values.get("torch_dtype")
    return {"dtype": stated} if stated in ("bfloat16", "float16", "float32") else {}


def _rope_parameters(params: Config) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": params.number("rope_theta", 1e6, above=1)}
    if (yarn := params.section("yarn")).values:
        rope |= {
            "rope_type": "yarn",
            "factor": yarn.number("factor"),
            _ORIGINAL: yarn.integer(_ORIGINAL, most=_LONGEST),
            "beta_fast": yarn.number("beta", 32),
            "beta_slow": yarn.number("alpha", 1),
        }
        if not yarn.boolean("apply_scale", True):
            rope["attention_factor"] = 1.0
    if (scaling := params.section("llama_4_scaling")).values:
        length = scaling.integer(_ORIGINAL, most=_LONGEST)
        if rope.setdefault(_ORIGINAL, length) != length:
            raise _unsupported(scaling, _ORIGINAL, f"a length other than yarn's {rope[_ORIGINAL]}")
        rope["llama_4_scaling_beta"] = scaling.number("beta", above=-1)
    return rope


def _windows(params: Config) -> dict[str, Any]:
    """A list is repeated over the layers, and null in it means full attention."""
    key = "sliding_window" if params.has("sliding_window") else "_sliding_window"
    stated, layers = params.values.get(key), params.integer("n_layers", most=1024)
    if params.has("_sliding_window") and params.values["_sliding_window"] != stated:
        raise params.complaint("_sliding_window", "left out, as there is a sliding_window")
    pattern = [
        int(entry) if isinstance(entry, str) and re.fullmatch(r"[0-9]{1,10}", entry) else entry
        for entry in (stated if isinstance(stated, list) else [stated])
    ]
    if not all(entry is None or (type(entry) is int and 0 < entry <= _LONGEST) for entry in pattern):
        raise params.complaint(key, "null, a number of tokens, or a list of those")
    if not pattern or layers % len(pattern):
        raise params.complaint(key, f"a list whose length divides the {layers} layers")
    if len(sizes := set(pattern) - {None}) > 1:
        raise _unsupported(params, key, "windows of several sizes")
    if not sizes:
        return {"sliding_window": None}
    kinds = ["sliding_attention" if entry else "full_attention" for entry in pattern]
    return {"sliding_window": sizes.pop(), "layer_types": kinds * (layers // len(pattern))}


def _experts(params: Config) -> dict[str, Any]:
    if not (moe := params.section("moe")).values:
        return {}
    for key, plain in _PLAIN_EXPERTS.items():
        if moe.has(key) and moe.values[key] != plain:
            raise _unsupported(moe, key, "experts other than Mixtral's")
    if params.values.get("llama_4_scaling"):
        raise _unsupported(params, "llama_4_scaling", "it together with experts")
    count = moe.integer("num_experts", most=1024)
    return {
        "model_type": "mixtral",
        "num_local_experts": count,
        "num_experts_per_tok": moe.integer("num_experts_per_tok", most=count),
        "intermediate_size": moe.integer("expert_hidden_dim", params.integer("hidden_dim"), most=1 << 20),
    }


def _quantization(params: Config) -> dict[str, Any]:
    block = params.section("quantization" if params.values.get("quantization") else "quantization_config")
    if not block.values:
        return {}
    known = "It reads fp8_e4m3 with tensor scales, and compressed-tensors."
    if block.has("quant_method") or block.has("config_groups"):
        if block.text("quant_method", "compressed-tensors").lower() != "compressed-tensors":
            raise _unsupported(block, "quant_method", "that quantisation", known)
        return _compressed_tensors(block, params)
    if block.text("qformat_weight").lower() != "fp8_e4m3":
        raise _unsupported(block, "qformat_weight", "that quantisation", known)
    if block.text("qscheme_weight", "TENSOR").upper() != "TENSOR":
        raise _unsupported(block, "qscheme_weight", "that quantisation", known)
    if (scheme := block.text("qscheme_act", "TENSOR").upper()) not in _ACTIVATION_SCHEMES:
        raise _unsupported(block, "qscheme_act", "that quantisation", known)
    return {"quant_method": "fp8", "activation_scheme": _ACTIVATION_SCHEMES[scheme]}


def _compressed_tensors(block: Config, params: Config) -> dict[str, Any]:
    experts = params.section("moe").integer("num_experts", 0, least=0)
    if experts * params.integer("n_layers") > _MOST_EXPERTS:  # each is about to be listed by name
        raise params.section("moe").complaint("num_experts", f"at most {_MOST_EXPERTS:,} over all n_layers")
    modules = list(matrix_modules(params.integer("n_layers"), experts))
    stated, groups = block.section("config_groups"), dict[str, object]()
    for name, group in stated.values.items():
        if isinstance(group, list):
            groups[name] = _module_list(stated, name, modules)
        else:
            section = stated.section(name)
            targets = {"targets": _module_list(section, "targets", modules)} if section.has("targets") else {}
            groups[name] = {**section.values, **targets}
    renamed = {"config_groups": groups, "ignore": _module_list(block, "ignore", modules)}
    return {**block.values, "quant_method": "compressed-tensors", **renamed}


def _module_list(section: Config, key: str, modules: list[str]) -> list[str]:
    entries = section.values.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise section.complaint(key, "a list of module names")
    try:
        return [_module_entry(entry, modules) for entry in entries]
    except (re.error, OverflowError, RecursionError):
        raise section.complaint(key, "a list of module names and valid regular expressions") from None


def _module_entry(entry: str, modules: list[str]) -> str:
    """A pattern cannot be reworded, so it becomes one that lists what it matched."""
    if not entry.startswith("re:"):
        return module_name(entry)
    matched = filter(re.compile(entry.removeprefix("re:")).match, modules)
    names = "|".join(re.escape(module_name(module)) for module in matched)
    return f"re:(?:{names})$" if names else entry  # some files already use Hugging Face's names
