"""GGUF files with random weights, in the shapes of today's MoE models, and with SmolLM2's tokenizer.

Quantising billions of weights takes many minutes. So llama.cpp converts and quantises one of each kind of
layer, with a few experts, and those are then repeated. Each layer gets a router of its own.
"""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import transformers

from gpucheck import checkpoints
from snugllm import Settings
from snugllm.engine.home import cache_folder
from snugllm.engine.models.model import open_model

from .llama_cpp_files import gguf_file
from .workload import MODEL

_FEW_EXPERTS, _VOCABULARY = 8, 49_152


class _Shape(NamedTuple):
    values: dict[str, Any]
    experts: int
    quantisation: str


_QWEN = checkpoints.config("qwen3_5_moe_text", 2048, 512, 16, 2, 256, _VOCABULARY, num_hidden_layers=4) | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "num_experts": _FEW_EXPERTS,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "full_attention_interval": 4,
    "linear_num_value_heads": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_GPT_OSS = checkpoints.config("gpt_oss", 2880, 2880, 64, 8, 64, _VOCABULARY, num_hidden_layers=2) | {
    "architectures": ["GptOssForCausalLM"],
    "num_local_experts": _FEW_EXPERTS,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
}
SHAPES = {
    "random-qwen3.5-35b-a3b": _Shape(_QWEN, 256, "Q4_K_M"),
    "random-gpt-oss-20b": _Shape(_GPT_OSS, 32, "MXFP4_MOE"),
}


def random_file(checkout: Path, name: str, layers: int) -> Path:
    shape, folder = SHAPES[name], cache_folder() / "bench" / f"{name}-{layers}"
    if (file := folder / f"{shape.quantisation}.gguf").exists():
        return file
    weights = checkpoints.write_random(folder / "safetensors", shape.values)
    if is_gpt_oss := shape.values["model_type"] == "gpt_oss":
        checkpoints.fuse_experts(weights, _FEW_EXPERTS)
    source = open_model(Settings(MODEL)).checkpoint
    shutil.copy(source.source.fetch(["tokenizer.json"], lambda _: None).path / "tokenizer.json", weights)
    # For a model type that it knows, transformers would give the converter that type's own kind of tokenizer.
    whole = transformers.AutoConfig.from_pretrained(weights).to_dict()
    checkpoints.write_config(weights, whole | {"model_type": "random"})
    (weights / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    small = gguf_file(checkout, str(weights), shape.quantisation, *["--no-mtp"] * (not is_gpt_oss))
    _repeat(small, partial := folder / "partial", shape, layers)
    for scratch in (weights, small.parent):
        shutil.rmtree(scratch)
    return partial.rename(file)


def _repeat(small: Path, file: Path, shape: _Shape, layers: int) -> None:
    reader, period, rng = gguf.GGUFReader(small), shape.values["num_hidden_layers"], np.random.default_rng(0)
    writer = gguf.GGUFWriter(file, architecture := reader.fields["general.architecture"].contents())
    changed = {f"{architecture}.block_count": layers, f"{architecture}.expert_count": shape.experts}
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            value = changed.get(key, field.contents())
            if isinstance(value, list) and len(value) == period and "rope" not in key:
                value *= layers // period
            writer.add_key_value(key, value, field.types[0], *field.types[1:])
    tensors = [(each.name, each) for each in reader.tensors if not each.name.startswith("blk.")]
    for layer in range(layers):
        own = (each for each in reader.tensors if each.name.startswith(f"blk.{layer % period}."))
        tensors += [(f"blk.{layer}.{each.name.split('.', 2)[2]}", each) for each in own]

    def data(name: str, tensor: gguf.ReaderTensor) -> np.ndarray:
        if ".ffn_gate_inp." in name:
            return rng.normal(0, 0.02, (shape.experts, *tensor.data.shape[1:])).astype(np.float32)
        return np.concatenate([tensor.data] * (shape.experts // _FEW_EXPERTS if "_exps." in name else 1))

    for name, tensor in tensors:
        times = shape.experts // _FEW_EXPERTS if "_exps." in name or ".ffn_gate_inp." in name else 1
        size, (first, *rest) = tensor.data.nbytes * times, tensor.data.shape
        writer.add_tensor_info(name, (first * times, *rest), tensor.data.dtype, size, tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in tensors:
        writer.write_tensor_data(data(name, tensor))
    writer.close()
