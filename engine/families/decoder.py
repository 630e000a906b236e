"""What the Llama-like families share. Each states only how it differs."""

from collections.abc import Callable
from dataclasses import replace

from ..checkpoint.config import Config
from ..errors import Unsupported
from .rotary import context_limit, rotary
from .spec import Attention, FeedForward, Layer, ModelSpec

_FULL, _SLIDING = "full_attention", "sliding_attention"


def grouped_query(config: Config) -> Attention:
    queries = config.integer("num_attention_heads", most=1024)
    kv = config.integer("num_key_value_heads", queries)
    if queries % kv or queries // kv > 128:
        raise config.complaint(
            "num_key_value_heads", f"a divisor of the {queries} attention heads, at most 128 to one"
        )
    size = config.integer("head_dim", config.integer("hidden_size") // queries, least=2, most=512)
    if size % 2:
        raise config.complaint("head_dim", "even")
    return Attention(queries, kv, size, rotary(config, size, _FULL))


def decoder(
    config: Config,
    attention: Attention,
    *,
    mlp_bias: bool = False,
    slides: Callable[[int], bool] | None = None,
) -> ModelSpec:
    """`slides` says which layers have a window if the config does not list them. With None, none can."""
    if config.text("hidden_act", "silu") not in ("silu", "swish"):
        raise Unsupported(
            f"{config.file} asks for the activation {config.text('hidden_act')!r}.", "snugllm runs only silu."
        )
    count = config.integer("num_hidden_layers", most=1024)
    mixers = [attention] * count
    if slides and config.has("sliding_window"):
        window = config.integer("sliding_window", most=1 << 30)
        sliding = replace(attention, window=window, rotary=rotary(config, attention.head_size, _SLIDING))
        mixers = [sliding if kind == _SLIDING else attention for kind in _layer_types(config, count, slides)]
    feed_forward = FeedForward(config.integer("intermediate_size", most=1 << 20), mlp_bias)
    return ModelSpec(
        architecture=config.text("model_type"),
        vocabulary=config.integer("vocab_size"),
        width=config.integer("hidden_size", most=1 << 20),
        layers=tuple(Layer(mixer, feed_forward) for mixer in mixers),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        tied_embeddings=config.boolean("tie_word_embeddings"),
        max_model_len=context_limit(config),
    )


def _layer_types(config: Config, count: int, slides: Callable[[int], bool]) -> list[str]:
    kinds = config.values.get("layer_types") or [_SLIDING if slides(i) else _FULL for i in range(count)]
    if (
        not isinstance(kinds, list)
        or len(kinds) != count
        or any(kind not in (_FULL, _SLIDING) for kind in kinds)
    ):
        raise config.complaint("layer_types", f"{_FULL} or {_SLIDING} for each of {count} layers")
    return kinds
