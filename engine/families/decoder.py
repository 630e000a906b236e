"""What the Llama-like families share. Each states only how it differs."""

from collections.abc import Callable
from dataclasses import replace

from ...kernels.interface import Activation, Routing
from ..checkpoint.config import Config
from ..errors import NotNative
from .rotary import context_limit, rotary
from .spec import Attention, Experts, FeedForward, LatentAttention, Layer, ModelSpec

FULL, SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), "gelu_tanh"),
}


def grouped_query(config: Config, *, partial_rotary: bool = False) -> Attention:
    queries = config.integer("num_attention_heads", most=1024)
    kv = config.integer("num_key_value_heads", queries)
    if queries % kv or queries // kv > 128:
        raise config.complaint(
            "num_key_value_heads", f"a divisor of the {queries} attention heads, at most 128 to one"
        )
    size = config.integer("head_dim", config.integer("hidden_size") // queries, least=2, most=512)
    if size % 2:
        raise config.complaint("head_dim", "even")
    turning = rotary(config, size, FULL, partial=partial_rotary)
    return Attention(
        queries, kv, size, size**-0.5, turning, stored_neighbours=config.boolean("rope_interleave")
    )


def dense(config: Config, *, bias: bool = False) -> FeedForward:
    return FeedForward(config.integer("intermediate_size", most=1 << 20), bias)


def experts(config: Config, count_key: str, width_key: str, routing: Routing) -> Experts:
    count = config.integer(count_key, most=1024)
    chosen = config.integer("num_experts_per_tok", most=min(32, count))
    return Experts(count, chosen, config.integer(width_key, most=1 << 20), routing)


def decoder(
    config: Config,
    mixer: Attention | LatentAttention,
    feed_forward: Callable[[int], FeedForward | Experts] | None = None,
    *,
    slides: Callable[[int], bool] | None = None,
    activation_key: str = "hidden_act",
) -> ModelSpec:
    """`slides` says which layers have a window if the config does not list them. With None, none can."""
    activation = config.text(activation_key, "silu")
    if activation not in _ACTIVATIONS:
        raise NotNative(f"the activation {activation!r}")
    count, limit = config.integer("num_hidden_layers", most=1024), context_limit(config)
    mixers = [mixer] * count
    if slides and config.has("sliding_window") and isinstance(mixer, Attention):
        window = config.integer("sliding_window", most=1 << 30)
        turning = rotary(config, mixer.head_size, SLIDING, partial=mixer.rotary.channels < mixer.head_size)
        sliding = replace(mixer, window=window if window < limit else None, rotary=turning)
        mixers = [sliding if kind == SLIDING else mixer for kind in _layer_types(config, count, slides)]
    feed_forward = feed_forward or (lambda _: dense(config))
    return ModelSpec(
        architecture=config.text("model_type"),
        vocabulary=config.integer("vocab_size"),
        width=config.integer("hidden_size", most=1 << 20),
        layers=tuple(Layer(mixer, feed_forward(index)) for index, mixer in enumerate(mixers)),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        tied_embeddings=config.boolean("tie_word_embeddings"),
        max_model_len=limit,
        activation=_ACTIVATIONS[activation],
    )


def _layer_types(config: Config, count: int, slides: Callable[[int], bool]) -> list[str]:
    kinds = config.values.get("layer_types") or [SLIDING if slides(i) else FULL for i in range(count)]
    if (
        not isinstance(kinds, list)
        or len(kinds) != count
        or any(kind not in (FULL, SLIDING) for kind in kinds)
    ):
        raise config.complaint("layer_types", f"{FULL} or {SLIDING} for each of {count} layers")
    return kinds
