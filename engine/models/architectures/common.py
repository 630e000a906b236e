"""What the Llama-like architectures share. Each states only how it differs."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from ....kernels.interface import Activation, Routing
from ...checkpoint.config import Config
from ...errors import NotNative, brief
from ..rope import context_limit, read_rope
from ..spec import MLA, MLP, Attention, Layer, Mixer, ModelSpec, MoE

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
MOST_LAYERS = 1024
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), "gelu_tanh"),
}


def grouped_query(config: Config, *, partial_rope: bool = False) -> Attention:
    heads = config.integer("num_attention_heads", most=1024)
    kv = config.integer("num_key_value_heads", heads)
    if heads % kv or heads // kv > 128:
        raise config.complaint(
            "num_key_value_heads", f"a divisor of the {heads} num_attention_heads, at most 128 to one"
        )
    hidden_size = config.integer("hidden_size", most=1 << 20)
    if not config.has("head_dim") and (not 2 <= hidden_size // heads <= 512 or hidden_size // heads % 2):
        raise config.complaint("hidden_size", f"num_attention_heads ({heads}) times an even size up to 512")
    head_dim = config.integer("head_dim", hidden_size // heads, least=2, most=512)
    if head_dim % 2:
        raise config.complaint("head_dim", "even")
    rope = read_rope(config, head_dim, FULL, partial=partial_rope)
    interleaved = config.boolean("rope_interleave")
    return Attention(heads, kv, head_dim, head_dim**-0.5, rope, rope_interleaved=interleaved)


def biased_attention(config: Config, *, partial_rope: bool = False) -> Attention:
    bias = config.boolean("attention_bias")
    return replace(grouped_query(config, partial_rope=partial_rope), qkv_bias=bias, out_bias=bias)


def dense(config: Config, *, bias: bool = False) -> MLP:
    return MLP(config.integer("intermediate_size", most=1 << 20), bias)


def read_moe(config: Config, count_key: str, width_key: str, routing: Routing) -> MoE:
    count = config.integer(count_key, most=1024)
    per_token = config.integer("num_experts_per_tok", most=min(32, count))
    return MoE(count, per_token, config.integer(width_key, most=1 << 20), routing)


def decoder(
    config: Config,
    mixer: Attention | MLA,
    feed_forward: Callable[[int], MLP | MoE] | None = None,
    *,
    slides: Callable[[int], bool] | None = None,
    activation_key: str = "hidden_act",
) -> ModelSpec:
    """`slides` says which layers have a window if the config does not list them. With None, none can."""
    activation = config.text(activation_key, "silu")
    if activation not in _ACTIVATIONS:
        raise NotNative(f"the activation {brief(activation)}")
    count, limit = layer_count(config), context_limit(config)
    mixers = [mixer] * count
    if slides and config.has("sliding_window") and isinstance(mixer, Attention):
        window = config.integer("sliding_window", most=1 << 30)
        rope = read_rope(config, mixer.head_dim, SLIDING, partial=mixer.rope.rotary_dim < mixer.head_dim)
        sliding = replace(mixer, sliding_window=window if window < limit else None, rope=rope)
        mixers = [sliding if kind == SLIDING else mixer for kind in layer_types(config, SLIDING, slides)]
    feed_forward = feed_forward or (lambda _: dense(config))
    return ModelSpec(
        architecture=config.text("model_type"),
        vocab_size=config.integer("vocab_size"),
        hidden_size=config.integer("hidden_size", most=1 << 20),
        layers=tuple(Layer(mixer, feed_forward(index)) for index, mixer in enumerate(mixers)),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        tied_embeddings=config.boolean("tie_word_embeddings"),
        max_model_len=limit,
        activation=_ACTIVATIONS[activation],
    )


def with_mixers(spec: ModelSpec, mixers: Iterable[Mixer]) -> ModelSpec:
    layers = (replace(layer, mixer=mixer) for layer, mixer in zip(spec.layers, mixers, strict=True))
    return replace(spec, layers=tuple(layers))


def layer_count(config: Config) -> int:
    return config.integer("num_hidden_layers", most=MOST_LAYERS)


def layer_types(config: Config, other: str, is_other: Callable[[int], bool]) -> list[str]:
    """Each is full attention or the `other` kind, which `is_other` decides if the config lists none."""
    count = layer_count(config)
    kinds = config.values.get("layer_types") or [other if is_other(i) else FULL for i in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count or any(kind not in (FULL, other) for kind in kinds):
        raise config.complaint("layer_types", f"{FULL} or {other} for each of the {count} num_hidden_layers")
    return kinds
