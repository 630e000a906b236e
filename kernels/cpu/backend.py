"""Each operation as a launch or two of a compiled kernel."""

import struct
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..interface import Backend, Batch, Draws, Heads, Matrix, Norm, Picks, Resources
from . import attention, isa, matmul, rowwise, sampling
from .compiler import Compiler, Variant
from .team import HEADER_WORDS, Team

Argument = Tensor | int | float | None

_NO_WINDOW = 1 << 30
# Enough shares of a matmul that a slow thread is made up for; few enough that each is one long stream.
_SHARES_PER_THREAD = 8


@dataclass
class Program:
    words: "array[int]" = field(default_factory=lambda: array("q"))
    # The words hold bare addresses, so the program keeps what they point into alive.
    tensors: dict[int, Tensor] = field(default_factory=dict)


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class CpuBackend(Backend[Program]):
    def __init__(self, resources: Resources) -> None:
        self._isa = isa.chosen()
        self._compiler = Compiler(self._isa, resources.cache_folder, resources.on_compile)
        self._threads = resources.threads
        self._scratch = {
            name: resources.scratch.view(getattr(torch, name)) for name in ("bfloat16", "float32")
        }
        self._team = Team(self._compiler, resources.threads)
        self._program = Program()

    def store(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        matmul.pack(matrix.data, first_row, rows, self._isa.panel)

    def record(self, operations: Callable[[], None]) -> Program:
        self._program = program = Program()
        operations()
        program.words.append(0)
        self._program = Program()
        return program

    def replay(self, *recordings: Program) -> None:
        self._team.run([program.words for program in recordings])

    def close(self) -> None:
        self._team.close()
        self._scratch.clear()

    def _launch(
        self, kernel: Callable[..., None], items: int, *arguments: Argument, **constants: int
    ) -> None:
        kinds, words = zip(*map(self._encode, arguments), strict=True)
        address = self._compiler.address(Variant(kernel, kinds, tuple(constants.items())))
        self._program.words.extend((HEADER_WORDS + len(words), address, items, *words))

    def _encode(self, argument: Argument) -> tuple[str, int]:
        if argument is None:
            return "none", 0
        if isinstance(argument, int):
            return "int", argument
        if isinstance(argument, float):
            return "float", struct.unpack("i", struct.pack("f", argument))[0]
        if not argument.is_contiguous():
            raise ValueError("The CPU kernels take contiguous tensors.")
        self._program.tensors[id(argument)] = argument
        return _dtype_name(argument), argument.data_ptr()

    def embed(self, ids: Tensor, table: Matrix, *, out: Tensor) -> None:
        self._launch(matmul.embed, out.shape[0], ids, table.data, out, table.columns, table.data.shape[1])

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, *, out: Tensor) -> None:
        rows, width = out.shape
        self._launch(rowwise.add_norm, rows, residual, update, norm.weight, out, width, norm.epsilon)

    def linear(self, x: Tensor, weight: Matrix, *, out: Tensor) -> None:
        rows, depth = x.shape[0], weight.data.shape[1]
        grouped = self._scratch[matmul.input_dtype(self._isa, _dtype_name(weight.data))]
        self._launch(matmul.regroup, -(-rows // self._isa.tile_rows), x, grouped, rows, weight.columns, depth)
        panels = -(-weight.rows // self._isa.panel)
        # Several tiles of rows reuse a panel from the cache, so there the finest shares balance best.
        items = panels if rows > self._isa.tile_rows else min(panels, _SHARES_PER_THREAD * self._threads)
        operands = (grouped, weight.data, weight.bias, out)
        self._launch(matmul.multiply, items, *operands, rows, weight.rows, depth, items)

    def rotate_and_cache(self, qkv: Tensor, heads: Heads, batch: Batch) -> None:
        norms: list[Argument] = []
        for norm in (heads.query_norm, heads.key_norm):
            norms += (norm.weight, norm.epsilon) if norm else (None, 0.0)
        self._launch_paged(attention.rotate_and_cache, qkv.shape[0], qkv, heads, batch, heads.rotary, *norms)

    def attend(self, qkv: Tensor, heads: Heads, batch: Batch, *, out: Tensor) -> None:
        tokens, window = qkv.shape[0], min(heads.window or _NO_WINDOW, _NO_WINDOW)
        rest = (batch.starts, out, tokens, heads.scale, window)
        self._launch_paged(attention.attend, tokens * heads.kv, qkv, heads, batch, *rest)

    def _launch_paged(
        self,
        kernel: Callable[..., None],
        items: int,
        qkv: Tensor,
        heads: Heads,
        batch: Batch,
        *rest: Argument,
    ) -> None:
        tensors = (qkv, heads.keys, heads.values, batch.positions, batch.owners, batch.page_table)
        sizes = (batch.page_table.shape[1], heads.keys.shape[1], heads.kv)
        self._launch(kernel, items, *tensors, *sizes, *rest, size=heads.size, group=heads.queries // heads.kv)

    def gate(self, x: Tensor, *, out: Tensor) -> None:
        self._launch(rowwise.gate, out.shape[0], x, out, out.shape[1])

    def select(self, x: Tensor, rows: Tensor, *, out: Tensor) -> None:
        self._launch(rowwise.select, out.shape[0], x, rows, out, out.shape[1])

    def sample(self, logits: Tensor, draws: Draws, *, scratch: Tensor, out: Picks) -> None:
        rows, width = logits.shape
        rules = (draws.temperature, draws.top_k, draws.top_p, draws.min_p, draws.uniform, draws.top_count)
        edits = (draws.edit_count, draws.edit_ids, draws.edit_penalties, draws.edit_offsets)
        sizes = (draws.edit_ids.shape[1],)
        self._launch(
            sampling.sample, rows, logits, scratch, width, *rules, *edits, *sizes, out.ids, out.logprobs
        )
