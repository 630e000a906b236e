"""Checks the operations that take each token by itself."""

import torch

from ...interface import Norm, Routes
from ...self_test import GateShape, RouteShape, SumShape
from .comparer import TOLERANCES, Comparer, poison


def check_rows(on: Comparer) -> None:
    width, dtype = on.self_test.hidden_size, on.dtype
    rows = torch.tensor([6, 0, 3, 3], dtype=torch.int32)
    on.compare("select", 1e-9, x=on.random(7, width), rows=rows, out=poison(4, width, dtype=dtype))
    norm, update = Norm(on.random(width, dtype=on.norm_dtype), 1e-2), on.random(3, width)
    for added, out in ((None, poison(3, width, dtype=dtype)), (update, update)):
        residual = on.random(3, width, dtype=torch.float32)
        on.compare("add_norm", on.tolerance, residual=residual, update=added, norm=norm, out=out)
    for inner in on.self_test.inner_norm_widths:
        x, norm = on.random(3, inner), Norm(on.random(inner, dtype=on.norm_dtype), 1e-2)
        on.compare("add_norm", on.tolerance, residual=x, update=None, norm=norm, out=x)
    for half in on.self_test.gate_widths:
        # The activations differ most from one another near 0, and overflow far from it.
        x, out = on.random(3, 2 * half) * torch.tensor([[8], [1], [8]]), poison(3, half, dtype=dtype)
        on.compare("gate", on.tolerance, x=x, activation=on.self_test.activation, out=out)


def check_gates(on: Comparer, shape: GateShape) -> None:
    x = on.random(3, shape.parts * shape.width)
    gates = (on.random(3, 1, dtype=torch.float32) if shape.lone else on.random(3, shape.width)) * 4
    first, out = x.shape[1] - shape.width, gates if shape.parts > 1 else x
    on.compare("modulate", on.tolerance, x=x, gates=gates, activation=shape.activation, first=first, out=out)


def check_sum(on: Comparer, shape: SumShape) -> None:
    residual = on.random(3, shape.width, dtype=torch.float32)
    activation, update = on.random(3, shape.width), on.random(3, shape.width)
    update = update.float() if shape.float32_update else update
    x = residual if shape.of_residual else activation
    out = residual if shape.into_residual else activation
    gain = torch.tensor([0.3]) if shape.gain else None
    on.compare("add", on.tolerance, x=x, update=update if shape.update else None, gain=gain, out=out)


def check_cap(on: Comparer) -> None:
    logits = on.random(2, on.self_test.vocab_size, dtype=torch.float32) * torch.tensor([[4], [900]])
    on.compare("cap", TOLERANCES[torch.float32], logits=logits, limit=on.self_test.logit_softcap)


def empty_routes(tokens: int, experts: int, top_k: int) -> Routes:
    ids, pairs, starts = (
        poison(*shape, dtype=torch.int32) for shape in ((tokens, top_k), (tokens * top_k,), (experts + 1,))
    )
    return Routes(ids, poison(tokens, top_k), pairs, starts)


def check_routes(on: Comparer, shape: RouteShape) -> None:
    tokens, width = 7, on.self_test.hidden_size
    logits = (on.random(tokens, shape.num_experts, dtype=torch.float32) * 4).round() / 4  # with ties
    logits[[2, -1]] = torch.nan
    positions = torch.tensor([5, 0, 1, 2, 9, -1, -1], dtype=torch.int32)
    routes = empty_routes(tokens, shape.num_experts, shape.experts_per_token)
    gains = on.random(shape.num_experts, dtype=torch.float32) if shape.gains else None
    inputs = {"logits": logits, "positions": positions, "routing": shape.routing, "gains": gains}
    if shape.routing.sigmoid:
        inputs["offsets"] = on.random(shape.num_experts, dtype=torch.float32) / 4
    on.compare("route", TOLERANCES[torch.float32], None, **inputs, out=routes)
    for lone in (slice(0, 1), slice(-1, None)):  # one token is sorted by other code
        alone = inputs | {"logits": logits[lone].clone(), "positions": positions[lone].clone()}
        own = empty_routes(1, shape.num_experts, shape.experts_per_token)
        on.compare("route", TOLERANCES[torch.float32], None, **alone, out=own)
    x, out = on.random(tokens * shape.experts_per_token, width), on.random(tokens, width)
    on.compare("combine", on.tolerance, x=x, routes=routes, shared=out if shape.shared else None, out=out)
