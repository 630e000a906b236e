"""Hugging Face's names for a GGUF file's tensors. Stacks of experts and fused matrices are taken apart."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

from ...config import Config
from ..interface import StoredTensor
from .bert import bert_tensors

_Named = Iterator[tuple[str, StoredTensor]]
_IN_LAYER = re.compile(r"blk\.(\d{1,4})\.(.+?)(\.weight|\.bias|\.scale)?")
# Encoders for images and audio, Ollama's MTP head, a reranker's rows of lm_head, and what is in the config.
_UNUSED = re.compile(r"(v|a|mm|mtp|cls)\.|rope_freqs\.|rope_factors_")
_OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_MLP = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_MODULES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **dict.fromkeys(("attn_output", "attn_out"), "self_attn.o_proj"),
    **{f"ffn_{part}": f"mlp.{name}" for part, name in _MLP.items()},
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{name}" for part, name in _MLP.items()},
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{name}" for part, name in _MLP.items()},
    "ffn_gate_inp": "mlp.gate",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    **{f"attn_{part}_b": f"self_attn.{part}_b_proj" for part in ("k", "v", "kv")},
}
# Tensors that are no module's weight or bias.
_WHOLE_NAMES = {
    **dict.fromkeys(("attn_sinks", "attn_sinks.weight"), "self_attn.sinks"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ssm_a": "linear_attn.A_log",
    **dict.fromkeys(("ssm_dt", "ssm_dt.bias"), "linear_attn.dt_bias"),
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
}
_GEMMA = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{number}": f"post_feedforward_layernorm_{number}" for number in (1, 2)},
    **{f"ffn_{part}_exps": f"experts.{{}}.{name}" for part, name in _MLP.items()},
    "ffn_gate_inp": "router.proj",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_QWEN_3_5 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    **{
        f"ssm_{name}": f"linear_attn.in_proj_{part}"
        for name, part in (("alpha", "a"), ("beta", "b"), ("ba", "ba"))
    },
    **{f"ssm_{name}": f"linear_attn.{name}" for name in ("conv1d", "norm")},
    "ssm_out": "linear_attn.out_proj",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{name}" for part, name in _MLP.items()},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_MTP = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}
_BY_MODEL_TYPE = {
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gpt_oss": {"ffn_gate_inp": "mlp.router"},
    **dict.fromkeys(("gemma3_text", "gemma4_text"), _GEMMA),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _QWEN_3_5),
}
_GEMMA_4_GAINS = ("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")  # the second is Ollama's
# The converter adds 1 to these models' norms.
_NORMS_PLUS_ONE = ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")


def renamed_tensors(config: Config, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """One that is not known keeps its name, and is refused under it."""
    model_type, renamed = config.text("model_type"), dict[str, StoredTensor]()
    if model_type == "bert":
        return bert_tensors(stored)
    for name, tensor in stored.items():
        if layer := _IN_LAYER.fullmatch(name):
            further = int(layer[1]) - config.integer("num_hidden_layers")  # which are an MTP head
            if further >= 0 and layer[2] in _MTP:
                renamed[f"mtp.{_MTP[layer[2]]}{layer[3]}"] = tensor
            else:
                prefix = f"mtp.layers.{further}" if further >= 0 else f"model.layers.{layer[1]}"
                inner = _in_layer(config, layer[2], layer[3] or "", tensor)
                renamed |= {f"{prefix}.{each}": part for each, part in inner}
        elif not _UNUSED.match(name):
            module, dot, suffix = name.partition(".")
            renamed[_OUTER.get(module, module) + dot + suffix] = tensor
    for name, tensor in renamed.items():
        is_norm = name.endswith("norm.weight") or name.startswith("mtp.pre_fc_norm")
        if is_norm and "linear_attn" not in name and model_type in _NORMS_PLUS_ONE:
            renamed[name] = replace(tensor, transform="plus_one")
    return renamed


def _in_layer(config: Config, module: str, suffix: str, tensor: StoredTensor) -> _Named:
    model_type, whole = config.text("model_type"), module + suffix
    modules = _MODULES | _BY_MODEL_TYPE.get(model_type, {})
    if whole in _WHOLE_NAMES:
        yield _WHOLE_NAMES[whole], replace(tensor, transform="minus_exp") if whole == "ssm_a" else tensor
    elif whole in _GEMMA_4_GAINS and model_type == "gemma4_text":
        yield "router.per_expert_scale", tensor
    elif module not in modules and (shares := _fused_parts(config, module)):
        names = (modules.get(part, part) + suffix for part in shares)
        yield from zip(names, _cut(tensor, [*shares.values()]), strict=True)
    elif module.endswith("_exps") and tensor.shape[0] <= 1024:
        fused = ("ffn_gate_exps", "ffn_up_exps") if module == "ffn_gate_up_exps" else (module,)
        yield from _experts_apart(tensor, [modules.get(each, each) + suffix for each in fused])
    else:
        yield modules.get(module, module) + suffix, tensor


def _experts_apart(stack: StoredTensor, names: list[str]) -> _Named:
    """Each expert has equal parts with these names. A model may have 70,000, so `replace` is too slow."""
    count, (rows, *columns) = stack.shape[0], stack.shape[1:] or (1,)
    shape, size_bytes = (rows // len(names), *columns), stack.size_bytes // max(1, count * len(names))
    for at, (expert, name) in enumerate(product(map(str, range(count)), names)):
        offset = stack.offset + at * size_bytes
        yield name.replace("{}", expert), StoredTensor(stack.file, stack.dtype, shape, offset, size_bytes)


def _fused_parts(config: Config, module: str) -> dict[str, int]:
    """The modules that the converter put one above the other, and their shares of the rows."""
    if module == "attn_qkv":
        heads, kv_heads = config.integer("num_attention_heads"), config.integer("num_key_value_heads")
        return {"attn_q": heads, "attn_k": kv_heads, "attn_v": kv_heads}
    if module == "attn_qkv_gate":
        keys, values = (
            config.integer(f"linear_num_{side}_heads") * config.integer(f"linear_{side}_head_dim")
            for side in ("key", "value")
        )
        return {"attn_qkv": 2 * keys + values, "attn_gate": values}
    return {"ssm_beta": 1, "ssm_alpha": 1} if module == "ssm_beta_alpha" else {}


def _cut(tensor: StoredTensor, shares: list[int]) -> Iterator[StoredTensor]:
    """Into runs of rows, in these proportions."""
    offset, total = tensor.offset, sum(shares)
    for share in shares:
        shape, size_bytes = (
            (tensor.shape[0] * share // total, *tensor.shape[1:]),
            tensor.size_bytes * share // total,
        )
        yield replace(tensor, shape=shape, offset=offset, size_bytes=size_bytes)
        offset += size_bytes
