"""One kernel's time on the GPU, at a model's real size and on random data."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from ..interface import MATRIX_PARTS, AttentionLayer, Batch, Matrix, Norm, Routes
from ..layouts import PAGE_TOKENS, Work
from ..self_test import AttentionShape, MatrixShape
from ..torch_backend import torch_dtype
from .checks.matmul import SCALE_CODES
from .layout import CudaLayout

_ROTATED_BYTES, _MOST_CALLS = 256 << 20, 64  # more than any L2 cache holds
_LONG_SECONDS, _WARMING_SECONDS, _REPLAYS = 0.005, 0.03, 5
_SCRATCH_BYTES = 32 << 20


@dataclass(frozen=True)
class Timed:
    """Calls that do the same work on different memory, so that few find their data in the L2 cache."""

    backend: Any
    calls: list[Callable[[], None]]
    read_bytes: int  # by one call

    def seconds(self) -> float:
        """Of one call. Short ones are timed in a CUDA graph, where launching costs what it does in a step."""
        backend, calls = self.backend, self.calls
        backend.replay(calls[0])  # which compiles it
        if (once := self._run(calls[0])) > _LONG_SECONDS:
            return once
        calls = calls * (_MOST_CALLS // len(calls))
        graph = backend.capture(lambda: [call() for call in calls])
        warm_at = time.perf_counter() + _WARMING_SECONDS  # a GPU slows its clocks while a kernel is compiled
        while time.perf_counter() < warm_at:
            self._run(graph)
        return statistics.median(self._run(graph) for _ in range(_REPLAYS)) / len(calls)

    def _run(self, recording: Callable[[], None]) -> float:
        self.backend.gpu.wait()
        began = time.perf_counter()
        self.backend.replay(recording)
        self.backend.gpu.wait()
        return time.perf_counter() - began


def _copies(size_bytes: int) -> int:
    return min(_MOST_CALLS, -(-_ROTATED_BYTES // size_bytes))


def _integers(backend: Any, values: object) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32).contiguous().to(backend.gpu.device)


def random_matrix(backend: Any, shape: MatrixShape, dtype: str) -> Matrix:
    """With every code valid, and weights that are small. Call it while the GPU is active."""
    quant, stack, parts = shape.quant, (shape.stack,) * bool(shape.stack), dict[str, Any]()
    for name, (size, kind) in CudaLayout().matrix_parts(shape.rows, shape.columns, dtype, quant).items():
        parts[name] = part = torch.empty((*stack, *size), dtype=torch_dtype(kind), device=backend.gpu.device)
        if name == "order":
            part.copy_(_integers(backend, torch.randperm(shape.columns)))
        elif quant is None:
            part.normal_(0, 0.02)
        elif part.is_floating_point():
            part.uniform_(0.5, 1).div_(SCALE_CODES[quant.scale_codes][2] * (16 << quant.bits))
        elif name == "data":
            part.random_(0, 127 if quant.kind == "fp8" else 256)
        else:
            part.random_(*((0, 1 << quant.bits) if name == "zeros" else SCALE_CODES[quant.scale_codes][:2]))
    return Matrix(rows=shape.rows, columns=shape.columns, quant=quant, **parts)


def random_routes(backend: Any, tokens: int, experts: int, top_k: int) -> Routes:
    chosen = torch.rand(tokens, experts).topk(top_k).indices
    starts = torch.cat((torch.zeros(1), chosen.flatten().bincount(minlength=experts).cumsum(0)))
    ids, pairs, starts = (
        _integers(backend, x) for x in (chosen, chosen.flatten().argsort(stable=True), starts)
    )
    return Routes(ids, None, pairs, starts)


def timed_matmul(backend: Any, shape: MatrixShape, dtype: str, tokens: int, top_k: int = 1) -> Timed:
    """For a stack of experts, each token goes to `top_k` of them. A lone token's matmul includes its gate."""
    gated = shape.gated if tokens == 1 else ""
    first_output = shape.rows * (gated == "up")
    with backend.gpu.active():
        first = random_matrix(backend, shape, dtype)
        size_bytes = sum(part.nbytes for name in MATRIX_PARTS if (part := getattr(first, name)) is not None)
        others = (random_matrix(backend, shape, dtype) for _ in range(_copies(size_bytes) - 1))
        matrices = [replace(each, first_output=first_output) for each in (first, *others)]
        empty = partial(torch.empty, device=backend.gpu.device, dtype=torch_dtype(dtype))
        x, scratch = empty(tokens, shape.columns).normal_(), empty(_SCRATCH_BYTES, dtype=torch.uint8)
        out_dtype = torch.float32 if shape.use == "logits" else x.dtype
        out = empty(tokens * top_k, first_output + shape.rows, dtype=out_dtype).normal_()
        products = empty(top_k, out.shape[1] // 2)
        read_bytes = (
            round(size_bytes * (1 - (1 - top_k / shape.stack) ** tokens)) if shape.stack else size_bytes
        )
        routings = [
            random_routes(backend, tokens, shape.stack, top_k) if shape.stack else None
            for _ in range(_copies(read_bytes))
        ]

    def call(matrix: Matrix, routes: Routes | None) -> Callable[[], None]:
        if gated:
            buffers = {"scratch": scratch, "gate_up": out, "out": products}
            return partial(backend.linear_and_gate, x, [matrix], routes, "silu", **buffers)
        if routes:
            return partial(backend.linear_by_expert, x, matrix, routes, scratch=scratch, out=out)
        return partial(backend.linear, x, matrix, scratch=scratch, out=out)

    return Timed(backend, [*map(call, cycle(matrices), routings)], read_bytes)


def _empty_layer(
    backend: Any, shape: AttentionShape, dtypes: tuple[str, str], pages: int, context: int
) -> AttentionLayer:
    """Its RoPE rotates nothing. Call it while the GPU is active."""
    (dtype, cache_dtype), zeros = map(torch_dtype, dtypes), partial(torch.zeros, device=backend.gpu.device)
    cache = partial(zeros, shape.kv_heads, pages, PAGE_TOKENS, shape.head_dim, dtype=cache_dtype)
    rope, rank = zeros(context, shape.head_dim - shape.nope_dim), shape.nope_dim * shape.mla
    rope[:, : rope.shape[1] // 2].fill_(1)
    norm = Norm(zeros(rank or shape.head_dim, dtype=dtype).fill_(1), 1e-6) if shape.normalised else None
    return AttentionLayer(
        *(shape.query_heads, shape.kv_heads, shape.head_dim, 0.1, None, rope),
        keys=cache(),
        values=None if shape.mla else cache(),
        query_norm=None if shape.mla else norm,
        key_norm=norm,
        query_gains=zeros(context).fill_(1) if shape.query_gains else None,
        kv_lora_rank=rank,
        value_epsilon=1e-6 if shape.value_norm else None,
        shares_kv=shape.shares_kv,
        sinks=zeros(shape.query_heads) if shape.sinks else None,
    )


def timed_attention(
    backend: Any, shape: AttentionShape, dtypes: tuple[str, str], tokens: int, context: int
) -> Timed:
    """The last `tokens` of one sequence. `dtypes` are those of the activations and of the KV cache.

    A lone token's includes RoPE and the write to the KV cache.
    """
    dtype, cache_dtype = map(torch_dtype, dtypes)
    kinds, pages = 1 if shape.mla else 2, -(-context // PAGE_TOKENS)
    read_bytes = kinds * shape.kv_heads * pages * PAGE_TOKENS * shape.head_dim * cache_dtype.itemsize
    with backend.gpu.active():
        zeros = partial(torch.zeros, device=backend.gpu.device)
        layer = _empty_layer(backend, shape, dtypes, pages * _copies(read_bytes), context)
        heads = shape.query_heads + kinds * shape.kv_heads
        qkv = zeros(tokens, heads * shape.head_dim, dtype=dtype).normal_()
        out = zeros(tokens, shape.query_heads * layer.value_dim, dtype=dtype)
        work = Work(1, 1, 1, shape.query_heads, shape.head_dim, 1, 1)
        scratch = zeros(CudaLayout().scratch_bytes(work), dtype=torch.uint8)
        positions, owners, starts = (
            _integers(backend, x) for x in (range(context - tokens, context), [0] * tokens, [0, tokens])
        )
        tables = [_integers(backend, table) for table in torch.arange(layer.keys.shape[1]).view(-1, 1, pages)]
    attend = partial(backend.rope_and_attend if tokens == 1 else backend.attend, qkv, layer)
    batches = (Batch(positions, owners, starts, table, positions) for table in tables)
    return Timed(backend, [partial(attend, each, scratch=scratch, out=out) for each in batches], read_bytes)


def copy_bytes_a_second(backend: Any, size_bytes: int) -> float:
    """In a copy within the GPU, counting both the reads and the writes."""
    with backend.gpu.active():
        source, target = (
            torch.empty(size_bytes, dtype=torch.uint8, device=backend.gpu.device).random_() for _ in range(2)
        )
    return 2 * size_bytes / Timed(backend, [partial(backend.copy, source, out=target)], size_bytes).seconds()
