"""The translation of params.json."""

import json

import pytest
import transformers
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import match_name
from hypothesis import given
from hypothesis import strategies as st
from mistral_support import PARAMS, TWIN

from snugllm import Error, Settings
from snugllm.engine.checkpoint.config import Config
from snugllm.engine.checkpoint.formats.mistral_params import translate_params
from snugllm.engine.models.architectures.registry import describe
from snugllm.engine.models.model import open_model
from support import edit_json, llm, refused

MOE = {"num_experts": 4, "num_experts_per_tok": 2}
YARN = {"factor": 8, "original_max_position_embeddings": 32}
SCALING = {"beta": 0.1, "original_max_position_embeddings": 32}


def translated(sibling=(), **changes):
    return translate_params(Config("params.json", PARAMS | changes), Config("config.json", dict(sibling)))


@pytest.mark.parametrize(
    ("changes", "same"),
    [
        ({}, {}),
        ({"rope_theta": 1e9, "tied_embeddings": True}, {"rope_theta": 1e9, "tie_word_embeddings": True}),
        ({"sliding_window": "24"}, {"sliding_window": 24}),
        (
            {"n_layers": 4, "_sliding_window": [None, 24]},
            {
                "num_hidden_layers": 4,
                "sliding_window": 24,
                "layer_types": ["full_attention", "sliding_attention"] * 2,
            },
        ),
        (
            {"yarn": YARN | {"beta": 4, "alpha": 2}},
            {"rope_scaling": YARN | {"type": "yarn", "beta_fast": 4, "beta_slow": 2}},
        ),
        (
            {"yarn": YARN | {"apply_scale": False}},
            {"rope_scaling": YARN | {"type": "yarn", "mscale": 1, "mscale_all_dim": 1}},
        ),
    ],
)
def test_params_describe_the_same_model_as_their_config(changes, same):
    config = Config("config.json", TWIN | {"model_type": "mistral"} | same)
    assert describe(translated(max_seq_len=512, **changes), {}) == describe(config, {})


def test_experts_and_scaled_queries_become_configs_that_transformers_takes():
    mixtral = transformers.AutoConfig.for_model(**translated(moe=MOE | {"expert_hidden_dim": 48}).values)
    assert isinstance(mixtral, transformers.MixtralConfig)
    assert (mixtral.num_local_experts, mixtral.num_experts_per_tok, mixtral.intermediate_size) == (4, 2, 48)
    scaled = transformers.AutoConfig.for_model(**translated(yarn=YARN, llama_4_scaling=SCALING).values)
    assert isinstance(scaled, transformers.Ministral3Config)
    assert scaled.rope_parameters.items() >= (YARN | {"llama_4_scaling_beta": 0.1}).items()


def test_a_sibling_config_gives_the_context_limit_and_dtype():
    def limit(*sibling, **changes):
        return translated(*sibling, **changes).values["max_position_embeddings"]

    assert (limit(), limit(max_seq_len=9), limit(max_seq_len=9, max_position_embeddings=8)) == (131_072, 9, 8)
    assert limit({"max_position_embeddings": 7}, max_position_embeddings=8) == 7
    assert limit({"text_config": {"max_position_embeddings": 6}}, max_seq_len=9) == 6
    assert translated({"torch_dtype": "float16"}).values["dtype"] == "float16"


def test_a_lone_params_file_is_enough_for_the_doctor_which_needs_no_mistral_common(tmp_path):
    sizes = {"dim": 5120, "n_layers": 40, "head_dim": 128, "hidden_dim": 32_768, "n_heads": 32}
    devstral = PARAMS | sizes | {"n_kv_heads": 8, "vocab_size": 131_072}
    (tmp_path / "params.json").write_text(json.dumps(devstral, indent=1), "utf-8-sig", newline="\r\n")
    (tmp_path / "tekken.json").touch()
    done = llm("doctor", tmp_path / "params.json", "--json", environment={"PYTHONPROFILEIMPORTTIME": "1"})
    assert json.loads(done.stdout)["model"]["parameters"] == 23_572_403_200  # as published
    assert "mistral_params" in done.stderr and "mistral_common" not in done.stderr


