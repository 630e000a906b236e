"""Every buffer, by name. The runtime allocates these and nothing else."""

from collections.abc import Iterable, Iterator

from ...kernels.layouts import PAGE_TOKENS, Layout, Work, round_up
from ..models.spec import Attention, GatedDeltaNet, Mixer, ModelSpec
from ..models.weights import Weight
from .plan import Arena, Buffer, Capacity


def weight_buffers(
    spec: ModelSpec, weights: Iterable[Weight], layout: Layout, dtype: str
) -> Iterator[Buffer]:
    for weight in weights:
        if weight.role in ("plain", "constant"):
            yield Buffer(weight.name, "weights", (*filter(None, [weight.columns]), weight.rows), "float32")
            continue
        if weight.columns is None:
            yield Buffer(weight.name, "weights", (weight.rows,), "float32" if spec.float32_norms else dtype)
            continue
        stack = (weight.stack,) if weight.stack else ()
        for part, (shape, kind) in layout.matrix_parts(
            weight.rows, weight.columns, dtype, weight.quant
        ).items():
            yield Buffer(f"{weight.name}.{part}", "weights", (*stack, *shape), kind)
        if weight.bias:
            yield Buffer(f"{weight.name}.bias", "weights", (*stack, weight.rows), dtype)


def state_buffers(mixer: Mixer, sequences: int, dtype: str, prefix: str = "") -> Iterator[Buffer]:
    if isinstance(mixer, GatedDeltaNet):  # the state is a running sum, which 16 bits would blur
        shape = (sequences, mixer.value_heads, mixer.key_dim, mixer.value_dim)
        yield Buffer(f"{prefix}state", "cache", shape, "float32")
        yield Buffer(
            f"{prefix}conv_state", "cache", (sequences, mixer.conv_kernel_size, mixer.conv_dim), dtype
        )


def cache_buffers(
    mixer: Mixer, capacity: Capacity, dtype: str, cache_dtype: str, prefix: str = ""
) -> Iterator[Buffer]:
    """Of one layer."""
    if isinstance(mixer, GatedDeltaNet):
        yield from state_buffers(mixer, capacity.states, dtype, prefix)
    elif mixer.kv_cache_width:
        pages = capacity.window_pages if mixer.sliding_window else capacity.pages
        shape = (mixer.kv_heads, pages, PAGE_TOKENS, mixer.head_dim)
        yield Buffer(f"{prefix}keys", "cache", shape, cache_dtype)
        if isinstance(mixer, Attention):
            yield Buffer(f"{prefix}values", "cache", shape, cache_dtype)


def largest_work(spec: ModelSpec, weights: Iterable[Weight], tokens: int) -> Work:
    layers, attentions, experts = spec.layers, spec.attentions, spec.moes
    gated = max(
        (kind.intermediate_size for kind in (*experts, *(x.dense for x in layers)) if kind), default=0
    )
    matrices = [weight for weight in weights if weight.columns and weight.name != "inputs"]
    # One token's input to a stack of heads is a row for each.
    inputs = ((w.columns or 0) * (w.stack if w.role.startswith("latent") else 1) for w in matrices)
    return Work(
        tokens=tokens,
        input_width=max(inputs),
        output_width=max(
            spec.hidden_size,
            2 * gated,
            spec.layer_inputs_width,
            *(mixer.widths[0] for mixer in spec.mixers),
            *(e.num_experts for e in experts),
        ),
        query_heads=max((mixer.query_heads for mixer in attentions), default=1),
        head_dim=max((mixer.head_dim for mixer in attentions), default=1),
        kv_width=max((mixer.kv_width for mixer in attentions), default=1),
        vocab_size=spec.vocab_size,
        quantised=any(weight.quant for weight in matrices),
        experts=max((kind.num_experts for kind in experts), default=0),
        experts_per_token=max((kind.experts_per_token for kind in experts), default=0),
        expert_input_width=max(
            (max(spec.hidden_size, kind.intermediate_size) for kind in experts), default=0
        ),
        state_size=max((rule.value_width * rule.key_dim for rule in spec.delta_nets), default=0),
    )


def listed(arena: Arena, **shapes_by_dtype: dict[str, tuple[int, ...]]) -> Iterator[Buffer]:
    for dtype, shapes in shapes_by_dtype.items():
        for name, shape in shapes.items():
            yield Buffer(name, arena, shape, dtype)


def workspace_buffers(
    spec: ModelSpec, layout: Layout, capacity: Capacity, work: Work, activation_dtype: str
) -> Iterator[Buffer]:
    tokens, experts = capacity.step_tokens, spec.moes
    expert_width = max((kind.intermediate_size for kind in experts), default=0)
    # More rows than this are sampled in turns, each of which reads the output matrix again.
    logit_rows = min(capacity.rows, layout.logit_rows)
    activations = {
        "hidden": (tokens, spec.hidden_size),
        # A block's first matmul widens into one; attention or the gate narrows that into the other.
        "wide": (
            tokens * max(work.output_width, work.experts_per_token * max(2 * expert_width, spec.hidden_size)),
        ),
        "narrow": (
            tokens
            * max(
                work.input_width,
                work.experts_per_token * expert_width,
                *(rule.conv_dim for rule in spec.delta_nets),
            ),
        ),
        "last_hidden": (logit_rows, spec.hidden_size),
    }
    if any(kind.shared for kind in experts):
        activations["shared"] = (tokens, spec.hidden_size)
    if spec.layer_inputs:
        activations["layer_inputs"] = (tokens, spec.layer_inputs_width)
    if spec.delta_nets:
        activations["rates"] = (tokens * max(2 * rule.value_heads for rule in spec.delta_nets),)
    yield from listed("workspace", **{activation_dtype: activations})
    if experts:
        pairs = (tokens * work.experts_per_token,)
        yield from listed(
            "workspace",
            float32={"router_logits": (tokens * work.experts,), "route_weights": pairs},
            int32={"route_experts": pairs, "route_pairs": pairs, "route_starts": (work.experts + 1,)},
        )
    for index, rope in enumerate(spec.ropes):
        yield Buffer(f"rope.{index}", "workspace", (capacity.rope_rows, rope.rotary_dim), "float32")
        if rope.query_gain:
            yield Buffer(f"query_gains.{index}", "workspace", (capacity.rope_rows,), "float32")
    yield from listed(
        "workspace",
        float32={
            "residual": (tokens, spec.hidden_size),
            **dict.fromkeys(("logits", "sampler"), (logit_rows, spec.vocab_size)),
        },
        uint8={"scratch": (round_up(layout.scratch_bytes(work), 4),)},
    )
