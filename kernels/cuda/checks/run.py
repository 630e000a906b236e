"""Compares every kernel that a model will use with the reference, in a child process."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from ...self_test import SelfTest, answer
from .attention import check_attention
from .comparer import Comparer
from .encoder import check_both_ways, check_layer_norm, check_pool, check_ungated
from .expert_cache import check_expert_cache
from .gated_delta import check_delta_net
from .matmul import check_matrix, shrunk
from .rowwise import check_cap, check_gates, check_routes, check_rows, check_sum
from .sampling import check_sampling
from .vision import check_tower


def checks(on: Comparer) -> Iterator[tuple[object, Callable[[], None]]]:
    """Each with what it is about."""
    asked = on.self_test
    yield "norms", partial(check_rows, on)
    by_shape: list[tuple[Callable[[Comparer, Any], None], Iterable[object]]] = [
        (check_matrix, dict.fromkeys(map(shrunk, asked.matrices))),
        (check_routes, asked.routes),
        (check_attention, asked.attentions),
        (check_delta_net, asked.delta_nets),
        (check_gates, asked.gates),
        (check_sum, asked.sums),
        (check_both_ways, asked.encoder_heads),
        (check_layer_norm, asked.layer_norms),
        (check_ungated, asked.ungated),
        (check_pool, asked.pools),
        (check_tower, asked.towers),
    ]
    for check_one, shapes in by_shape:
        yield from ((shape, partial(check_one, on, shape)) for shape in shapes)
    if asked.logit_softcap:
        yield "soft-capping", partial(check_cap, on)
    if asked.caches_experts:
        yield "the expert cache", partial(check_expert_cache, on)
    if asked.towers or not asked.pools:
        yield "sampling", partial(check_sampling, on)


def check(self_test: SelfTest) -> dict[str, float]:
    """Each operation's worst error, as a share of its tolerance."""
    with closing(Comparer(self_test)) as on:
        for _, run in checks(on):
            run()
        return on.worst


if __name__ == "__main__":
    answer(check)
