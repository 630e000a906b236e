"""Quantised checkpoints, each with a float twin that holds the numbers which it stands for."""

import shutil

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from support import edit_json, write_tokenizer

WIDE = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}


def compress(original, folder, groups, *, layout=None, ignore=("lm_head",)):
    """By compressed-tensors. `groups` maps a target to its weights' arguments. Returns the twin's folder."""
    model, twin = (transformers.AutoModelForCausalLM.from_pretrained(original) for _ in range(2))
    schemes = {f"g{i}": {"targets": [t], "weights": w} for i, (t, w) in enumerate(groups.items())}
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=[*ignore]))
    for name, module in model.named_modules():
        if arguments := getattr(getattr(module, "quantization_scheme", None), "weights", None):
            weight, (rows, columns) = module.weight.data, module.weight.shape
            height, width = {
                "tensor": (rows, columns),
                "channel": (1, columns),
                "group": (1, arguments.group_size),
                "tensor_group": (1, arguments.group_size),
                "block": arguments.block_structure,
            }[getattr(arguments.strategy, "value", arguments.strategy)]
            blocks = (
                pad(weight, (0, -columns % width, 0, -rows % height))
                .unfold(0, height, height)
                .unfold(1, width, width)
            )
            whole = None
            if hasattr(module, "weight_global_scale"):
                whole = module.weight_global_scale.data = generate_gparam(*weight.aminmax())
            scale, zero = calculate_qparams(blocks.amin((2, 3)), blocks.amax((2, 3)), arguments, whole)
            module.weight_scale.data = scale.reshape(module.weight_scale.shape)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zero.reshape(module.weight_zero_point.shape)
            twin.get_submodule(name).weight.data = fake_quantize(
                weight,
                module.weight_scale.data,
                zero.reshape(module.weight_scale.shape),
                arguments,
                global_scale=whole,
            )
    compressor = ModelCompressor.from_pretrained_model(model, layout)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    write_tokenizer(folder)
    twin.save_pretrained(folder / "twin")
    return folder / "twin"


def words(fields, bits, order=None):
    """Along the last axis, the first in the lowest bits. `order` lists which field goes to each place."""
    each = 32 // bits
    fields = fields.long().unflatten(-1, (-1, each))[..., order or [*range(each)]]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def rewrite(original, folder, config, quantise):
    """`quantise(weight)` gives a layer's matrix as tensors by their suffix, and as numbers."""
    twin = shutil.copytree(original, shutil.copytree(original, folder) / "twin")
    numbers, stored = load_file(original / "model.safetensors"), {}
    torch.manual_seed(0)
    for name, weight in numbers.items():
        if weight.dim() == 2 and ".layers." in name and not name.endswith(".gate.weight"):
            parts, numbers[name] = quantise(weight)
            stored |= {name.removesuffix("weight") + key: part.contiguous() for key, part in parts.items()}
        else:
            stored[name] = weight
    save_file(stored, folder / "model.safetensors")
    save_file(
        {name: x.contiguous() for name, x in numbers.items()}, twin / "model.safetensors", {"format": "pt"}
    )
    edit_json(folder / "config.json", quantization_config=config)
    return twin


def _random_codes(weight, bits, group, *, symmetric, shuffled):
    """As `[in, out]`, with each input's group."""
    (outputs, inputs), most = weight.shape, 1 << bits
    index = torch.arange(inputs) // (group if group > 0 else inputs)
    index = index[torch.randperm(inputs)] if shuffled else index
    shape = (int(index.max()) + 1, outputs)
    zeros = torch.full(shape, most // 2) if symmetric else torch.randint(1, most, shape)
    codes, scales = torch.randint(most, (inputs, outputs)), ((1 + torch.rand(shape)) * 0.25 / most).half()
    return codes, scales, zeros, index.int(), ((codes - zeros[index]) * scales[index].float()).T


def gptq(bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq", *, bias=False):
    def quantise(weight):
        codes, scales, zeros, index, numbers = _random_codes(
            weight, bits, group_size, symmetric=sym, shuffled=desc_act
        )
        zeros = words(zeros - int(checkpoint_format == "gptq"), bits)
        parts = {"qweight": words(codes.T, bits).T, "qzeros": zeros, "scales": scales, "g_idx": index}
        return parts | ({"bias": torch.zeros(len(weight)).half()} if bias else {}), numbers

    config = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return config | {"quant_method": "gptq", "checkpoint_format": checkpoint_format}, quantise


def awq(group_size=32):
    def quantise(weight):
        codes, scales, zeros, _, numbers = _random_codes(
            weight, 4, group_size, symmetric=False, shuffled=False
        )
        return {
            "qweight": words(codes, 4, AWQ_ORDER),
            "qzeros": words(zeros, 4, AWQ_ORDER),
            "scales": scales,
        }, numbers

    return {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "version": "GEMM",
        "zero_point": True,
    }, quantise


def packed_in_activation_order():
    """As releases of compressed-tensors up to 2026 wrote it, with the zeros unpacked as the earliest did."""

    def quantise(weight):
        codes, scales, zeros, index, numbers = _random_codes(weight, 4, 32, symmetric=False, shuffled=True)
        parts = {
            "packed": words(codes.T, 4),
            "scale": scales.T,
            "zero_point": (zeros.T - 8).char(),
            "g_idx": index,
        }
        return {f"weight_{key}": part for key, part in parts.items()} | {
            "weight_shape": torch.tensor(weight.shape)
        }, numbers

    weights = {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }, quantise


def fp8(block=None, names=("weight_scale_inv", "activation_scale")):
    def quantise(weight):
        height, width = block or weight.shape
        scales = (1 + torch.rand(-(-len(weight) // height), -(-weight.shape[1] // width))) / 600
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[
            : len(weight), : weight.shape[1]
        ]
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        parts = {names[0]: scales} if block else {names[0]: scales[0, 0], names[1]: torch.tensor(0.1)}
        return parts | {"weight": codes}, codes.float() * spread

    return {"quant_method": "fp8", "weight_block_size": block}, quantise
