"""What each back end needs from memory. The planner reads this, so it never imports torch."""

from dataclasses import dataclass
from typing import Protocol

PAGE_TOKENS = 16
MAX_TOP_LOGPROBS = 20
DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "uint8": 1}

# The CPU kernels pad both sides of a matrix to this, which every instruction set's panel divides.
PANEL_MULTIPLE = 32
MAX_TILE_ROWS = 12

# The reference works through this many weights, or this many cached tokens, at a time.
REFERENCE_TILE_WEIGHTS = 1 << 20
REFERENCE_TILE_TOKENS = 256


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Work:
    """The largest sizes that one step presents to a back end."""

    tokens: int
    input_width: int
    output_width: int
    query_heads: int
    vocabulary: int


class Layout(Protocol):
    backend_class: str  # module:name
    needs_torch: bool

    def matrix_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        """The shape of the buffer that holds a `[rows, columns]` weight."""

    def scratch_bytes(self, work: Work) -> int:
        """The size of the buffer that a matmul may use as it likes."""

    def transient_bytes(self, work: Work) -> int:
        """A bound on what the back end allocates for itself during a step."""


class CpuLayout:
    backend_class = ".cpu.backend:CpuBackend"
    needs_torch = False

    def matrix_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return round_up(rows, PANEL_MULTIPLE), round_up(columns, PANEL_MULTIPLE)

    def scratch_bytes(self, work: Work) -> int:
        # A matmul's input, regrouped into whole tiles of rows.
        return (work.tokens + MAX_TILE_ROWS) * round_up(work.input_width, PANEL_MULTIPLE) * 4

    def transient_bytes(self, work: Work) -> int:
        return 0


class ReferenceLayout:
    backend_class = ".reference:ReferenceBackend"
    needs_torch = True

    def matrix_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return rows, columns

    def scratch_bytes(self, work: Work) -> int:
        return max(REFERENCE_TILE_WEIGHTS, work.input_width) * 4

    def transient_bytes(self, work: Work) -> int:
        rows = work.tokens * max(work.input_width, work.output_width)
        scores = work.tokens * work.query_heads * REFERENCE_TILE_TOKENS
        # A few float32 temporaries of each live at once; BLAS keeps packing buffers besides.
        return 4 * (4 * rows + 4 * scores + 16 * work.vocabulary) + (32 << 20)


LAYOUTS: dict[str, Layout] = {"cpu": CpuLayout(), "reference": ReferenceLayout()}
