"""Models with random weights, written without a download."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

from snugllm.engine.checkpoint.config import Config
from snugllm.engine.models.architectures.registry import ARCHITECTURES
from snugllm.engine.models.weights import weights


def config(
    model_type: str, hidden: int, mlp: int, heads: int, kv_heads: int, head_dim: int, vocab: int, **rest: Any
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "architectures": [f"{model_type.title()}ForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocab,
        "num_hidden_layers": 1,
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "bos_token_id": 0,
        "eos_token_id": 1,
    } | rest


LLAMA_8B = config("llama", 4096, 14_336, 32, 8, 128, 128_256, num_hidden_layers=32, rope_theta=500_000.0)
TINY = config("llama", 96, 160, 6, 2, 32, 1003, num_hidden_layers=2)
_SMALL = {"num_hidden_layers": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
TINY_MOE = config("qwen3_moe", 64, 64, 2, 1, 32, 1003, **_SMALL, num_experts=3, mlp_only_layers=[0])
TINY_MLA = config("deepseek_v2", 48, 40, 3, 3, 6, 1003, **_SMALL, first_k_dense_replace=1) | {
    "n_routed_experts": 6,
    "n_group": 3,
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
    "q_lora_rank": 22,
    "kv_lora_rank": 26,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 6,
    "v_head_dim": 11,
}
TINY_GEMMA = config("gemma3_text", 48, 40, 2, 1, 16, 1003, num_hidden_layers=2, sliding_window=23) | {
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 9,
}
_TWO = {"num_hidden_layers": 2, "num_experts": 3, "moe_intermediate_size": 32}
_TWO["rms_norm_eps"] = 0.01  # or the norm of a tiny head magnifies rounding
TINY_QWEN_3_5 = config("qwen3_5_moe_text", 48, 40, 2, 1, 16, 1003, **_TWO, num_experts_per_tok=2) | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "shared_expert_intermediate_size": 24,
}
TINY_GEMMA_4 = config("gemma4_text", 48, 40, 2, 1, 16, 1003, **_TWO, top_k_experts=2, sliding_window=23) | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 1,
    "enable_moe_block": True,
    "vocab_size_per_layer_input": 1003,
    "hidden_size_per_layer_input": 6,
    "final_logit_softcapping": 3.0,
}
TINY_GPT_OSS = config("gpt_oss", 48, 40, 2, 1, 16, 1003, num_hidden_layers=2, sliding_window=23) | {
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
}
TINY_DEEPSEEK_V3 = TINY_MLA | {"model_type": "deepseek_v3", "topk_method": "noaux_tc"}


def write_config(folder: Path, values: dict[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def tensor_shapes(values: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for weight in weights(ARCHITECTURES[values["model_type"]](Config("config.json", values))):
        for source in weight.sources:
            for module in weight.modules(source):
                middle = (1,) * (weight.role == "plain")  # as a convolution's weight has
                shapes[module + source.suffix] = (
                    source.rows,
                    *((*middle, source.columns) if source.columns else ()),
                )
                if weight.bias:
                    shapes[f"{module}.bias"] = (source.rows,)
    return shapes


def size_bytes(values: dict[str, Any]) -> int:
    return 2 * sum(map(math.prod, tensor_shapes(values).values()))


def write_random(
    folder: Path,
    values: dict[str, Any],
    deviation: float = 0.02,
    shapes: dict[str, tuple[int, ...]] | None = None,
) -> Path:
    """In bfloat16. Tensors are cut from one random block, since drawing 8 billion numbers takes minutes."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    write_config(folder, values)
    alphabet = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))

    shapes, header, end = shapes or tensor_shapes(values), {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    noise = torch.randn(min(end, 16_000_057), generator=torch.Generator().manual_seed(0)) * deviation
    plain, gains = (block.bfloat16().view(torch.uint8).numpy().data for block in (noise, noise + 1))
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        at = 0
        for name, shape in shapes.items():
            left = 2 * math.prod(shape)
            while left:
                written = file.write((gains if "norm" in name or "scal" in name else plain)[at : at + left])
                left, at = left - written, (at + written) % len(plain)
    return folder


def fuse_experts(folder: Path, count: int) -> Path:
    """Into two tensors a layer, which is the only form of Gemma 4's and gpt-oss's that transformers reads."""
    import torch
    from safetensors.torch import load_file, save_file

    def stacks(owner: str, suffix: str) -> list[torch.Tensor]:
        return [
            torch.stack([tensors.pop(f"{owner}.{expert}.{part}_proj.{suffix}") for expert in range(count)])
            for part in ("gate", "up", "down")
        ]

    tensors = load_file(path := folder / "model.safetensors")
    for owner in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
        gate, up, down = stacks(owner, "weight")
        if f"{owner}.0.up_proj.bias" in tensors:  # gpt-oss's are transposed, and gate and up alternate
            *biases, tensors[f"{owner}.down_proj_bias"] = stacks(owner, "bias")
            tensors[f"{owner}.gate_up_proj_bias"] = torch.stack(biases, 2).flatten(1)
            gate_up, down = torch.stack((gate, up), 2).flatten(1, 2).mT, down.mT
        else:
            gate_up = torch.cat((gate, up), 1)
        tensors |= {f"{owner}.gate_up_proj": gate_up, f"{owner}.down_proj": down}
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
    return folder


def write_gptq(folder: Path, twin: Path) -> Path:
    """Random 4-bit matrices with zeros and activation order. Those of `twin` become the same, as floats."""
    import torch
    from safetensors.torch import load_file, save_file

    def words(quantised: torch.Tensor) -> torch.Tensor:
        return (quantised.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).int()

    shutil.copytree(twin, folder)
    floats, stored, group = load_file(folder / "model.safetensors"), {}, 32
    generator = torch.Generator().manual_seed(0)
    for name, tensor in floats.items():
        if not name.endswith("_proj.weight"):
            stored[name] = tensor
            continue
        rows, columns = tensor.shape
        quantised = torch.randint(16, (rows, columns), generator=generator)
        zeros = torch.randint(6, 10, (columns // group, rows), generator=generator)
        scales = (torch.rand(zeros.shape, generator=generator) / 32 + 1 / 64).half()
        groups = torch.randperm(columns, generator=generator) // group
        floats[name] = (quantised - zeros[groups].T) * scales[groups].T.float()
        parts = {
            "qweight": words(quantised).T,
            "qzeros": words(zeros - 1),
            "scales": scales,
            "g_idx": groups.int(),
        }
        stored |= {name.removesuffix("weight") + key: part.contiguous() for key, part in parts.items()}
    for target, tensors in ((twin, floats), (folder, stored)):
        save_file(
            {n: t.contiguous() for n, t in tensors.items()}, target / "model.safetensors", {"format": "pt"}
        )
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": False, "desc_act": True}
    return write_config(
        folder, json.loads((twin / "config.json").read_text()) | {"quantization_config": scheme}
    )
