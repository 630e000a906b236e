"""Architectures other than Llama, written with the `gguf` package, so that no build of llama.cpp is needed.

Most are in Ollama's dialect, which llama.cpp's converter does not write.
"""

from dataclasses import dataclass, field

import gguf
import pytest
import torch
import transformers
from torch.testing import assert_close

from support import our_logits, random_tokens, their_logits, write_model

TOKENS = random_tokens(30)
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 2, "head_dim": 16, "max_position_embeddings": 512, "rms_norm_eps": 1e-6}
KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "block_count": "num_hidden_layers",
    "attention.key_length": "head_dim",
    "context_length": "max_position_embeddings",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
MOE_KEYS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}


def halves_parted(name, tensor):
    if not name.endswith("experts.gate_up_proj"):
        return {name: tensor}
    gate, up = tensor.chunk(2, 1)
    return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}


def norms_plus_one(name, tensor):
    return {name: tensor + name.endswith("norm.weight")}


def alternates_parted(name, tensor):
    """gpt-oss's are transposed, and alternate between gate and up."""
    owner, _, last = name.rpartition(".")
    if not owner.endswith(".experts"):
        return {name: tensor}
    suffix, tensor = ("bias", tensor) if last.endswith("_bias") else ("weight", tensor.mT)
    if last.startswith("down"):
        return {f"{owner}.down_proj.{suffix}": tensor}
    return {f"{owner}.gate_proj.{suffix}": tensor[:, ::2], f"{owner}.up_proj.{suffix}": tensor[:, 1::2]}


def latent_parted(name, tensor):
    if "kv_b_proj" not in name:
        return halves_parted(name.replace("correction_bias", "correction.bias"), tensor)
    keys, values = tensor.view(4, 16 + 24, 32).split([16, 24], 1)
    return {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}


@dataclass
class Case:
    model_type: str
    names: gguf.MODEL_ARCH
    config: dict
    keys: dict  # None leaves one out
    convert: object = halves_parted
    renamed: dict = field(default_factory=dict)


CASES = {
    "qwen3moe": Case(
        "qwen3_moe",
        gguf.MODEL_ARCH.QWEN3MOE,
        MOE | {"num_experts": 4, "norm_topk_prob": True, "rope_parameters": {"rope_theta": 1e5}},
        MOE_KEYS | {"rope.freq_base": 1e5},
    ),
    # As Ollama publishes the 4B to the 27B: no key gives RoPE's bases, its scaling, or the epsilon.
    "gemma3": Case(
        "gemma3_text",
        gguf.MODEL_ARCH.GEMMA3,
        {
            "num_hidden_layers": 6,
            "max_position_embeddings": 131_072,
            "sliding_window": 9,
            "query_pre_attn_scalar": 16,
            "tie_word_embeddings": False,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
        {"attention.sliding_window": 9, "mm.tokens_per_image": 256, "attention.layer_norm_rms_epsilon": None},
        norms_plus_one,
    ),
    "gptoss": Case(
        "gpt_oss",
        gguf.MODEL_ARCH.GPT_OSS,
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9},
        {
            "expert_count": 4,
            "expert_used_count": 2,
            "attention.sliding_window": 9,
            "rope.freq_base": 150_000.0,
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
        },
        alternates_parted,
        {"attn_output": "attn_out", "post_attention_norm": "ffn_norm"},
    ),
    "glm4moelite": Case(
        "glm4_moe_lite",
        gguf.MODEL_ARCH.DEEPSEEK2,
        MOE
        | {"n_routed_experts": 4, "num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32}
        | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "head_dim": 8, "v_head_dim": 24},
        MOE_KEYS
        | {"expert_shared_count": 1, "leading_dense_block_count": 1, "rope.dimension_count": 8}
        | {"expert_weights_scale": 1.8, "expert_weights_norm": True}
        | {"attention.q_lora_rank": 48, "attention.kv_lora_rank": 32}
        | {"attention.key_length": 24, "attention.value_length": 24}
        | {"attention.key_length_mla": 40, "attention.value_length_mla": 32},
        latent_parted,
    ),
}


@pytest.mark.parametrize("architecture", CASES)
def test_a_file_gives_transformers_logits(tmp_path, architecture):
    case = CASES[architecture]
    config, file = SIZES | case.config, tmp_path / "m.gguf"
    folder = write_model(tmp_path / "model", case.model_type, **config)
    writer, names = gguf.GGUFWriter(file, architecture), gguf.get_tensor_name_map(case.names, 6)
    for key, value in ({key: config[name] for key, name in KEYS.items()} | case.keys).items():
        if value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    for entry in transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict().items():
        for theirs, tensor in case.convert(*entry).items():
            name = names.get_name(theirs + ".weight" * theirs.endswith("_proj"), (".weight", ".bias"))
            name = ".".join(case.renamed.get(part, part) for part in name.split("."))
            writer.add_tensor(name, tensor.contiguous().numpy())
    writer.add_tensor("v.patch_embd.weight", torch.ones(4, 4).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_close(our_logits(file, TOKENS, 25), their_logits(folder, TOKENS)[24:], atol=1e-4, rtol=0)
