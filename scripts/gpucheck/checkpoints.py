"""Models with random weights, written without a download."""

import json
import math
from pathlib import Path
from typing import Any

from snugllm.engine.checkpoint.config import Config
from snugllm.engine.families.model import describe
from snugllm.engine.families.weights import weights


def config(
    family: str, width: int, mlp: int, queries: int, kv: int, size: int, vocabulary: int, **rest: Any
) -> dict[str, Any]:
    return {
        "model_type": family,
        "architectures": [f"{family.title()}ForCausalLM"],
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": queries,
        "num_key_value_heads": kv,
        "head_dim": size,
        "vocab_size": vocabulary,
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


def write_config(folder: Path, values: dict[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def tensor_shapes(values: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    listed = weights(describe("random", Config("config.json", values)))
    return {name: weight.shape(rows) for weight in listed for name, rows in weight.sources.items()}


def size_bytes(values: dict[str, Any]) -> int:
    return 2 * sum(map(math.prod, tensor_shapes(values).values()))


def write_random(folder: Path, values: dict[str, Any], deviation: float = 0.02) -> Path:
    """In bfloat16. Tensors are cut from one random block, since drawing 8 billion numbers takes minutes."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    write_config(folder, values)
    alphabet = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))

    shapes, header, end = tensor_shapes(values), {"__metadata__": {"format": "pt"}}, 0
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
                written = file.write((gains if "norm" in name else plain)[at : at + left])
                left, at = left - written, (at + written) % len(plain)
    return folder
