"""Published hybrids, from their sizes alone, with and without their class in transformers."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

from snugllm import Settings
from snugllm.engine.models.model import open_model
from support import edit_json

HEADS = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads vocab_size"


def sized(*sizes, **more):
    return dict(zip(HEADS.split(), sizes, strict=True)) | more


def searched(has_attention):
    attention = {"n_heads_in_group": 8 if has_attention else None, "no_op": not has_attention}
    return {"attention": attention, "ffn": {"ffn_mult": 5.25 if has_attention else 1.0}}


# model_type: (config, the numbers that each token adds to the KV cache)
PUBLISHED = {
    "nemotron_h": (
        sized(52, 2688, 32, 2, 131_072, head_dim=128, tie_word_embeddings=False, mlp_hidden_act="relu2")
        | {"hybrid_override_pattern": "MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME"}
        | {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
        | {
            "n_routed_experts": 128,
            "moe_intermediate_size": 1856,
            "moe_shared_expert_intermediate_size": 3712,
        },
        6 * 2 * 2 * 128,
    ),
    "lfm2": (
        sized(16, 2048, 32, 8, 65_536, full_attn_idxs=[2, 5, 8, 10, 12, 14], block_ff_dim=12_288)
        | {"block_auto_adjust_ff_dim": True},
        6 * 2 * 8 * 64,
    ),
    "mimo_v2_flash": (
        sized(48, 4096, 64, 4, 152_576, head_dim=192, v_head_dim=128, sliding_window=128)
        | {"hybrid_layer_pattern": [0, 1, 1, 1, 1, 0] + [1, 1, 1, 1, 1, 0] * 7},
        9 * 4 * (192 + 128),
    ),
    "llama4_text": (sized(48, 5120, 40, 8, 202_048, head_dim=128), 12 * 2 * 8 * 128),
    "nemotron-nas": (
        sized(80, 8192, 64, None, 128_256, block_configs=[searched(layer < 49) for layer in range(80)]),
        49 * 2 * 8 * 128,
    ),
}


def opened(folder, model_type, values):
    edit_json(folder / "config.json", **values | {"model_type": model_type})
    return open_model(Settings(folder))


def growth(model):
    mixers = (layer.mixer for layer in model.spec.layers)
    return sum(mixer.kv_cache_width for mixer in mixers if not mixer.sliding_window)


@pytest.mark.parametrize("name", PUBLISHED)
def test_only_full_attention_grows_with_the_context(tmp_path, name):
    values, numbers = PUBLISHED[name]
    model = opened(tmp_path, name, values)
    assert growth(model) == numbers and bool(model.fallback.guessed_layers) == (name == "nemotron-nas")


@pytest.mark.parametrize("name", ["nemotron_h", "lfm2", "mimo_v2_flash"])
def test_a_config_that_spells_its_layers_out_needs_no_class_but_is_a_guess(tmp_path, name):
    values, numbers = PUBLISHED[name]
    model = opened(tmp_path, "not_yet_written", values)
    assert growth(model) == numbers and model.fallback.guessed_layers


@pytest.mark.parametrize("name", ["nemotron_h", "lfm2", "mimo_v2_flash", "llama4_text"])
def test_parameters_are_within_a_hundredth_of_transformers(tmp_path, name):
    values = PUBLISHED[name][0]
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(name, **values)
        )
    assert opened(tmp_path, name, values).parameters == pytest.approx(theirs.num_parameters(), rel=0.01)


def test_a_config_as_transformers_saves_it_is_read_by_its_class(tmp_path):
    transformers.AutoConfig.for_model("bamba", attn_layer_indices=[9, 18, 27]).save_pretrained(tmp_path)
    model = open_model(Settings(tmp_path))  # it holds an infinity, which JSON cannot
    assert growth(model) == 3 * 2 * 8 * 128 and not model.fallback.guessed_layers


def test_the_class_is_asked_once_and_in_another_process(tmp_path):
    values, numbers = PUBLISHED["llama4_text"]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama4", "text_config": values}))
    script = """if True:
        import sys
        from snugllm import Settings
        from snugllm.engine.models.fallback import config_class
        from snugllm.engine.models.model import open_model
        for _ in range(2):
            mixers = [layer.mixer for layer in open_model(Settings(sys.argv[1])).spec.layers]
            print(sum(mixer.kv_cache_width for mixer in mixers if not mixer.sliding_window))
            config_class.ChildProcess = None
        assert not {"torch", "transformers"} & sys.modules.keys()
    """
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == [str(numbers)] * 2
