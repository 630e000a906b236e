"""The CPU kernels and the reference, behind one way of calling them."""

from contextlib import ExitStack, closing
from dataclasses import fields, is_dataclass, replace

import pytest
import torch

from snugllm.engine.home import cache_folder
from snugllm.kernels.cpu.jit import isa
from snugllm.kernels.cpu.matmul import dots
from snugllm.kernels.interface import Matrix, Resources
from snugllm.kernels.layouts import Work
from snugllm.kernels.registry import BUILT_IN, open_backend
from snugllm.kernels.torch_backend import torch_dtype

# VNNI changes only the integer matmuls, which have a fixture of their own.
NATIVE = [option for option in isa.available() if not option.name.endswith("vnni")]
# Other processors' tiles, run with this machine's instructions.
PLAIN = {"bfloat_dot": False, "integer_dot": False, "fused_dot": False}
ISAS = [*NATIVE, replace(NATIVE[0], name="neon-shaped", lanes=4, registers=32, **PLAIN)]
WIDEST = replace(NATIVE[0], name="avx512-bf16-shaped", lanes=16, registers=32, **PLAIN | {"bfloat_dot": True})
ISAS += [WIDEST] * (not NATIVE[0].bfloat_dot)
STAND_INS = {torch.bfloat16: torch.uint16, torch.float8_e4m3fn: torch.int8}


def dot_pairs(total, left, right):
    """What AVX-512's instruction does, for a machine without it."""
    total = total.plus_product((left & -0x10000).from_bits(), (right & -0x10000).from_bits())
    return total.plus_product((left << 16).from_bits(), (right << 16).from_bits())


class Side:
    """A backend that is handed torch tensors, whatever its own arrays are."""

    def __init__(self, name, threads=3, folder=None, on_compile=lambda _: None, exact=True):
        self.name, self.layout = name, BUILT_IN[name]
        self.backend = open_backend(
            name, Resources(threads, folder or cache_folder() / "kernels", on_compile, exact=exact)
        )
        self.close = self.backend.close

    def own(self, value):
        if self.name == "cpu" and isinstance(value, torch.Tensor):
            return value.view(STAND_INS.get(value.dtype, value.dtype)).numpy()
        if is_dataclass(value):
            return type(value)(*(self.own(getattr(value, field.name)) for field in fields(value)))
        return value

    def run(self, operation, *arguments, **named):
        arguments, named = [*map(self.own, arguments)], {key: self.own(value) for key, value in named.items()}
        self.backend.replay(
            self.backend.record(lambda: getattr(self.backend, operation)(*arguments, **named))
        )

    def empty(self, shape, dtype, quant=None):
        """A matrix, or with three sizes a stack."""
        parts = self.layout.matrix_parts(*shape[-2:], dtype, quant)
        arrays = {
            name: torch.zeros(*shape[:-2], *size, dtype=torch_dtype(kind))
            for name, (size, kind) in parts.items()
        }
        return Matrix(rows=shape[-2], columns=shape[-1], quant=quant, **arrays)

    def fill(self, operation, matrix, *sources, **parts):
        for index in range(len(matrix.data)) if matrix.data.dim() == 3 else [...]:
            for first in range(0, matrix.rows, 37):  # pieces that start and end inside panels
                pieces = [
                    None if source is None else self.own(source[index][first : first + 37])
                    for source in sources
                ]
                named = {name: self.own(part[index][first : first + 37]) for name, part in parts.items()}
                getattr(self.backend, operation)(self.own(matrix.at(index)), first, *pieces, **named)
        return matrix

    def matrix(self, weight, dtype, bias=None, quant=None):
        return replace(self.fill("store", self.empty(weight.shape, dtype, quant), weight), bias=bias)

    def multiply(self, operation, shape, work, *arguments):
        """With just the scratch that the layout asks for, poisoned. Nothing beyond may be written."""
        size, guarded = self.layout.scratch_bytes(work), torch.full((shape[0] + 1, shape[1]), torch.nan)
        scratch = torch.full((size + 256,), 255, dtype=torch.uint8)
        self.run(operation, *arguments, scratch=scratch[:size], out=guarded[:-1])
        assert guarded[-1].isnan().all() and (scratch[size:] == 255).all()
        return guarded[:-1]

    def linear(self, x, matrix, width=None):
        work = Work(
            *x.shape,
            matrix.rows,
            1,
            1,
            1,
            1,
            matrix.quant is not None,
            blocks=bool(matrix.quant and matrix.quant.family == "blocks"),
        )
        return self.multiply("linear", (len(x), width or matrix.rows), work, x, matrix)


@pytest.fixture
def open_side():
    with ExitStack() as stack:
        yield lambda *arguments, **named: stack.enter_context(closing(Side(*arguments, **named)))


@pytest.fixture(params=ISAS, ids=lambda option: option.name)
def cpu(request, monkeypatch, open_side):
    monkeypatch.setattr(isa, "chosen", lambda: request.param)
    if request.param is WIDEST:
        monkeypatch.setattr(dots, "_bfloat_pairs", dot_pairs)
    torch.manual_seed(0)
    return open_side("cpu")


@pytest.fixture
def reference(open_side):
    return open_side("reference", torch.get_num_threads())