DAMAGED = [
    ({"hidden_dim": None}, "hidden_dim is None"),
    ({"n_kv_heads": 4}, "n_kv_heads is 4; it should be a divisor"),
    ({"dim": 1 << 22}, "dim is 4194304"),
    ({"norm_eps": "small"}, "norm_eps is 'small'"),
    ({"yarn": {"factor": 2}}, "yarn.original_max_position_embeddings is missing"),
    ({"sliding_window": [None, 8, 8]}, "sliding_window .* divides the 2 layers"),
    ({"sliding_window": 4, "_sliding_window": 8}, "_sliding_window is 8"),
    ({"moe": MOE | {"num_experts_per_tok": 5}}, "moe.num_experts_per_tok is 5"),
    ({"quantization": {"config_groups": {}, "ignore": ["re:("]}}, "quantization.ignore"),
]
UNSUPPORTED = [
    ({"sliding_window": [4, 8]}, "sliding_window .* several sizes"),
    ({"model_type": "mamba", "n_heads": None}, "model_type is 'mamba'"),
    ({"qk_nope_head_dim": 128}, "qk_nope_head_dim .*MLA"),
    ({"moe": MOE | {"num_shared_experts": 1}}, "moe.num_shared_experts is 1"),
    ({"moe": MOE, "llama_4_scaling": SCALING}, "llama_4_scaling .* experts"),
    ({"yarn": YARN | {"original_max_position_embeddings": 9}, "llama_4_scaling": SCALING}, "llama_4.*9"),
    ({"quantization": {"qformat_weight": "nvfp4"}}, "quantization.qformat_weight is 'nvfp4'.*fp8_e4m3"),
    ({"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "BLOCK"}}, "quant.* is 'BLOCK'"),
    ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.quant_method is 'awq'"),
]


@pytest.mark.parametrize(
    ("code", "changes", "words"),
    [*(("bad_checkpoint", *case) for case in DAMAGED), *(("unsupported", *case) for case in UNSUPPORTED)],
)
def test_complaints_name_params_and_its_own_keys(tmp_path, code, changes, words):
    edit_json(tmp_path / "params.json", **PARAMS | changes)
    with refused(code, f"params.json, {words}"):
        open_model(Settings(tmp_path))


@pytest.mark.parametrize(
    ("stated", "scheme"), [(None, "static"), ("TENSOR", "static"), ("NO_SCALES", "dynamic")]
)
def test_fp8_is_translated(stated, scheme):
    config = translated(quantization={"qformat_weight": "fp8_e4m3", "qscheme_act": stated})
    assert config.values["quantization_config"] == {"quant_method": "fp8", "activation_scheme": scheme}


def test_compressed_tensors_lists_pick_the_same_modules_under_their_new_names():
    group = {"targets": ["Linear", "re:.*w[13]$"], "weights": {"num_bits": 4, "group_size": 8}}
    ignore = [
        "output",
        "layers.0.attention.wo",
        r"re:layers\.1\.attention\.w[qk]",
        "re:.*gate",
        "re:.*v_proj",
    ]
    block = {"format": "pack-quantized", "config_groups": {"all": group}, "ignore": ignore}
    values = translated(moe=MOE, quantization=block).values["quantization_config"]
    read = QuantizationConfig.model_validate(values)

    def picked(entries):
        inner = [*(f"self_attn.{x}_proj" for x in "qkvo"), "mlp.gate"]
        inner += [f"mlp.experts.3.{x}_proj" for x in ("gate", "up", "down")]
        names = ["lm_head", *(f"model.layers.{index}.{name}" for index in (0, 1) for name in inner)]
        return {n.removeprefix("model.layers.") for n in names if any(match_name(n, e) for e in entries)}

    attention = {f"{x[0]}.self_attn.{x[1]}_proj" for x in ("0o", "1q", "1k", "0v", "1v")}
    assert picked(read.ignore) == {"lm_head", "0.mlp.gate", "1.mlp.gate", *attention}
    targets = read.config_groups["all"].targets
    assert picked(targets) == {f"{i}.mlp.experts.3.{x}_proj" for i in (0, 1) for x in ("gate", "up")}
    assert targets[0] == "Linear" and read.config_groups["all"].weights.num_bits == 4


INNER = [*MOE, *YARN, "beta", "alpha", "qformat_weight", "config_groups", "ignore", "quant_method"]
OUTER = [*PARAMS, "sliding_window", "moe", "yarn", "llama_4_scaling", "quantization", "max_seq_len"]
SCALARS = (
    st.none() | st.booleans() | st.integers(-1, 4) | st.floats() | st.sampled_from(["", "2", "fp8_e4m3"])
)
VALUES = SCALARS | st.lists(SCALARS, max_size=2)


@given(
    st.dictionaries(
        st.sampled_from(OUTER), VALUES | st.dictionaries(st.sampled_from(INNER), VALUES), max_size=2
    )
)
def test_any_params_give_a_config_or_one_of_our_errors(changes):
    try:
        config = translated(**changes)
    except Error as error:
        assert error.code in ("bad_checkpoint", "unsupported") and "params.json" in error.message
    else:
        assert config.values["hidden_size"] == (PARAMS | changes)["dim"]
