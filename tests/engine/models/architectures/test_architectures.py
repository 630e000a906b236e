"""Each family and rotary spelling against transformers, on checkpoints that it wrote."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from gpucheck.stand_in import FakeGpu
from snugllm import Engine, Settings, plan
from snugllm.engine.models.model import open_model
from snugllm.engine.planning import buffers
from snugllm.engine.runtime.loader import tensor_reader
from support import (
    BACKENDS,
    LLAMA_8B,
    TINY,
    edit_json,
    our_logits,
    random_tokens,
    randomised,
    refused,
    their_logits,
    write_model,
)

TOKENS = random_tokens(150)
YARN = {"factor": 8.0, "original_max_position_embeddings": 64}
MIXED = ["sliding_attention", "full_attention"]
MINISTRAL3 = {"rope_type": "yarn", "rope_theta": 1e4, "llama_4_scaling_beta": 0.3, **YARN}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 37}
GEMMA = {"head_dim": 16, "sliding_window": 23, "query_pre_attn_scalar": 9}
PHI3_LONG = {
    "pad_token_id": 0,
    "original_max_position_embeddings": 64,
    "partial_rotary_factor": 2 / 3,
    "rope_scaling": {"type": "longrope", "short_factor": [1, 1.1, 1.2, 2], "long_factor": [1, 3, 7, 20]},
}
DEEPSEEK = EXPERTS | {
    "num_key_value_heads": 6,
    "n_routed_experts": 8,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 26,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 6,
    "v_head_dim": 11,
}
DEEPSEEK_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "mscale": 0.707, "mscale_all_dim": 0.707, **YARN}
GROUPED = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2}
MODELS = {
    "llama": ("llama", {}),
    "llama tied, biased, sharded": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "shard_size": "90KB"},
    ),
    "llama with one head each": ("llama", {"num_key_value_heads": 6, "head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 20}),
    "mistral windowed": ("mistral", {"sliding_window": 23}),
    "qwen2 with its window off": ("qwen2", {"sliding_window": 8, "use_sliding_window": False}),
    "qwen2 windowed above": (
        "qwen2",
        {"sliding_window": 23, "use_sliding_window": True, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3 biased": ("qwen3", {"head_dim": 16, "attention_bias": True}),
    "ministral": ("ministral", {"sliding_window": 23, "head_dim": 12, "layer_types": MIXED}),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": MINISTRAL3}),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 23}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 7, "norm_topk_prob": True}),
    "qwen3_moe, partly dense": ("qwen3_moe", EXPERTS | {"num_experts": 7, "mlp_only_layers": [0]}),
    "gemma3": ("gemma3_text", GEMMA | {"layer_types": MIXED}),
    "phi3": ("phi3", {"sliding_window": 23, "pad_token_id": 0}),
    "phi3, long and partly turning": ("phi3", PHI3_LONG),
    "deepseek_v2 lite": ("deepseek_v2", DEEPSEEK | {"q_lora_rank": None, "rope_parameters": DEEPSEEK_YARN}),
    "deepseek_v2": (
        "deepseek_v2",
        DEEPSEEK
        | {"q_lora_rank": 22, "routed_scaling_factor": 2.5, "attention_bias": True, "rms_norm_eps": 0.01}
        | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        DEEPSEEK | GROUPED | {"q_lora_rank": 22, "rope_parameters": DEEPSEEK_YARN},
    ),
    "glm4_moe": (
        "glm4_moe",
        EXPERTS
        | GROUPED
        | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True, "norm_topk_prob": False},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", DEEPSEEK | {"q_lora_rank": 22, "rope_interleave": False}),
    "gpt_oss": ("gpt_oss", {"head_dim": 16, "sliding_window": 23, "num_local_experts": 7}),
}
LLAMA3 = YARN | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROTARY = {
    "nothing": {},
    "old theta": {"rope_theta": 500, "rope_scaling": None},
    "inner theta wins": {"rope_theta": 7, "rope_parameters": {"rope_type": "default", "rope_theta": 500}},
    "linear as type": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "scaling beats parameters": {
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "rope_parameters": {"rope_type": "linear", "factor": 9.0},
    },
    "llama3, old": {"rope_theta": 500, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "llama3, new": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500, **LLAMA3}},
    "yarn": {"rope_scaling": {"type": "yarn", **YARN}},
    "yarn, no original": {"rope_scaling": {"type": "yarn", "factor": 2.0}},
    "yarn, no factor": {"rope_scaling": {"type": "yarn", **YARN, "factor": None}},
    "yarn, outer original": {
        "original_max_position_embeddings": 32,
        "rope_scaling": {"type": "yarn", **YARN},
    },
    "yarn, mscale": {"rope_parameters": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7, **YARN}},
    "yarn, tuned": {
        "rope_scaling": {
            "type": "yarn",
            "attention_factor": 1.3,
            "beta_fast": 4,
            "beta_slow": 2,
            "truncate": False,
            **YARN,
        }
    },
}


def check(folder, **options):
    ours = our_logits(folder, TOKENS, 140, **options)
    assert_close(ours, their_logits(folder, TOKENS)[139:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
def test_family_matches_transformers(tmp_path, name, backend):
    family, changes = MODELS[name]
    check(write_model(tmp_path, family, **changes), backend=backend, max_num_batched_tokens=64)


@pytest.mark.parametrize("name", ROTARY)
def test_rotary_spelling_matches_transformers(copy, name):
    edit_json(copy / "config.json", remove=["rope_parameters"], **ROTARY[name])
    check(copy)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_a_16_bit_checkpoint_widens_exactly_and_runs_as_stored_by_default(tmp_path, stored, backend):
    write_model(tmp_path, dtype=stored)
    check(tmp_path, dtype="float32", backend=backend)
    assert f"torch.{plan(Settings(tmp_path)).dtype}" == str(stored)
    exact = their_logits(tmp_path, TOKENS)
    ours, theirs = our_logits(tmp_path, TOKENS, 1, backend=backend), their_logits(tmp_path, TOKENS, stored)
    assert (ours - exact).abs().mean() <= (theirs - exact).abs().mean()
    assert (ours - exact).abs().max() <= 1.5 * (theirs - exact).abs().max()  # the worst varies by chance


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_sequence_that_outgrows_short_rotary_factors_is_computed_again(tmp_path, backend):
    folder = write_model(tmp_path, "phi3", **PHI3_LONG)
    ours = our_logits(folder, TOKENS[:70], 60, backend=backend)
    theirs = torch.cat((their_logits(folder, TOKENS[:64])[59:], their_logits(folder, TOKENS[:70])[64:]))
    assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gpt_oss_where_its_clamps_and_sinks_matter_read_in_small_pieces(tmp_path, backend, monkeypatch):
    monkeypatch.setattr(tensor_reader, "_SLAB_BYTES", 9000)
    monkeypatch.setattr(tensor_reader, "_PIECE_BYTES", 5000)
    monkeypatch.setattr(buffers, "_STAGING_BYTES", 4096)
    tensors = load_file(
        path := write_model(tmp_path, "gpt_oss", **MODELS["gpt_oss"][1]) / "model.safetensors"
    )
    gains = {"gate_up_proj_bias": 40, "down_proj": 0.1, "sinks": 30}
    save_file({name: part * gains.get(name.rpartition(".")[2], 1) for name, part in tensors.items()}, path)
    edit_json(tmp_path / "config.json", remove=["rope_parameters"])
    check(tmp_path, backend=backend)
    edit_json(tmp_path / "config.json", swiglu_limit=3.0)
    assert open_model(Settings(tmp_path)).fallback.reason == "a swiglu_limit other than 7.0"


def test_mla_with_its_keys_and_values_stored_apart_as_in_gguf(tmp_path):
    tensors = load_file(path := write_model(tmp_path, "deepseek_v2", **DEEPSEEK) / "model.safetensors")
    theirs = their_logits(tmp_path, TOKENS[:20])[17:]
    for name in [name for name in tensors if "kv_b_proj" in name]:
        keys, values = tensors.pop(name).view(6, -1, 26).split([14, 11], dim=1)
        tensors |= {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
    save_file({name: part.contiguous() for name, part in tensors.items()}, path)
    edit_json(tmp_path / "config.json", kv_b_proj_split=True)
    assert_close(our_logits(tmp_path, TOKENS[:20], 18), theirs, atol=1e-4, rtol=0)


def test_an_mtp_layer_past_the_last_is_skipped_but_no_other_layer_is(tmp_path):
    tensors = load_file(
        path := write_model(tmp_path, "glm4_moe", **MODELS["glm4_moe"][1]) / "model.safetensors"
    )
    tensors["model.layers.2.self_attn.q_proj.weight"] = torch.ones(3)
    save_file(tensors, path)
    with refused("bad_checkpoint", "has the tensor model.layers.2"):
        open_model(Settings(tmp_path))
    save_file(tensors | {"model.layers.2.eh_proj.weight": torch.ones(3)}, path)
    check(tmp_path)


def test_gemma_3_in_its_older_spelling(tmp_path):
    folder = write_model(tmp_path, "gemma3_text", **GEMMA, layer_types=MIXED)
    edit_json(
        folder / "config.json",
        remove=["rope_parameters", "layer_types", "_sliding_window_pattern"],
        rope_theta=300,
        rope_local_base_freq=50,
        sliding_window_pattern=2,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    )
    check(folder)


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v2"])
def test_experts_that_are_stored_in_one_tensor(tmp_path, name):
    write_model(tmp_path, MODELS[name][0], **MODELS[name][1])
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path).save_pretrained(
        tmp_path, save_original_format=False
    )
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    check(tmp_path)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize(
    ("family", "text", "tied"),
    [("mistral3", "mistral", False), ("mistral3", "ministral3", True), ("gemma3", "gemma3", True)],
)
def test_of_a_vision_model_only_the_text_model_is_held(tmp_path, family, text, tied, original_names):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14} | (
        {"model_type": "pixtral"} if family == "mistral3" else {}
    )
    text_config = TINY | MODELS[text][1] | {"model_type": MODELS[text][0], "tie_word_embeddings": tied}
    config = transformers.AutoConfig.for_model(
        family, text_config=text_config, vision_config=vision, tie_word_embeddings=tied
    )
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path, save_original_format=original_names)
    with torch.no_grad():
        assert_close(
            our_logits(tmp_path, TOKENS, 140),
            model(torch.tensor([TOKENS])).logits[0, 139:],
            atol=1e-4,
            rtol=0,
        )
    held = (
        p.numel() for name, p in model.named_parameters() if "language_model" in name or "lm_head" in name
    )
    assert open_model(Settings(tmp_path)).parameters == sum(held)


@pytest.mark.parametrize("name", MODELS)
def test_parameters_are_counted_as_transformers_counts_them(tmp_path, name):
    config = transformers.AutoConfig.for_model(MODELS[name][0], **TINY | MODELS[name][1])
    config.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert open_model(Settings(tmp_path)).parameters == theirs


def test_latent_attention_caches_the_latent_and_windowed_layers_their_window(tmp_path):
    small = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 8192}
    lite = {"num_hidden_layers": 27, "num_attention_heads": 16, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    edit_json(tmp_path / "config.json", model_type="deepseek_v2", **DEEPSEEK | small | lite)
    assert plan(Settings(tmp_path)).kv_bytes_per_token == 31_104

    (tmp_path / "config.json").unlink()
    gemma_1b = {"num_hidden_layers": 26, "num_key_value_heads": 1, "sliding_window": 512}
    edit_json(tmp_path / "config.json", model_type="gemma3_text", **small | gemma_1b)
    planned = plan(Settings(tmp_path, max_num_seqs=1))
    assert (planned.kv_bytes_per_token, planned.sequence_bytes) == (4 << 10, (4 * 8192 + 22 * 512) << 10)
    assert planned.kv_cache_bytes < (4 * 8192 + 22 * 1400) << 10


def test_a_vision_model_that_says_it_is_not_tied_must_have_its_head(tmp_path):
    folder = write_model(tmp_path, "mistral", tie_word_embeddings=True)
    (folder / "config.json").unlink()
    edit_json(folder / "config.json", model_type="mistral3", tie_word_embeddings=False, text_config=TINY)
    with refused("bad_checkpoint", "lacks the tensor lm_head.weight"):
        plan(Settings(folder))


def test_a_tied_matrix_may_be_stored_again_in_another_type(tmp_path):
    tensors = load_file(path := write_model(tmp_path, tie_word_embeddings=True) / "model.safetensors")
    for dtype in (torch.bfloat16, torch.float16):
        save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].to(dtype)}, path)
        Engine(Settings(tmp_path)).close()
    save_file(tensors | {"lm_head.weight": (tensors["model.embed_tokens.weight"] * 1.02).half()}, path)
    with refused("bad_checkpoint", "stores a different lm_head"):
        Engine(Settings(tmp_path))


def test_gemma_3_avoids_float16_on_a_gpu(machine, tmp_path, caplog):
    edit_json(tmp_path / "config.json", model_type="gemma3_text", num_hidden_layers=1, dtype="float16")
    assert plan(Settings(tmp_path)).dtype == "float16"  # the CPU's activations are float32
    for capability, dtype in (((8, 9), "bfloat16"), ((7, 5), "float32")):
        machine(FakeGpu(capability=capability))
        assert plan(Settings(tmp_path)).dtype == dtype
    assert plan(Settings(tmp_path, dtype="half")).dtype == "float16" and "overflow float16" in caplog.text


def test_llama_8b_from_its_config_alone(tmp_path):
    edit_json(tmp_path / "config.json", **LLAMA_8B)
    assert open_model(Settings(tmp_path)).parameters == 8_030_261_248


def test_a_missing_mistral_window_is_4096_and_yarn_lengthens_the_context(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 131_072}
    edit_json(tmp_path / "config.json", **LLAMA_8B | {"model_type": "mistral", "rope_scaling": yarn})
    spec = open_model(Settings(tmp_path)).spec
    assert ({layer.mixer.sliding_window for layer in spec.layers}, spec.max_model_len) == ({4096}, 524_288)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters.long_factor is missing"),
        ({"rope_parameters": {"rope_type": "linear"}}, "rope_parameters.factor is missing"),
        ({"rope_parameters": {"rope_type": "lama3"}}, "rope_type is 'lama3'; it should be one of .*llama3"),
        ({"hidden_size": "72"}, "config.json, hidden_size is '72'"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers is 1000000000000"),
        ({"num_key_value_heads": 4}, "divisor of the 6"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1"),
        ({"intermediate_size": 100}, r"gate_proj.weight has the shape \[101, 72\]"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(copy, changes, words):
    edit_json(copy / "config.json", **changes)
    with refused("bad_checkpoint", words):
        open_model(Settings(copy))
