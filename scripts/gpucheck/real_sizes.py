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
    "gate_up": MatrixShape("linear", 28_672, 4096, gated="both"),
    "down": MatrixShape("linear", 4096, 14_336),
    "experts": MatrixShape("linear_by_expert", 1536, 2048, stack=128, gated="both"),
}
_HEADS = AttentionShape(32, 8, 128, False)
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


def _steady(timed: Timed, repeats: int) -> bool:
    """Each repeat starts from NaN, so that a partial result that is read too early shows."""
    call: Any = timed.calls[0]
    out, device = call.keywords["out"], timed.backend.gpu.device
    call()
    first, changed = out.clone(), torch.zeros((), dtype=torch.bool, device=device)
    for _ in range(repeats):
        for buffer in call.keywords.values():
            buffer.view(torch.uint8).fill_(255)
        call()
        changed |= (out != first).any()
    return not changed.cpu()


def _error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float(((found - exact).abs() / exact.abs().amax(1, keepdim=True)).max().cpu())


def _row(label: str, errors: list[float], dtype: torch.dtype, repeats: int, is_steady: bool) -> Row:
    result = f"Error {max(errors):.0e}; {repeats} repeats {'give the same bits' if is_steady else 'differ'}"
    return checked(label, result, is_steady and all(error <= TOLERANCES[dtype] for error in errors))


def _check(label: str, timed: Timed, repeats: int) -> Row:
    call: Any = timed.calls[0]
    backend, (x, matrix, routes, *_), out = timed.backend, (*call.args, None), call.keywords["out"]
    with backend.gpu.active():
        is_steady, errors = _steady(timed, repeats), []
        if "gate_up" in call.keywords:  # the product is of the gates and ups as they were rounded
            [matrix], products, out = matrix, out, call.keywords["gate_up"]
            gates, ups = out.float().chunk(2, 1)
            errors.append(_error(products, torch.nn.functional.silu(gates) * ups))
        exact = out.float() * torch.nan if routes else _exact(backend, x, matrix)
        if routes:
            chosen = routes.experts.cpu()
            for expert in chosen.unique().tolist():
                pairs = (chosen.flatten() == expert).nonzero().flatten().to(backend.gpu.device)
                exact[pairs] = _exact(backend, x[pairs // chosen.shape[1]], matrix.at(expert))
        return _row(label, [*errors, _error(out, exact)], x.dtype, repeats, is_steady)


def attention(rehearsal: bool, _: Path) -> Iterator[Row]:
    """A lone token, whose programs write its key and value, and merge their own splits."""
    dtype, repeats = gpu_dtypes()[0], 1 if rehearsal else _REPEATS
    for context in (128,) if rehearsal else (128, 8192):
        with open_gpu() as backend, backend.gpu.active():
            timed = timed_attention(backend, _HEADS, (dtype, dtype), 1, context)
            call: Any = timed.calls[0]
            qkv, layer, _ = call.args
            queries, *newest = qkv.float().view(-1, _HEADS.kv_heads, _HEADS.head_dim).tensor_split((-2, -1))
            caches = [cache.flatten(1, 2)[:, :context].normal_() for cache in (layer.keys, layer.values)]
            keys, values = (
                torch.cat((cache[:, :-1].float(), new.transpose(0, 1)), 1)
                for cache, new in zip(caches, newest, strict=True)
            )
            scores = queries.reshape(_HEADS.kv_heads, -1, _HEADS.head_dim) @ keys.mT * layer.scale
            exact, is_steady = (scores.softmax(2) @ values).view(1, -1), _steady(timed, repeats)
            errors = [_error(call.keywords["out"], exact)]
        yield _row(f"Attention of one token to {context:,}", errors, qkv.dtype, repeats, is_steady)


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
            timed = timed_attention(backend, _HEADS, (dtype, dtype), tokens, context)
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
