"""Compares every kernel that a model will use with the reference. `trial.py` runs this in another process."""

from contextlib import closing

from ...self_test import Trial, answer
from .attention import check_attention
from .comparer import Comparer
from .gated_delta import check_recurrence
from .matmul import check_matrix, shrunk
from .rowwise import check_cap, check_gates, check_routes, check_rows, check_sum
from .sampling import check_sampling


def check(trial: Trial) -> dict[str, float]:
    """Each operation's worst error, as a share of its tolerance."""
    with closing(Comparer(trial)) as on:
        check_rows(on)
        for matrix in dict.fromkeys(map(shrunk, trial.matrices)):
            check_matrix(on, matrix)
        for route in trial.routes:
            check_routes(on, route)
        for heads in trial.heads:
            check_attention(on, heads)
        for rule in trial.rules:
            check_recurrence(on, rule)
        for gates in trial.gates:
            check_gates(on, gates)
        for shape in trial.sums:
            check_sum(on, shape)
        if trial.logit_cap:
            check_cap(on)
        check_sampling(on)
        return on.worst


if __name__ == "__main__":
    answer(check)
