"""Kernels at the sizes of real models: right, the same every time, and how fast."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from snugllm.engine.checkpoint.block_types import BY_NAME
from snugllm.kernels.cuda.checks.comparer import TOLERANCES
from snugllm.kernels.cuda.timing import Timed, timed_attention, timed_matmul
from snugllm.kernels.interface import Matrix, SamplerOutput, SamplingBatch, Unavailable
from snugllm.kernels.layouts import MAX_TOP_LOGPROBS, QuantFormat
from snugllm.kernels.self_test import AttentionShape, MatrixShape

from .device import gpu_dtypes, open_gpu
from .report import Row, checked

# The likeliest to go wrong come first.
FORMATS = {
    "act-order GPTQ": QuantFormat("int4", 128, "float16", reordered=True),
    "FP8": QuantFormat("fp8", 128, "float32"),
    "AWQ": QuantFormat("int4", 128, "float16", has_zeros=True),
    **{name: BY_NAME[name].quant for name in ("Q4_K", "Q6_K", "MXFP4", "Q8_0", "Q4_0", "Q5_K", "IQ4_XS")},
    "16 bits": None,
}
# Llama-3.1-8B's MLP, whose second matmul uses split-K, and Qwen3-30B-A3B's experts. A token uses 8.
_SHAPES = {
    "gate_up": MatrixShape("linear", 28_672, 4096),
    "down": MatrixShape("linear", 4096, 14_336),
    "experts": MatrixShape("linear_by_expert", 1536, 2048, stack=128),
}
_TOKENS, _TOP_K, _REPEATS = (1, 16, 64, 511), 8, 200


def _speed(timed: Timed) -> str:
    seconds = timed.seconds()
    return f"{1e6 * seconds:,.1f} us, {timed.read_bytes / seconds / 1e9:,.0f} GB/s"


def _exact(backend: Any, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """By the dequantising kernel, which small sizes compare with the reference, and cuBLAS in float32."""
    weights = torch.empty(matrix.rows, matrix.columns, device=backend.gpu.device)
    backend.embed(torch.arange(matrix.rows, dtype=torch.int32).to(backend.gpu.device), matrix, out=weights)
    return (x if matrix.order is None else x[:, matrix.order.long()]).float() @ weights.T


def _cases(name: str, rehearsal: bool) -> Iterator[tuple[str, Timed]]:
    for kind, shape in _SHAPES.items():
        shape = replace(shape, quant=FORMATS[name])
        shape = replace(shape, rows=32, columns=512, stack=min(3, shape.stack)) if rehearsal else shape
        for tokens in _TOKENS[:2] if rehearsal else _TOKENS:
            with open_gpu() as backend:
                timed = timed_matmul(backend, shape, gpu_dtypes()[0], tokens, min(_TOP_K, shape.stack) or 1)
                yield f"{name} {kind}, {tokens} at once", timed


def _check(label: str, timed: Timed, repeats: int) -> Row:
    """Each repeat starts from NaN, so that a partial sum that is read too early shows."""
    call: Any = timed.calls[0]
    backend, (x, matrix, *routed), out = timed.backend, call.args, call.keywords["out"]
    with backend.gpu.active():
        call()
        first, changed = out.clone(), torch.zeros((), dtype=torch.bool, device=backend.gpu.device)
        for _ in range(repeats):
            out.fill_(torch.nan)
            call.keywords["scratch"].fill_(255)
            call()
            changed |= (out != first).any()
        exact = first.float() * torch.nan if routed else _exact(backend, x, matrix)
        for routes in routed:
            chosen = routes.experts.cpu()
            for expert in chosen.unique().tolist():
                pairs = (chosen.flatten() == expert).nonzero().flatten().to(backend.gpu.device)
                exact[pairs] = _exact(backend, x[pairs // chosen.shape[1]], matrix.at(expert))
        error = float(((first - exact).abs() / exact.abs().amax(1, keepdim=True)).max().cpu())
        is_steady = not changed.cpu()
    result = f"Error {error:.0e}; {repeats} repeats {'give the same bits' if is_steady else 'differ'}"
    return checked(label, result, is_steady and error <= TOLERANCES[x.dtype])


def matmuls(name: str, rehearsal: bool, _: Path) -> Iterator[Row]:
    for label, timed in _cases(name, rehearsal):
        try:
            yield _check(label, timed, 1 if rehearsal else _REPEATS)
        except Unavailable as failure:
            yield Row(label, failure.cause, "FAIL")


def times(rehearsal: bool, _: Path) -> Iterator[Row]:
    """With the GPU to itself, and the matmuls already compiled."""
    yield from _other_times(rehearsal)
    for name in FORMATS:
        yield from (Row(f"Time of {label}", _speed(timed)) for label, timed in _cases(name, rehearsal))


def _other_times(rehearsal: bool) -> Iterator[Row]:
    dtype, (context, step, vocab_size) = (
        gpu_dtypes()[0],
        (32, 4, 1003) if rehearsal else (8192, 1024, 151_936),
    )
    with open_gpu() as backend:
        for tokens in (1, step):
            timed = timed_attention(
                backend, AttentionShape(32, 8, 128, False), (dtype, dtype), tokens, context
            )
            yield Row(f"Attention over {context:,} tokens, {tokens:,} at once", _speed(timed))

        def on_gpu(*values: object) -> torch.Tensor:
            tensor = torch.tensor(values)
            return tensor.to(torch.float32 if tensor.is_floating_point() else torch.int32).to(
                backend.gpu.device
            )

        for rule, (temperature, top_k, top_p) in {
            "greedy": (0.0, 0, 1.0),
            "top-k and top-p": (0.7, 40, 0.9),
            "top-p": (1.0, 0, 0.95),
        }.items():
            with backend.gpu.active():
                logits, scratch = (on_gpu((3 * torch.randn(vocab_size)).tolist()) for _ in range(2))
                rules = map(on_gpu, (temperature, top_k, top_p, 0.0, 0.5, 0))
                batch = SamplingBatch(
                    *rules,
                    edit_starts=on_gpu(0, 0),
                    edits=on_gpu([0.0] * 3),
                    mask_starts=on_gpu(-1),
                    masks=on_gpu(0),
                )
                out = SamplerOutput(*(on_gpu([zero] * (1 + MAX_TOP_LOGPROBS)) for zero in (0, 0.0)))
            timed = Timed(
                backend, [partial(backend.sample, logits, batch, scratch=scratch, out=out)], 4 * vocab_size
            )
            yield Row(f"Sampling, {rule}", _speed(timed))
        yield Row(
            "The least kernel",
            f"{1e6 * Timed(backend, [partial(backend.cap, logits[:, :16], 30)], 0).seconds():,.1f} us",
        )
