"""Compares every kernel that a model will use with the reference, in a child process."""

from contextlib import closing

from ...self_test import SelfTest, answer
from .attention import check_attention
from .comparer import Comparer
from .expert_cache import check_expert_cache
from .gated_delta import check_delta_net
from .matmul import check_matrix, shrunk
from .rowwise import check_cap, check_gates, check_routes, check_rows, check_sum
from .sampling import check_sampling


def check(self_test: SelfTest) -> dict[str, float]:
    """Each operation's worst error, as a share of its tolerance."""
    with closing(Comparer(self_test)) as on:
        check_rows(on)
        for matrix in dict.fromkeys(map(shrunk, self_test.matrices)):
            check_matrix(on, matrix)
        for route in self_test.routes:
            check_routes(on, route)
        for attention in self_test.attentions:
            check_attention(on, attention)
        for layer in self_test.delta_nets:
            check_delta_net(on, layer)
        for gates in self_test.gates:
            check_gates(on, gates)
        for shape in self_test.sums:
            check_sum(on, shape)
        if self_test.logit_softcap:
            check_cap(on)
        if self_test.caches_experts:
            check_expert_cache(on)
        check_sampling(on)
        return on.worst


if __name__ == "__main__":
    answer(check)
