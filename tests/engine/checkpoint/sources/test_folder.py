import json
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from snugllm import Error, Settings
from snugllm.engine.checkpoint.config import Config
from snugllm.engine.checkpoint.locate import open_checkpoint
from snugllm.engine.checkpoint.quantisation import read_quantisation
from snugllm.engine.errors import NotNative
from snugllm.engine.models.architectures.registry import ARCHITECTURES, describe
from support import TINY, edit_json, refused, write_model

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"


def test_headers_locate_what_the_safetensors_library_reads(tiny):
    tensors, content = open_checkpoint(Settings(tiny)).tensors, (tiny / "model.safetensors").read_bytes()
    with safe_open(tiny / "model.safetensors", "np") as file:
        assert set(file.keys()) == set(tensors)
        for name, stored in tensors.items():
            assert content[stored.offset :][: stored.size_bytes] == file.get_tensor(name).tobytes()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: content[:-1], "truncated: it has"),
        (lambda content: content[:100], "ends inside its header"),
        (lambda content: b"", "ends inside its header"),
        (lambda content: LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        (lambda content: b"<html>Sign in</html>", "not a safetensors file"),
        (lambda content: content.replace(b'"shape":[72]', b'"shape":[73]'), "damaged entry"),
    ],
)
def test_a_damaged_shard_is_named(copy, damage, words):
    shard = copy / "model.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    with refused("bad_checkpoint", f"model.safetensors.*{words}"):
        open_checkpoint(Settings(copy))


def test_shards_come_from_the_index(tmp_path):
    write_model(tmp_path, shard_size="90KB")
    (tmp_path / "consolidated.safetensors").write_bytes(b"the same weights in another format")
    shards = sorted(open_checkpoint(Settings(tmp_path)).shard_bytes)
    assert shards == sorted(path.name for path in tmp_path.glob("model-*"))
    (tmp_path / shards[1]).unlink()
    with refused("bad_checkpoint", f"{shards[1]} is missing"):
        open_checkpoint(Settings(tmp_path))
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={"x": "../elsewhere.safetensors"})
    with refused("bad_checkpoint", "files in the same folder"):
        open_checkpoint(Settings(tmp_path))


@pytest.mark.parametrize(("name", "words"), [("model.pth", "pickle"), ("pytorch_model.bin", "pickle")])
def test_other_formats_are_refused_as_a_file_or_in_a_folder(copy, name, words):
    (copy / "model.safetensors").rename(copy / name)
    for path in (copy, copy / name):
        with refused("unsupported", words):
            open_checkpoint(Settings(path))


def test_a_mistyped_path_gets_the_near_match(copy):
    with refused("model_not_found", f"no folder .* Did you mean {copy}\\?"):
        open_checkpoint(Settings(copy.with_name("My modle")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tiny, copy, encoding):
    (copy / "config.json").write_text((tiny / "config.json").read_text(), encoding, newline="\r\n")
    assert open_checkpoint(Settings(copy / "config.json")).config.values == json.loads(
        (tiny / "config.json").read_text()
    )


ROTARY_KEYS = [
    "type",
    "factor",
    "rope_theta",
    "original_max_position_embeddings",
    "beta_fast",
    "mscale",
    "mscale_all_dim",
]
KEYS = [*TINY, *ROTARY_KEYS, "rope_scaling", "rope_parameters", "layer_types", "sliding_window", "head_dim"]
OTHER_ARCHITECTURES = {
    **dict.fromkeys(
        ("num_experts", "n_routed_experts", "moe_intermediate_size", "kv_lora_rank", "v_head_dim"), 8
    ),
    **dict.fromkeys(("num_experts_per_tok", "qk_nope_head_dim", "qk_rope_head_dim"), 2),
}
KEYS += [*OTHER_ARCHITECTURES, "mlp_only_layers", "q_lora_rank", "topk_method", "partial_rotary_factor"]
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["yarn", "longrope", "llama3", "linear", ""])
)
VALUES = SCALARS | st.lists(SCALARS, max_size=2)


@given(
    st.sampled_from(list(ARCHITECTURES)),
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2),
    st.dictionaries(st.sampled_from(ROTARY_KEYS), VALUES, max_size=2),
)
@example("llama", {}, {"beta_fast": 1e-308})
@example("llama", {}, {"factor": 5e-324})
def test_any_config_gives_a_spec_or_one_of_our_errors(family, changes, rope):
    values = TINY | {"model_type": family, "rope_scaling": {"type": "yarn", "factor": 2} | rope} | changes
    try:
        spec = describe(Config("config.json", OTHER_ARCHITECTURES | values), {})
    except NotNative:
        return
    except Error as error:
        assert error.code == "bad_checkpoint" and "config.json" in error.message
    else:
        for turning in spec.ropes:  # of Gemma 4's full heads, only the first pairs turn
            moving = turning.frequencies[: 1 if family == "gemma4_text" else None]
            assert all(0 <= frequency < float("inf") for frequency in turning.frequencies) and all(moving)


SCHEME_KEYS = [
    *("bits", "group_size", "sym", "desc_act", "format", "version", "dynamic", "weight_block_size"),
    *("modules_to_not_convert", "ignore", "config_groups", "quant_algo", "quantization", "targets"),
    *("weights", "num_bits", "type", "strategy", "block_structure", "actorder"),
]
WORDS = st.sampled_from(["block", "group", "float", "re:(", "128x128", "²x²", "FP8", 4, 8, 32, -1, 0])
SCHEME_CHANGES = st.dictionaries(
    st.sampled_from(SCHEME_KEYS), VALUES | WORDS | st.lists(WORDS, max_size=2), max_size=2
)


@settings(max_examples=400)
@given(st.sampled_from(["gptq", "awq", "fp8", "modelopt", "compressed-tensors"]), *[SCHEME_CHANGES] * 3)
def test_any_quantization_config_gives_schemes_or_one_of_our_errors(tiny, method, outer, group, weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 8} | weights} | group}
    values = {"quant_method": method, "bits": 4, "quant_algo": "FP8", "config_groups": groups}
    values |= {"format": "int-quantized"} if method == "compressed-tensors" else {}
    config = Config("config.json", {"quantization_config": values | outer})
    try:
        schemes = read_quantisation(replace(open_checkpoint(Settings(tiny)), config=config)).schemes
    except Error as error:
        assert {"bad_checkpoint": "config.json", "unsupported": "cannot read"}[error.code] in error.message
    else:
        assert all(scheme.group % 32 == 0 and scheme.bits in (4, 8) for scheme in schemes)
