"""Whatever is done to a config, it gets a plan or an error that names the file and the key."""

import json
import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugllm import Error, Settings
from snugllm.engine.hardware.device import Device
from snugllm.engine.models.architectures.registry import ARCHITECTURES, PLANNED_ARCHITECTURES
from snugllm.engine.models.model import open_model
from snugllm.engine.planning.problem import pose
from snugllm.engine.planning.solver import solve
from support import GIB, MIB, TINY, edit_json, refused

GPU = Device("cuda", "test", 24 * GIB, 24 * GIB, 23 * GIB, "cuda:0", 4)
KINDS = [*ARCHITECTURES, *PLANNED_ARCHITECTURES, "abacus"]
# Every family finds what it needs here.
WHOLE = TINY | {
    "head_dim": 16,
    "global_head_dim": 32,
    "num_hidden_layers": 4,
    "sliding_window": 64,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_intermediate_size"), 8),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "n_group", "topk_group"), 2),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_conv_kernel_dim"), 4),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "shared_expert_intermediate_size"), 8),
    "enable_moe_block": True,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "hidden_size_per_layer_input": 8,
}
KEYS = [
    *WHOLE,
    *("model_type", "dtype", "layer_types", "per_layer_config", "num_kv_shared_layers", "mlp_only_layers"),
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor", "full_attention_interval"),
    *("tie_word_embeddings", "text_config", "auto_map", "quantization_config", "hidden_act", "rms_norm_eps"),
    *("sliding_window_pattern", "vocab_size_per_layer_input", "final_logit_softcapping", "state_size"),
]
ABSURD = [10**10, -7, 10**400, float("nan"), float("inf"), 0.5, "8", [[]], {"a": 1}]
GONE = object()
VALUES = st.sampled_from([*ABSURD, GONE, None, True, 0, -1, 1, 3, 1e-320, "", [], [1, 2], {}, {"1": 2}])


def planned(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return solve(pose(open_model(Settings(folder)), Settings(folder), "serve", GPU))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("broken")


@settings(max_examples=250)
@given(st.sampled_from(KINDS), st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1, max_size=3))
def test_a_mutated_config_gets_a_plan_or_names_its_file_and_key(folder, family, changes):
    values = WHOLE | {"model_type": family} | changes
    try:
        plan = planned(folder, {key: value for key, value in values.items() if value is not GONE})
    except Error as error:
        named = re.match(r"In .*config\.json, ([\w.]+) is ", error.message)
        if error.code == "unsupported":
            assert "quantization_config" in changes, error.message
        else:
            assert error.code == "bad_checkpoint" and named and len(error.message) < 500, error.message
    else:
        assert 0 < plan.read_bytes_per_token <= plan.weights_bytes < plan.total_bytes


@pytest.mark.parametrize("family", KINDS)
def test_an_absurd_size_is_named(folder, family):
    spec_keys = [
        "num_hidden_layers",
        "hidden_size",
        "vocab_size",
        "num_attention_heads",
        "max_position_embeddings",
    ]
    planned(folder, WHOLE | {"model_type": family})
    if open_model(Settings(folder)).spec.moes:
        spec_keys.append("num_experts num_local_experts n_routed_experts")
    for keys in map(str.split, spec_keys):
        for value in ABSURD:
            with refused("bad_checkpoint", rf"config.json, ({'|'.join(keys)}) is "):
                planned(folder, WHOLE | {"model_type": family} | dict.fromkeys(keys, value))


def write_sparse(path, start, size_bytes):
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(size_bytes)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda at: write_sparse(at / "config.json", b"{", GIB), "config.json is larger than 32 MiB"),
        (lambda at: (at / "config.json").write_bytes(b"[]," * 2**21), "config.json has more than .* values"),
        (lambda at: (at / "config.json").write_bytes(b"[" * 10**5), "config.json is not valid JSON"),
        (
            lambda at: write_sparse(at / "model.safetensors", GIB.to_bytes(8, "little") + b"{", 2 * GIB),
            "model.safetensors .* header claims 1,073,741,824 bytes",
        ),
        (
            lambda at: edit_json(
                at / "config.json", model_type="mixtral", num_hidden_layers=100, num_local_experts=1024
            ),
            "lacks the tensor model.layers.0.mlp.gate.weight",
        ),
    ],
)
def test_what_is_oversized_is_refused_in_little_memory(copy, damage, words):
    damage(copy)
    tracemalloc.start()
    try:
        with refused("bad_checkpoint", words):
            open_model(Settings(copy))
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()
