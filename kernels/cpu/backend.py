"""Each operation as a launch or two of a compiled kernel.

Its arrays are numpy's: importing torch would take longer than all the rest of a start-up.
"""

import struct
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..host_memory import map_arena
from ..interface import Backend, Batch, Draws, Exchange, Heads, Matrix, Norm, Picks, Resources
from ..layouts import DTYPE_BYTES
from . import attention, isa, matmul, rowwise, sampling
from .compiler import Compiler, Variant
from .team import HEADER_WORDS, Team

Array = NDArray[Any]
Argument = Array | int | float | None

# numpy has no bfloat16. It only ever slices these arrays, so any type of that size will do.
_TYPES = {name: np.dtype("uint16" if name == "bfloat16" else name) for name in DTYPE_BYTES}
_TYPE_NAMES = {kind: name for name, kind in _TYPES.items()}
_NO_WINDOW = 1 << 30
# Enough shares of a matmul that a slow thread is made up for; few enough that each is one long stream.
_SHARES_PER_THREAD = 8


@dataclass
class Program:
    words: "array[int]" = field(default_factory=lambda: array("q"))
    # The words hold bare addresses, so the program keeps what they point into alive.
    arrays: dict[int, Array] = field(default_factory=dict)


class CpuBackend(Backend[Program]):
    def __init__(self, resources: Resources) -> None:
        self._isa = isa.chosen()
        self._compiler = Compiler(self._isa, resources.cache_folder, resources.on_compile)
        self._threads = resources.threads
        self._team = Team(self._compiler, resources.threads)
        self._program = Program()

    def allocate(self, size_bytes: int, *, sparse: bool) -> Array:
        return np.frombuffer(map_arena(size_bytes, sparse=sparse), np.uint8)

    def view(self, raw: Array, dtype: str, shape: tuple[int, ...]) -> Array:
        return raw.view(_TYPES[dtype]).reshape(shape)

    def exchange(self, raw: Array) -> Exchange:
        return Exchange(raw.data)

    def copy(self, source: Array, *, out: Array) -> None:
        self.replay(self.record(lambda: self._launch(rowwise.copy, 1, source, out, out.size)))

    def store(self, matrix: Matrix, first_row: int, rows: Array) -> None:
        panels = (first_row + len(rows) - 1) // self._isa.panel - first_row // self._isa.panel + 1
        sizes = (first_row, len(rows), matrix.columns, matrix.data.shape[1])
        self.replay(self.record(lambda: self._launch(matmul.pack, panels, rows, matrix.data, *sizes)))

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
        if not argument.flags.c_contiguous:
            raise ValueError("The CPU kernels take contiguous arrays.")
        self._program.arrays[id(argument)] = argument
        return _TYPE_NAMES[argument.dtype], argument.ctypes.data

    def embed(self, ids: Array, table: Matrix, *, out: Array) -> None:
        self._launch(matmul.embed, out.shape[0], ids, table.data, out, table.columns, table.data.shape[1])

    def add_norm(self, residual: Array, update: Array | None, norm: Norm, *, out: Array) -> None:
        rows, width = out.shape
        self._launch(rowwise.add_norm, rows, residual, update, norm.weight, out, width, norm.epsilon)

    def linear(self, x: Array, weight: Matrix, *, scratch: Array, out: Array) -> None:
        rows, depth = x.shape[0], weight.data.shape[1]
        grouped = scratch.view(_TYPES[matmul.input_dtype(self._isa, _TYPE_NAMES[weight.data.dtype])])
        self._launch(matmul.regroup, -(-rows // self._isa.tile_rows), x, grouped, rows, weight.columns, depth)
        panels = -(-weight.rows // self._isa.panel)
        # Several tiles of rows reuse a panel from the cache, so there the finest shares balance best.
        items = panels if rows > self._isa.tile_rows else min(panels, _SHARES_PER_THREAD * self._threads)
        operands = (grouped, weight.data, weight.bias, out)
        self._launch(matmul.multiply, items, *operands, rows, weight.rows, depth, items)

    def rotate_and_cache(self, qkv: Array, heads: Heads, batch: Batch) -> None:
        norms: list[Argument] = []
        for norm in (heads.query_norm, heads.key_norm):
            norms += (norm.weight, norm.epsilon) if norm else (None, 0.0)
        self._launch_paged(attention.rotate_and_cache, qkv.shape[0], qkv, heads, batch, heads.rotary, *norms)

    def attend(self, qkv: Array, heads: Heads, batch: Batch, *, scratch: Array, out: Array) -> None:
        tokens, window = qkv.shape[0], min(heads.window or _NO_WINDOW, _NO_WINDOW)
        rest = (batch.starts, out, tokens, heads.scale, window)
        self._launch_paged(attention.attend, tokens * heads.kv, qkv, heads, batch, *rest)

    def _launch_paged(
        self,
        kernel: Callable[..., None],
        items: int,
        qkv: Array,
        heads: Heads,
        batch: Batch,
        *rest: Argument,
    ) -> None:
        arrays = (qkv, heads.keys, heads.values, batch.positions, batch.owners, batch.page_table)
        sizes = (batch.page_table.shape[1], heads.keys.shape[1], heads.kv)
        self._launch(kernel, items, *arrays, *sizes, *rest, size=heads.size, group=heads.queries // heads.kv)

    def gate(self, x: Array, *, out: Array) -> None:
        self._launch(rowwise.gate, out.shape[0], x, out, out.shape[1])

    def select(self, x: Array, rows: Array, *, out: Array) -> None:
        self._launch(rowwise.select, out.shape[0], x, rows, out, out.shape[1])

    def sample(self, logits: Array, draws: Draws, *, scratch: Array, out: Picks) -> None:
        rows, width = logits.shape
        rules = (draws.temperature, draws.top_k, draws.top_p, draws.min_p, draws.uniform, draws.top_count)
        edits = (draws.edit_starts, draws.edits)
        self._launch(sampling.sample, rows, logits, scratch, width, *rules, *edits, out.ids, out.logprobs)
