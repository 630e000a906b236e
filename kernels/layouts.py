"""What each back end can run, and the memory that it needs. The planner reads this, so it has no torch."""

from dataclasses import dataclass

PAGE_TOKENS = 16
MAX_TOP_LOGPROBS = 20
DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "uint8": 1}

# The CPU kernels pad both sides of a matrix to this, which every instruction set's panel divides.
PANEL_MULTIPLE = 32
MAX_TILE_ROWS = 12

# The reference works through this many weights at a time, and this many cached tokens: the fewer, the
# more queries there are.
REFERENCE_TILE_WEIGHTS = 1 << 20
REFERENCE_TILE_TOKENS = (256, 2048)

# A token whose attention is split in n has n partial results. The Triton kernels hold this many.
PARTIAL_TOKENS = 512


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Work:
    """The largest sizes that one step presents to a back end."""

    tokens: int
    input_width: int
    output_width: int
    query_heads: int
    head_size: int
    kv_width: int
    vocabulary: int


@dataclass(frozen=True)
class Memory:
    """A device that only a plug-in knows."""

    name: str
    total_bytes: int
    free_bytes: int


class Layout:
    """All that is known of a back end without importing it. A plug-in's entry point names a subclass."""

    backend_class: str  # module:name
    devices: tuple[str, ...] = ("cpu",)
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")  # of weights and of the cache
    formats: tuple[str, ...] = ("float",)  # of stored weights; this one is unquantised
    needs_torch = False
    captures = False  # whether small steps are padded to a few sizes, and given to `Backend.capture`
    trial_module = ""  # checks the kernels on their first use: see `trial.py`
    logit_rows = 16

    def find_device(self, kind: str, index: int) -> Memory | None:
        """Asked only for kinds other than cpu and cuda."""
        return None

    def activation_dtype(self, dtype: str, device_kind: str) -> str:
        return "float32"

    def matrix_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        """The shape of the buffer that holds a `[rows, columns]` weight."""
        return rows, columns

    def scratch_bytes(self, work: Work) -> int:
        """The size of the buffer that a matmul or attention may use as it likes."""
        return 4

    def transient_bytes(self, work: Work) -> int:
        """A bound on what the back end allocates for itself during a step."""
        return 0


class CpuLayout(Layout):
    backend_class = f"{__package__}.cpu.backend:CpuBackend"

    def matrix_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return round_up(rows, PANEL_MULTIPLE), round_up(columns, PANEL_MULTIPLE)

    def scratch_bytes(self, work: Work) -> int:
        # A matmul's input, regrouped into whole tiles of rows.
        return (work.tokens + MAX_TILE_ROWS) * round_up(work.input_width, PANEL_MULTIPLE) * 4


class CudaLayout(Layout):
    backend_class = f"{__package__}.cuda.backend:CudaBackend"
    devices = ("cuda",)
    needs_torch = True
    captures = True
    trial_module = f"{__package__}.cuda.selfcheck"
    logit_rows = 32

    def activation_dtype(self, dtype: str, device_kind: str) -> str:
        return dtype

    def scratch_bytes(self, work: Work) -> int:
        # For each head, a weighted mean of values and the log of its total weight.
        return PARTIAL_TOKENS * work.query_heads * (work.head_size + 1) * 4


class ReferenceLayout(Layout):
    backend_class = f"{__package__}.reference:ReferenceBackend"
    devices = ("cpu", "cuda")
    needs_torch = True

    def activation_dtype(self, dtype: str, device_kind: str) -> str:
        # On a card it is the safety net, and widening every weight would make it too slow to be one.
        return "float32" if device_kind == "cpu" else dtype

    def scratch_bytes(self, work: Work) -> int:
        return max(REFERENCE_TILE_WEIGHTS, work.input_width) * 4

    def transient_bytes(self, work: Work) -> int:
        least, most = REFERENCE_TILE_TOKENS
        rows = work.tokens * max(work.input_width, work.output_width)
        scores = max(work.tokens * least, most) * work.query_heads
        # A few float32 temporaries of each live at once; BLAS keeps packing buffers besides.
        return 4 * (4 * rows + 4 * scores + 4 * most * work.kv_width + 16 * work.vocabulary) + (32 << 20)
