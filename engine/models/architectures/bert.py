"""BERT, and RoBERTa with its multilingual kin: MiniLM, E5, BGE and their cross-encoders."""

from dataclasses import replace

from ....kernels.interface import Ungated
from ...checkpoint.config import Config
from ...errors import NotNative, brief
from ..spec import MLP, Attention, Encoder, Layer, ModelSpec, Rope
from .common import layer_count

_ACTIVATIONS: dict[str, Ungated] = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_LARGEST_HEAD = 256


def bert(config: Config, first_position: int = 0) -> ModelSpec:
    if config.boolean("is_decoder"):
        raise NotNative("a BERT as its decoder")
    if (kind := config.text("position_embedding_type", "absolute")) != "absolute":
        raise NotNative(f"position embeddings of the type {brief(kind)}")
    if (activation := config.text("hidden_act", "gelu")) not in _ACTIVATIONS:
        raise NotNative(f"the activation {brief(activation)}")
    hidden_size, heads = config.integer("hidden_size", most=1 << 16), config.integer("num_attention_heads")
    if hidden_size % heads or (head_dim := hidden_size // heads) > _LARGEST_HEAD:
        raise config.complaint("hidden_size", f"num_attention_heads times a size up to {_LARGEST_HEAD}")
    attention = Attention(heads, heads, head_dim, head_dim**-0.5, Rope(()), qkv_bias=True, out_bias=True)
    mlp = MLP(config.integer("intermediate_size", most=1 << 20), bias=True, gated=False)
    positions = config.integer("max_position_embeddings", least=first_position + 4)
    types, head = config.integer("type_vocab_size", 2), ("pooler.dense", "classifier")
    return ModelSpec(
        architecture=config.text("model_type"),
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        layers=(Layer(attention, mlp),) * layer_count(config),
        norm_epsilon=config.number("layer_norm_eps", 1e-12),
        tied_embeddings=False,
        max_model_len=positions - first_position,
        encoder=Encoder(positions, first_position, types, _ACTIVATIONS[activation], head),
    )


def roberta(config: Config) -> ModelSpec:
    spec = bert(config, 1 + config.integer("pad_token_id", 1, least=0))
    assert spec.encoder
    return replace(
        spec, encoder=replace(spec.encoder, head_modules=("classifier.dense", "classifier.out_proj"))
    )
