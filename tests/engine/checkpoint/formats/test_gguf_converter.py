"""Each architecture through llama.cpp's own converter and quantiser, against transformers.

LLAMA_CPP=path/to/llama.cpp scripts/test -m slow -k gguf_converter

That checkout must have llama-quantize built in build/.
"""

import pytest
from llama_cpp_tools import CHECKOUT, convert, needs_llama_cpp, run
from torch.testing import assert_close

from support import our_logits, random_tokens, their_logits, write_model

pytestmark = needs_llama_cpp

TOKENS = [token % 300 for token in random_tokens(90)]
# Rows are whole blocks of 256. The converter would cut a Gemma's vocabulary to its tokenizer's.
WIDE = {
    "vocab_size": 300,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "head_dim": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5] * 6, "long_factor": [2.0, 7.0] * 6}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
QWEN_MOE = MOE | {"num_experts": 4, "norm_topk_prob": True}
QWEN_3_5 = {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 128,
}
QWEN_3_5_MOE = QWEN_3_5 | QWEN_MOE | {"shared_expert_intermediate_size": 256}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 64,
    "sliding_window": 17,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 331,
}
GEMMA_4_MOE = GEMMA_4 | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 256,
}
GEMMA_4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0}
GEMMA_4_SHARING = GEMMA_4 | {
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
}
DEEPSEEK_MOE = MOE | {"n_routed_experts": 8, "first_k_dense_replace": 1, "n_shared_experts": 1}
MLA = DEEPSEEK_MOE | {"num_key_value_heads": 8, "kv_lora_rank": 256, "v_head_dim": 32, "head_dim": 16}
MLA |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
SIGMOID = {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
    "llama, fused": ("llama", {}, "--fuse-qkv"),
    "llama, split": ("llama", {}, "--split-max-tensors", "8", "--no-tensor-first-split"),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": None}),
    "ministral3": (
        "ministral3",
        {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "phi3": ("phi3", {"sliding_window": 23, "pad_token_id": 0, "original_max_position_embeddings": 512}),
    "phi3, long": (
        "phi3",
        {
            "pad_token_id": 0,
            "original_max_position_embeddings": 64,
            "partial_rotary_factor": 0.75,
            "rope_scaling": LONGROPE,
        },
    ),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3_moe": ("qwen3_moe", QWEN_MOE),
    "qwen3_5": ("qwen3_5_text", QWEN_3_5, "--no-mtp"),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_3_5_MOE, "--no-mtp", "--fuse-gate-up-exps"),
    "qwen3_next": ("qwen3_next", QWEN_3_5_MOE, "--no-mtp"),
    "gemma3": ("gemma3_text", {"num_hidden_layers": 6, "sliding_window": 23, "query_pre_attn_scalar": 32}),
    "gemma4, MoE": ("gemma4_text", GEMMA_4_MOE),
    "gemma4, shared KV": ("gemma4_text", GEMMA_4_SHARING),
    "deepseek_v2": (
        "deepseek_v2",
        MLA | {"q_lora_rank": 256, "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek_v3": ("deepseek_v3", MLA | SIGMOID | {"q_lora_rank": 256}),
    "glm4_moe": (
        "glm4_moe",
        DEEPSEEK_MOE | SIGMOID | {"attention_bias": True, "use_qk_norm": True},
        "--no-mtp",
    ),
    "glm4_moe_lite": ("glm4_moe_lite", MLA | SIGMOID | {"q_lora_rank": 256}, "--no-mtp"),
    "gpt_oss": (
        "gpt_oss",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 23,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def converted(request, tmp_path_factory):
    model_type, changes, *flags = MODELS[request.param]
    folder, files = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("gguf")
    write_model(folder, model_type, std=0.05, **WIDE | changes)
    convert(folder, files / "m.gguf", *flags)
    return folder, min(files.iterdir())


def test_a_converted_model_matches_transformers(converted):
    folder, file = converted
    assert_close(our_logits(file, TOKENS, 80), their_logits(folder, TOKENS)[79:], atol=1e-4, rtol=0)


def test_a_quantised_one_matches_the_numbers_that_llama_cpp_reads_from_it(converted, tmp_path):
    quantise, packed, plain = (
        CHECKOUT / "build/bin/llama-quantize",
        tmp_path / "q.gguf",
        tmp_path / "f32.gguf",
    )
    run(quantise, converted[1], packed, "Q4_K_M")
    run(quantise, "--allow-requantize", packed, plain, "F32")
    assert packed.stat().st_size < plain.stat().st_size / 4
    assert_close(
        our_logits(packed, TOKENS, 80, dtype="float32"), our_logits(plain, TOKENS, 80), atol=1e-4, rtol=0
    )
