"""Every buffer, by name. The runtime allocates these and nothing else."""

from collections.abc import Iterable, Iterator

from ...kernels.layouts import PAGE_TOKENS, Layout, Work, round_up
from ..models.spec import Attention, Mixer, ModelSpec, Recurrent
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
            weight.rows, weight.columns, dtype, weight.coding
        ).items():
            yield Buffer(f"{weight.name}.{part}", "weights", (*stack, *shape), kind)
        if weight.bias:
            yield Buffer(f"{weight.name}.bias", "weights", (*stack, weight.rows), dtype)


def state_buffers(mixer: Mixer, sequences: int, dtype: str, prefix: str = "") -> Iterator[Buffer]:
    if isinstance(mixer, Recurrent):  # the state is a running sum, which 16 bits would blur
        shape = (sequences, mixer.value_heads, mixer.key_size, mixer.value_size)
        yield Buffer(f"{prefix}state", "cache", shape, "float32")
        yield Buffer(f"{prefix}recent", "cache", (sequences, mixer.taps, mixer.channels), dtype)


def cache_buffers(
    mixer: Mixer, capacity: Capacity, dtype: str, cache_dtype: str, prefix: str = ""
) -> Iterator[Buffer]:
    """Of one layer."""
    if isinstance(mixer, Recurrent):
        yield from state_buffers(mixer, capacity.states, dtype, prefix)
    elif mixer.cached_width:
        pages = capacity.window_pages if mixer.window else capacity.pages
        shape = (mixer.kv_heads, pages, PAGE_TOKENS, mixer.head_size)
        yield Buffer(f"{prefix}keys", "cache", shape, cache_dtype)
        if isinstance(mixer, Attention):
            yield Buffer(f"{prefix}values", "cache", shape, cache_dtype)


def largest_work(spec: ModelSpec, weights: Iterable[Weight], tokens: int) -> Work:
    layers, attentions, experts = spec.layers, spec.attentions, spec.experts
    gated = max((kind.width for kind in (*experts, *(x.dense for x in layers)) if kind), default=0)
    matrices = [weight for weight in weights if weight.columns and weight.name != "inputs"]
    # One token's input to a stack of heads is a row for each.
    inputs = ((w.columns or 0) * (w.stack if w.role.startswith("latent") else 1) for w in matrices)
    return Work(
        tokens=tokens,
        input_width=max(inputs),
        output_width=max(
            spec.width,
            2 * gated,
            spec.layer_inputs_width,
            *(mixer.widths[0] for mixer in spec.mixers),
            *(e.count for e in experts),
        ),
        query_heads=max((mixer.query_heads for mixer in attentions), default=1),
        head_size=max((mixer.head_size for mixer in attentions), default=1),
        kv_width=max((mixer.kv_width for mixer in attentions), default=1),
        vocabulary=spec.vocabulary,
        quantised=any(weight.coding for weight in matrices),
        experts=max((kind.count for kind in experts), default=0),
        chosen=max((kind.chosen for kind in experts), default=0),
        expert_input_width=max((max(spec.width, kind.width) for kind in experts), default=0),
        state_size=max((rule.value_width * rule.key_size for rule in spec.rules), default=0),
    )


def listed(arena: Arena, **shapes_by_dtype: dict[str, tuple[int, ...]]) -> Iterator[Buffer]:
    for dtype, shapes in shapes_by_dtype.items():
        for name, shape in shapes.items():
            yield Buffer(name, arena, shape, dtype)


def workspace_buffers(
    spec: ModelSpec, layout: Layout, capacity: Capacity, work: Work, activation_dtype: str
) -> Iterator[Buffer]:
    tokens, experts = capacity.step_tokens, spec.experts
    expert_width = max((kind.width for kind in experts), default=0)
    # More rows than this are sampled in turns, each of which reads the output matrix again.
    logit_rows = min(capacity.rows, layout.logit_rows)
    activations = {
        "hidden": (tokens, spec.width),
        # A block's first matmul widens into one; attention or the gate narrows that into the other.
        "wide": (tokens * max(work.output_width, work.chosen * max(2 * expert_width, spec.width)),),
        "narrow": (
            tokens
            * max(work.input_width, work.chosen * expert_width, *(rule.channels for rule in spec.rules)),
        ),
        "last_hidden": (logit_rows, spec.width),
    }
    if any(kind.shared for kind in experts):
        activations["shared"] = (tokens, spec.width)
    if spec.layer_inputs:
        activations["layer_inputs"] = (tokens, spec.layer_inputs_width)
    if spec.rules:
        activations["rates"] = (tokens * max(2 * rule.value_heads for rule in spec.rules),)
    yield from listed("workspace", **{activation_dtype: activations})
    if experts:
        pairs = (tokens * work.chosen,)
        yield from listed(
            "workspace",
            float32={"router_logits": (tokens * work.experts,), "route_weights": pairs},
            int32={"route_experts": pairs, "route_pairs": pairs, "route_starts": (work.experts + 1,)},
        )
    for index, rotary in enumerate(spec.rotaries):
        yield Buffer(f"rotary.{index}", "workspace", (capacity.turns, rotary.channels), "float32")
        if rotary.query_gain:
            yield Buffer(f"query_gains.{index}", "workspace", (capacity.turns,), "float32")
    yield from listed(
        "workspace",
        float32={
            "residual": (tokens, spec.width),
            **dict.fromkeys(("logits", "sampler"), (logit_rows, spec.vocabulary)),
        },
        uint8={"scratch": (round_up(layout.scratch_bytes(work), 4),)},
    )
