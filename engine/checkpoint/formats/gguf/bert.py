"""GGUF's `bert` architecture, which is also XLM-RoBERTa's: its config, and its tensors' names."""

import re
from collections.abc import Mapping
from typing import Any

from ...config import Config
from ..interface import StoredTensor

_OUTER = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "cls": "pooler.dense",
    "cls.output": "classifier",
}
_IN_LAYER = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(.*?)(\.weight|\.bias)?", re.DOTALL)


def bert_config(keys: Config, tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """The converter has cut off the positions that RoBERTa skips, so that is a BERT too."""

    def rows(name: str) -> int:
        shape = tensors[name].shape if name in tensors else ()
        return shape[0] if shape[1:] else 1

    scores = "cls.output.weight" in tensors
    return {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification" if scores else "BertModel"],
        "num_labels": rows("cls.output.weight"),
        "type_vocab_size": rows("token_types.weight"),
        "max_position_embeddings": rows("position_embd.weight"),
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon", 1e-12),
    }


def bert_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    renamed = {}
    for name, tensor in stored.items():
        match = _NAME.fullmatch(name)
        assert match
        layer, module, suffix = match.groups("")
        module = (
            f"encoder.layer.{layer}.{_IN_LAYER.get(module, module)}" if layer else _OUTER.get(module, module)
        )
        renamed[module + suffix] = tensor
    return renamed
