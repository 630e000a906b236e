"""Models worth suggesting, as shapes from their published configs and the sizes of their published files.

Within a use, the more capable come first. That order is a judgement, by size and age, and is not measured.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..models.tasks import Task

DATE = "December 2026"
Use = Literal["chat", "coding", "retrieval"]


class Build(NamedTuple):
    """A GGUF file."""

    tag: str
    block_type: str  # that of most of its weights
    size_bytes: int


@dataclass(frozen=True, eq=False)
class Entry:
    repository: str
    uses: tuple[Use, ...]
    config: Mapping[str, Any]  # only what decides its memory, and differs from the architecture's defaults
    builds: tuple[Build, ...] = ()  # largest first. None for safetensors
    task: Task = "generate"


def _shape(
    model_type: str, layers: int, hidden_size: int, heads: tuple[int, int, int], **rest: Any
) -> dict[str, Any]:
    keys = ("num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden_size, **dict(zip(keys, heads, strict=True))}
    return (
        {"model_type": model_type, "max_position_embeddings": 262_144, "tie_word_embeddings": False}
        | sizes
        | rest
    )


def _qwen3_5(
    layers: int, hidden_size: int, heads: tuple[int, int], value_heads: int, **rest: Any
) -> dict[str, Any]:
    model_type = "qwen3_5_moe_text" if "num_experts" in rest else "qwen3_5_text"
    rest |= {"vocab_size": 248_320, "linear_num_key_heads": 16, "linear_num_value_heads": value_heads}
    return _shape(model_type, layers, hidden_size, (*heads, 256), **rest)


def _builds(**megabytes: int) -> tuple[Build, ...]:
    """UD_Q4_K_M is the tag UD-Q4_K_M, whose blocks are Q4_K."""
    return tuple(
        Build(tag.replace("UD_", "UD-"), tag.removeprefix("UD_").removesuffix("_M"), size * 10**6)
        for tag, size in megabytes.items()
    )


_MINI_LM = {"model_type": "bert", "num_hidden_layers": 6, "hidden_size": 384, "num_attention_heads": 12}
_MINI_LM |= {
    "intermediate_size": 1536,
    "vocab_size": 30_522,
    "max_position_embeddings": 512,
    "dtype": "float32",
}

CATALOGUE = (
    Entry(
        "unsloth/Qwen3.8-27B-GGUF",
        ("chat", "coding"),
        _qwen3_5(64, 5120, (24, 4), 48, intermediate_size=17_408),
        _builds(Q8_0=29_050, UD_Q4_K_M=16_465),
    ),
    Entry(
        "unsloth/Qwen3.6-35B-A3B-GGUF",
        ("chat", "coding"),
        _qwen3_5(40, 2048, (16, 2), 32, num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512),
        _builds(Q8_0=36_904, UD_Q4_K_M=22_135),
    ),
    Entry(
        "unsloth/gemma-4-26B-A4B-it-GGUF",
        ("chat",),
        _shape("gemma4_text", 30, 2816, (16, 8, 256), vocab_size=262_144, tie_word_embeddings=True)
        | {"intermediate_size": 2112, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "global_head_dim": 512}
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
        _builds(UD_Q4_K_M=16_948),
    ),
    Entry(
        "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF",
        ("coding",),
        _shape("qwen3_moe", 48, 2048, (32, 4, 128), vocab_size=151_936, intermediate_size=6144)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        _builds(Q8_0=32_484, Q6_K=25_093, Q5_K_M=21_726, Q4_K_M=18_557),
    ),
    Entry(
        "ggml-org/gpt-oss-20b-GGUF",
        ("chat", "coding"),
        _shape("gpt_oss", 24, 2880, (64, 8, 64), vocab_size=201_088, max_position_embeddings=131_072)
        | {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 2880},
        _builds(MXFP4=12_110),
    ),
    Entry(
        "unsloth/Qwen3.5-9B-GGUF",
        ("chat", "coding"),
        _qwen3_5(32, 4096, (16, 4), 32, intermediate_size=12_288),
        _builds(Q8_0=9528, Q6_K=7459, Q4_K_M=5681),
    ),
    Entry(
        "unsloth/Qwen3.5-4B-GGUF",
        ("chat", "coding"),
        _qwen3_5(32, 2560, (16, 4), 32, intermediate_size=9216, tie_word_embeddings=True),
        _builds(Q8_0=4483, Q4_K_M=2741),
    ),
    Entry(
        "unsloth/Qwen3.5-2B-GGUF",
        ("chat", "coding"),
        _qwen3_5(24, 2048, (8, 2), 16, intermediate_size=6144, tie_word_embeddings=True),
        _builds(Q4_K_M=1281),
    ),
    Entry(
        "Qwen/Qwen3-Embedding-0.6B",
        ("retrieval",),
        _shape("qwen3", 28, 1024, (16, 8, 128), vocab_size=151_669, intermediate_size=3072)
        | {"max_position_embeddings": 32_768, "tie_word_embeddings": True},
        task="embed",
    ),
    Entry(
        "sentence-transformers/all-MiniLM-L6-v2",
        ("retrieval",),
        _MINI_LM | {"max_position_embeddings": 256},  # as its sentence-transformers files limit it
        task="embed",
    ),
    Entry(
        "BAAI/bge-reranker-v2-m3",
        ("retrieval",),
        _shape("xlm-roberta", 24, 1024, (16, 16, 64), vocab_size=250_002, intermediate_size=4096)
        | {"max_position_embeddings": 8194, "type_vocab_size": 1, "dtype": "float32"}
        | {"architectures": ["XLMRobertaForSequenceClassification"], "num_labels": 1},
        task="score",
    ),
    Entry(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        ("retrieval",),
        _MINI_LM | {"architectures": ["BertForSequenceClassification"], "num_labels": 1},
        task="score",
    ),
)
