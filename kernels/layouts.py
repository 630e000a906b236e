"""What each backend can run, and the memory that it needs. The planner reads this, so it has no torch."""

from dataclasses import dataclass

from .former_names import FormerMembers, add_former_fields

PAGE_TOKENS = 16
MAX_TOP_LOGPROBS = 20
DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "fp8": 1, "int32": 4, "uint8": 1}
QUANT_BITS = {"int4": 4, "int8": 8, "fp8": 8}
GROUP_MULTIPLE = 32
# The quantised values that are tried for a group's largest weight. Clipping it can make the others closer.
TRIED_STEPS = {"int8": (127.0,), "int4": (7.0, 7.5, 8.0, 8.5, 9.0)}

# The reference backend's tiles: weights for a matmul, and the least and most KV cache tokens for attention,
# which takes fewer the more queries there are.
REFERENCE_TILE_WEIGHTS = 1 << 20
REFERENCE_TILE_TOKENS = (256, 2048)

# A matrix's buffers, by their names in `Matrix`: the shape and type of each.
Parts = dict[str, tuple[tuple[int, ...], str]]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


@dataclass(frozen=True)
class QuantFormat:
    """A matrix's quantisation format. Every checkpoint's scheme is translated to one of these.

    A weight is `(code - zero) * scale`, where the code is its quantised value, and each group of a row's
    columns has a scale. Integer codes are unsigned, and their zero point is `2 ** (bits - 1)` unless the
    matrix has its own. An fp8 code is the bits of an e4m3 number, and has no zero point.
    """

    kind: str  # among QUANT_BITS
    group: int  # a multiple of GROUP_MULTIPLE, of which a row's last may be short; or 0 for the whole row
    scale_dtype: str
    has_zeros: bool = False
    reordered: bool = False  # GPTQ's act-order: the columns are permuted to make groups contiguous

    @property
    def bits(self) -> int:
        return QUANT_BITS[self.kind]

    def groups(self, columns: int) -> int:
        return -(-columns // self.group) if self.group else 1


@dataclass(frozen=True)
class Work:
    """The largest sizes that one step presents to a backend."""

    tokens: int
    input_width: int
    output_width: int
    query_heads: int
    head_dim: int
    kv_width: int
    vocab_size: int
    quantised: bool = False
    experts: int = 0
    experts_per_token: int = 0
    expert_input_width: int = 0
    state_size: int = 0  # the numbers in one linear attention layer's state for one sequence


@dataclass(frozen=True)
class Memory:
    """The memory of a device that only a plug-in knows."""

    name: str
    total_bytes: int
    free_bytes: int


class Layout(FormerMembers):
    """All that is known of a backend without importing it. A plug-in's entry point names a subclass."""

    backend_class: str  # module:name
    devices: tuple[str, ...] = ("cpu",)
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")  # of weights and of the KV cache
    formats: tuple[str, ...] = ("float",)  # of weights: "float" is unquantised; others are in QUANT_BITS
    fp8_cache = False
    needs_torch = False
    captures = False  # whether small steps are padded to a few sizes, and given to `Backend.capture`
    self_test_module = ""  # checks the kernels on their first use: see `self_test.py`
    logit_rows = 16
    speculates = False  # whether speculative decoding is on by default: only where it was measured to win

    def find_device(self, kind: str, index: int) -> Memory | None:
        """Asked only for kinds other than cpu and cuda."""
        return None

    def activation_dtype(self, dtype: str, device_kind: str) -> str:
        return "float32"

    def row_cost(self, quantization: str | None) -> float:
        """What each further token adds to a step of one, as a share of its time. It limits speculation."""
        return {None: 0.15, "int4": 0.25}.get(quantization, 0.2)

    def matrix_parts(self, rows: int, columns: int, dtype: str, quant: QuantFormat | None) -> Parts:
        """The buffers that hold a `[rows, columns]` weight."""
        if quant is None:
            return {"data": ((rows, columns), dtype)}
        groups = (rows, quant.groups(columns))
        return {
            "data": ((rows, round_up(columns, GROUP_MULTIPLE) * quant.bits // 8), "uint8"),
            "scales": (groups, quant.scale_dtype),
            **({"zeros": (groups, "uint8")} if quant.has_zeros else {}),
            **({"order": ((columns,), "int32")} if quant.reordered else {}),
        }

    def scratch_bytes(self, work: Work) -> int:
        """The size of the buffer that a matmul or attention may use as it likes."""
        return 4

    def transient_bytes(self, work: Work) -> int:
        """A bound on what the backend allocates for itself during a step."""
        return 0


class ReferenceLayout(Layout):
    backend_class = f"{__package__}.reference:ReferenceBackend"
    devices = ("cpu", "cuda")
    formats = ("float", *QUANT_BITS)
    fp8_cache = True
    needs_torch = True

    def activation_dtype(self, dtype: str, device_kind: str) -> str:
        # On a GPU it is the fallback, and converting every weight to float32 would make it too slow.
        return "float32" if device_kind == "cpu" else dtype

    def scratch_bytes(self, work: Work) -> int:
        return max(REFERENCE_TILE_WEIGHTS, work.input_width) * 4

    def transient_bytes(self, work: Work) -> int:
        least, most = REFERENCE_TILE_TOKENS
        rows = work.tokens * max(1, work.experts_per_token) * max(work.input_width, work.output_width)
        rows += 2 * REFERENCE_TILE_WEIGHTS * work.quantised
        scores = max(work.tokens * least, most) * work.query_heads
        # A few float32 temporaries of each live at once; BLAS keeps packing buffers besides.
        floats = 4 * rows + 2 * work.state_size + 4 * scores + 4 * most * work.kv_width + 16 * work.vocab_size
        return 4 * floats + (32 << 20)


Coding, CODE_BITS = QuantFormat, QUANT_BITS  # for plug-ins: see `former_names.py`
add_former_fields(Work)
