"""Plans of unusual families, and of those that our engine does not run, against what transformers holds."""

import json
import math
import pickle
from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from snugllm import Engine, Settings
from snugllm.engine.models.model import open_model
from snugllm.engine.models.tensors import check_tensors, text_tensors
from snugllm.engine.planning.problem import pose
from snugllm.engine.planning.solver import solve
from support import (
    GEMMA_4_EXPERTS,
    GEMMA_4_SHARING,
    LLAMA_8B,
    QWEN_3_5,
    QWEN_3_5_EXPERTS,
    TINY,
    edit_json,
    refused,
)

TOKENS, WINDOW = 48, 17
LATENT = {
    "kv_lora_rank": 24,
    "q_lora_rank": 20,
    "num_key_value_heads": 6,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 10,
}
KNOWN = {
    "qwen3_5": ("qwen3_5_text", QWEN_3_5 | {"attention_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_3_5_EXPERTS | {"tie_word_embeddings": True}),
    "qwen3_next": ("qwen3_next", QWEN_3_5_EXPERTS | {"mlp_only_layers": [1]}),
    "gemma2": ("gemma2", {"num_hidden_layers": 3, "head_dim": 12, "sliding_window": WINDOW}),
    "gemma4 with experts": ("gemma4_text", GEMMA_4_EXPERTS),
    "gemma4 with shared caches": ("gemma4_text", GEMMA_4_SHARING),
    "gpt_oss": (
        "gpt_oss",
        {"num_hidden_layers": 3, "sliding_window": WINDOW, "num_local_experts": 8, "intermediate_size": 96},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | {"first_k_dense_replace": 1, "n_routed_experts": 8, "moe_intermediate_size": 32}
        | {"n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
    ),
}
# With an activation that our engine lacks, these fall to transformers.
KNOWN |= {
    f"{name} with relu": (name, KNOWN[name][1] | {"hidden_act": "relu"})
    for name in ("qwen3_next", "gpt_oss", "deepseek_v3")
}
UNKNOWN = {
    "cohere2": {"num_hidden_layers": 4, "sliding_window": WINDOW},
    "falcon": {"multi_query": True},
    "gpt2": {},  # which ignores the num_key_value_heads in its config
    "mamba2": {"num_heads": 9, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 16},
    "youtu": LATENT,
}


def plan(settings):
    """Whether or not it fits here."""
    return solve(pose(open_model(settings), settings, "serve"))


def saved(folder, family, changes):
    config = transformers.AutoConfig.for_model(family, **TINY | changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, experts_implementation="eager"
    )
    model.save_pretrained(folder)
    return model


def cached_bytes(model):
    """All that the model keeps of a sequence."""
    with torch.no_grad():
        result = model(torch.arange(TOKENS)[None], use_cache=True)
    layers = next(value for value in result.values() if isinstance(value, transformers.Cache)).layers
    kinds = ("keys", "values", "conv_states", "recurrent_states")
    held = [getattr(layer, kind, None) for layer in layers for kind in kinds]
    held = [part for one in held for part in (one.values() if isinstance(one, dict) else [one])]
    return sum(part.nbytes for part in held if part is not None)


def planned_bytes(planned):
    """transformers leaves the current token out of a window."""
    windows = (WINDOW - 1) * planned.window_bytes_per_token
    return TOKENS * planned.kv_bytes_per_token + windows + planned.state_bytes_per_sequence


def held_bytes(planned):
    return sum(buffer.size_bytes for buffer in planned.decoder.buffers if buffer.arena == "weights")


@pytest.mark.parametrize("name", KNOWN)
def test_weights_cache_and_state_are_what_transformers_holds(tmp_path, name):
    model, settings = saved(tmp_path, *KNOWN[name]), Settings(tmp_path, max_model_len=TOKENS)
    opened, from_headers = open_model(settings), plan(settings)
    check_tensors(name, opened.stored_weights, text_tensors(opened.checkpoint.tensors))
    (tmp_path / "model.safetensors").unlink()
    constants = sum(b.numel() for key, b in model.named_buffers() if key in model.state_dict())
    for planned in (from_headers, plan(settings)):
        if name != "gemma2" and not name.endswith("relu"):  # our kernels pad their matrices
            assert planned.backend == "cpu" and held_bytes(planned) >= 2 * model.num_parameters()
        else:
            assert (planned.backend, planned.max_num_seqs) == ("transformers", 1)
            assert held_bytes(planned) == 2 * (model.num_parameters() + constants)
        assert (
            planned_bytes(planned) == cached_bytes(model) <= planned.sequence_bytes <= planned.kv_cache_bytes
        )
        assert planned.read_bytes_per_token == from_headers.read_bytes_per_token
    assert opened.parameters == model.num_parameters() and not opened.notices


@pytest.mark.parametrize("family", UNKNOWN)
def test_an_unknown_family_is_planned_from_what_its_files_say(tmp_path, family):
    model = saved(tmp_path, family, UNKNOWN[family])
    planned, [notice] = plan(Settings(tmp_path)), open_model(Settings(tmp_path)).notices
    assert (held_bytes(planned), planned_bytes(planned)) == (2 * model.num_parameters(), cached_bytes(model))
    assert notice.code == "assumed" and "the plan assumes that it has" in notice.message


def test_headers_alone_give_the_sizes_of_a_family_that_nothing_knows(tmp_path):
    model = saved(tmp_path, *KNOWN["gemma2"])
    (tmp_path / "config.json").write_text('{"model_type": "abacus"}')
    opened, planned = open_model(Settings(tmp_path)), plan(Settings(tmp_path))
    assert opened.parameters == model.num_parameters() and opened.spec.tied_embeddings
    assert planned.kv_bytes_per_token == 3 * 2 * (2 * 12) * 2
    with refused("unsupported", "neither snugllm nor the installed transformers"):
        Engine(Settings(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    with refused("bad_checkpoint", "config.json, hidden_size is missing.*no weights that show it"):
        plan(Settings(tmp_path))


def test_qwen3_5_27b_caches_64_kib_a_token_and_a_state_a_sequence(tmp_path):
    text = {"vocab_size": 248_320, "hidden_size": 5120, "intermediate_size": 17_408, "num_hidden_layers": 64}
    text |= {"num_attention_heads": 24, "linear_num_value_heads": 48}
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(tmp_path / "config.json", model_type="qwen3_5", text_config=text, quantization_config=fp8)
    one, four = (plan(Settings(tmp_path, max_model_len=4096, max_num_seqs=n)) for n in (1, 4))
    state_bytes = 48 * (48 * 128 * 128 * 4 + 10_240 * 4 * 2)
    assert (one.kv_bytes_per_token, one.sequence_bytes) == (64 << 10, (256 << 20) + state_bytes)
    assert (
        four.kv_cache_bytes == four.kv_cache_tokens * (64 << 10) + (4 + four.capacity.snapshots) * state_bytes
    )
    assert pickle.loads(pickle.dumps(four)) == deepcopy(four) == four


def test_block_fp8_is_sized_as_it_is_stored_without_the_layer_that_drafts_tokens(tmp_path):
    model, path = saved(tmp_path, *KNOWN["deepseek_v3"]), tmp_path / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if "proj" in name]:
        scales = [math.ceil(side / 32) for side in tensors[name].shape]
        tensors[f"{name}_scale_inv"] = torch.ones(scales, dtype=torch.bfloat16)
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    tensors = {
        name: part.bfloat16() if part.dtype == torch.float32 else part for name, part in tensors.items()
    }
    save_file(tensors | {"model.layers.2.eh_proj.weight": torch.ones(99, 99)}, path)
    scheme = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    edit_json(
        tmp_path / "config.json", quantization_config=scheme, hidden_act="relu"
    )  # which our engine lacks
    for _ in ("headers", "config"):
        opened = open_model(Settings(tmp_path))
        assert held_bytes(plan(Settings(tmp_path))) == sum(part.nbytes for part in tensors.values())
        assert opened.parameters == model.num_parameters()
        with refused("unsupported", "only through transformers, and so not quantised with fp8"):
            opened.check_runnable()
        path.unlink(missing_ok=True)


def test_a_scheme_that_cannot_be_read_is_planned_from_the_headers(copy):
    tensors = load_file(path := copy / "model.safetensors")
    for name in [name for name in tensors if "proj" in name]:
        tensors[f"{name}.absmax"] = torch.ones(tensors[name].numel() // 64)
        tensors[name] = torch.zeros(tensors[name].numel() // 2, 1, dtype=torch.uint8)
    save_file(tensors, path)
    edit_json(copy / "config.json", quantization_config={"load_in_4bit": True})
    assert held_bytes(plan(Settings(copy))) == sum(part.nbytes for part in tensors.values())
    with refused("unsupported", "quantised with bitsandbytes"):
        Engine(Settings(copy))


@pytest.mark.parametrize(("family", "counted"), [("gemma4", True), ("qwen3_5", False)])
def test_a_tower_counts_where_transformers_loads_it(tmp_path, family, counted):
    model = saved(tmp_path, *KNOWN["gemma4 with experts" if counted else family])
    tensors, path = load_file(tmp_path / "model.safetensors"), tmp_path / "config.json"
    nested = {name.replace("model.", "model.language_model.", 1): part for name, part in tensors.items()}
    tower = {f"model.{'vision_tower' if counted else 'visual'}.weight": torch.ones(500).bfloat16()}
    save_file(nested | tower, tmp_path / "model.safetensors")
    lacked = {"hidden_act": "relu", "hidden_activation": "relu"}  # so that it falls to transformers
    path.write_text(json.dumps({"model_type": family, "text_config": json.loads(path.read_text()) | lacked}))
    assert open_model(Settings(tmp_path)).parameters == model.num_parameters()
    assert held_bytes(plan(Settings(tmp_path))) == sum(t.nbytes for t in tensors.values()) + 1000 * counted


def test_a_token_reads_only_its_experts_and_no_table_that_is_not_tied(tmp_path):
    def unread_bytes(**changes):
        edit_json(tmp_path / "config.json", **LLAMA_8B | {"num_hidden_layers": 2} | changes)
        planned = plan(Settings(tmp_path))
        return held_bytes(planned) - planned.read_bytes_per_token

    assert unread_bytes() == 128_256 * 4096 * 2
    assert unread_bytes(tie_word_embeddings=True) == 0
    assert unread_bytes(model_type="mixtral") == 2 * (8 - 2) * 3 * 4096 * 14_336 * 2
