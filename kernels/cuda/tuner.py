"""Times variations of the tiles on a model's own shapes, in a child process that tells the winners."""

import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial

from ..child_process import tell
from ..interface import Unavailable
from ..self_test import TuningRequest
from .checks.attention import check_attention
from .checks.comparer import Comparer
from .checks.matmul import check_matrix, shrunk
from .timing import Timed, copy_bytes_a_second, timed_attention, timed_matmul
from .tuning import CHOICES, Variation

_LEAST_GAIN = 1.03  # less may be noise


@dataclass(frozen=True)
class _Subject:
    label: str
    make: Callable[[], Timed]
    check: Callable[[], None]


def _subjects(on: Comparer, request: TuningRequest) -> Iterator[_Subject]:
    """Decoding first. cuBLAS takes all dense matrices in a long step, and plain ones that apply no gate."""
    shapes, dtype = request.shapes, request.shapes.dtype
    top_k = max((route.experts_per_token for route in shapes.routes), default=1)
    # A gate's matrix and an up's are tuned as one. The later is kept, since it applies the gate.
    placed = (replace(each, first_output=0, output_width=0) for each in shapes.matrices)
    matrices = {replace(each, gated=""): each for each in placed}
    for phase, tokens in (("decode", 1), ("prefill", request.step_tokens)):
        for matrix in matrices.values():
            routed = matrix.use == "linear_by_expert"
            is_ours = matrix.quant or (matrix.gated and on.backend.gates_plain_matrices(on.dtype))
            if routed or (is_ours and matrix.use != "embed" and phase == "decode"):
                label = f"{'Experts' if routed else 'Matmul'} {matrix.rows} x {matrix.columns}, {phase}"
                make = partial(timed_matmul, on.backend, matrix, dtype, tokens, top_k if routed else 1)
                yield _Subject(label, make, partial(check_matrix, on, shrunk(matrix)))
        for heads in shapes.attentions:
            label = f"Attention {heads.query_heads} x {heads.head_dim}, {phase}"
            sizes = ((dtype, shapes.cache_dtype), tokens, request.context_tokens)
            yield _Subject(
                label,
                partial(timed_attention, on.backend, heads, *sizes),
                partial(check_attention, on, heads),
            )


def _tuned(on: Comparer, subject: _Subject, deadline: float) -> dict[str, object] | None:
    """One choice at a time. A winner is faster twice, and matches the reference. None if time runs out."""
    tuning, timed = on.backend.tuning, subject.make()

    def seconds(variation: Variation) -> float:
        tuning.trial = variation
        return timed.seconds()

    best = Variation()
    usual_seconds = least = seconds(best)
    key, tuning.tried_tile = tuning.last  # the check has other tiles too, which the variation may not suit
    for name, values in CHOICES.items():
        for trial in [best._replace(**{name: value}) for value in values]:
            if time.monotonic() >= deadline:
                return None
            with suppress(Unavailable):  # it spills, needs more shared memory than there is, or is wrong
                if seconds(trial) * _LEAST_GAIN < least and seconds(best) > _LEAST_GAIN * (
                    found := seconds(trial)
                ):
                    subject.check()
                    best, least = trial, found
    times = {"usual_seconds": usual_seconds, "seconds": least, "read_bytes": timed.read_bytes}
    return {"label": subject.label, "key": key, "variation": best, **times}


def tune(request: TuningRequest, report: Callable[..., None] = tell) -> None:
    deadline = time.monotonic() + request.most_seconds
    with closing(Comparer(request.shapes)) as on:
        subjects, kernels = [*_subjects(on, request)], []
        report(bytes_a_second=copy_bytes_a_second(on.backend, request.copied_bytes), count=len(subjects))
        for subject in subjects:
            if time.monotonic() < deadline and (found := _tuned(on, subject, deadline)):
                kernels.append(found)
                report(kernels=kernels)
    report(finished=True)


if __name__ == "__main__":
    tune(pickle.loads(bytes.fromhex(sys.argv[1])))
