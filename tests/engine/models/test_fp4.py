"""MXFP4 and NVFP4 safetensors, against compressed-tensors' writer and transformers' dequantiser."""

import json

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from quantised import WIDE, compress
from snugllm import Engine, Settings, plan
from snugllm.engine.models.model import open_model
from support import BACKENDS, GIB, edit_json, our_logits, random_tokens, refused, their_logits, write_model

TOKENS = random_tokens(20)
NVFP4, MXFP4 = (preset_name_to_scheme(name, ["Linear"]).weights for name in ("NVFP4A16", "MXFP4A16"))
FP8 = {"type": "float", "strategy": "tensor"}
MXFP4_EXPERTS = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_local_experts": 32,
    "quantization_config": MXFP4_EXPERTS,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("original"), "qwen2", **WIDE)


def check(folder, twin, name, backends=BACKENDS):
    theirs = their_logits(twin, TOKENS)[15:]
    for backend in backends:
        assert_close(our_logits(folder, TOKENS, 16, backend=backend), theirs, atol=1e-4, rtol=0)
    with_headers = plan(Settings(folder, quantization=name))
    assert with_headers.quantization == name
    (folder / "model.safetensors").unlink()
    assert plan(Settings(folder)).weights_bytes == with_headers.weights_bytes


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(("name", "weights"), [("nvfp4", NVFP4), ("mxfp4", MXFP4)], ids=["nvfp4", "mxfp4"])
def test_what_compressed_tensors_writes(original, tmp_path, name, weights):
    twin = compress(original, tmp_path, {"Linear": weights})
    activations = {"model.layers.0.mlp.up_proj.input_global_scale": torch.ones(1)}
    edit_tensors(tmp_path, lambda tensors: tensors.update(activations))
    check(tmp_path, twin, name)


def to_modelopt(tensors):
    for module in [name.removesuffix(".weight_packed") for name in tensors if name.endswith("_packed")]:
        tensors[f"{module}.weight"] = tensors.pop(f"{module}.weight_packed")
        tensors[f"{module}.weight_scale_2"] = 1 / tensors.pop(f"{module}.weight_global_scale")[0]
        tensors[f"{module}.input_scale"] = torch.tensor(1.0)


@pytest.mark.parametrize("mixed", [False, True])
def test_modelopt_has_other_names_and_multiplies(original, tmp_path, mixed):
    twin = compress(
        original, tmp_path, {"Linear": NVFP4} | {"re:.*self_attn.*proj": FP8} if mixed else {"Linear": NVFP4}
    )
    edit_tensors(tmp_path, to_modelopt)
    layers = range(json.loads((twin / "config.json").read_text())["num_hidden_layers"])
    algorithms = {
        f"model.layers.{layer}.{module}": {"quant_algo": algorithm}
        for layer in layers
        for module, algorithm in (("mlp", "W4A16_NVFP4"), ("self_attn", "FP8"))
    }
    stated = (
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": algorithms}
        if mixed
        else {"quant_algo": "NVFP4"}
    )
    edit_json(tmp_path / "config.json", remove=["quantization_config"])
    edit_json(tmp_path / "hf_quant_config.json", quantization=stated | {"exclude_modules": ["lm_head"]})
    check(tmp_path, twin, "nvfp4", ["reference"])


def test_a_global_scale_of_zero_is_refused(original, tmp_path):
    compress(original, tmp_path, {"Linear": NVFP4})
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight_global_scale"].zero_())
    with refused("bad_checkpoint", "layers.1.mlp.up_proj .* has the global scale 0"):
        Engine(Settings(tmp_path, backend="reference"))


def test_gpt_oss_with_its_experts_in_blocks(tmp_path):
    shape = WIDE | {"sliding_window": 9, "num_local_experts": 5}
    folder, twin = (write_model(tmp_path / name, "gpt_oss", **shape) for name in ("model", "twin"))
    numbers = {}

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            numbers[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit_tensors(folder, quantise)
    edit_tensors(twin, lambda tensors: tensors.update(numbers))
    edit_json(folder / "config.json", quantization_config=MXFP4_EXPERTS)
    check(folder, twin, "mxfp4")


def test_gpt_oss_20b_is_planned_at_its_stored_size(machine, tmp_path):
    machine()
    edit_json(tmp_path / "config.json", **GPT_OSS_20B)
    opened, planned = open_model(Settings(tmp_path)), plan(Settings(tmp_path, backend="reference"))
    assert (opened.parameters, planned.quantization, opened.fallback) == (20_914_757_184, "mxfp4", None)
    experts = 24 * 32 * 3 * 2880 * 2880
    stored_bytes = experts // 2 + experts // 32 + 2 * (opened.parameters - experts)
    assert stored_bytes <= planned.weights_bytes < 1.01 * stored_bytes
    assert 3.4 < planned.read_bytes_per_token / GIB < 3.5
