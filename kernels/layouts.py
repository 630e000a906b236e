"""What each backend can run, and the memory that it needs. The planner reads this, so it has no torch."""

from dataclasses import dataclass
from typing import Literal

from .former_names import FormerMembers, add_former_fields

PAGE_TOKENS = 16
MAX_TOP_LOGPROBS = 20
DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "fp8": 1, "int32": 4, "uint8": 1}
QUANT_BITS = {"int2": 2, "int3": 3, "int4": 4, "int5": 5, "int6": 6, "int8": 8, "fp8": 8}
# What a backend may support: each `QuantFormat.family`.
QUANT_FAMILIES = ("int4", "int8", "fp8", "blocks")
# What a backend may support beyond the operations of the first release. A model that needs one is refused
# by a backend that does not list it, which might otherwise ignore it.
FEATURES = (
    "attention sinks",
    "clamped SwiGLU",
    "expert biases",
    "tiled value heads",
    "sigmoid routing",
    "encoders",
    "state rollback",
    "vision",
)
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

    The block formats (GGUF's, MXFP4 and NVFP4) have groups of 16 or 32 and no `has_zeros` or `reordered`:

    - With a `table`, a weight is `table[code] * scale`. With `has_mins`, it is `code * scale - min`.
    - With `scale_codes`, `scales` and `mins` are those of a whole `block` of columns. Each is multiplied by a
      number that the group keeps in one byte. `int8` is signed; with mins, a second such byte is theirs.
      `nibbles` has the scale's number in its low half and the min's in its high half. `e8m0` means
      `2 ** (byte - 127)`, and `e4m3` is fp8 without a sign.
    """

    kind: str  # among QUANT_BITS
    group: int  # a multiple of GROUP_MULTIPLE, of which a row's last may be short; or 0 for the whole row
    scale_dtype: str
    has_zeros: bool = False
    reordered: bool = False  # GPTQ's act-order: the columns are permuted to make groups contiguous
    table: tuple[int, ...] = ()  # of an int4 kind: 16 values, each from -127 to 127
    has_mins: bool = False
    scale_codes: Literal["", "int8", "nibbles", "e8m0", "e4m3"] = ""
    block: int = 0  # 256, or 0 for the whole row

    @property
    def bits(self) -> int:
        return QUANT_BITS[self.kind]

    @property
    def family(self) -> str:
        extras = self.table or self.has_mins or self.scale_codes
        return "blocks" if extras or self.kind not in QUANT_FAMILIES else self.kind

    @property
    def planes(self) -> tuple[int, ...]:
        """A code is held in pieces of this many bits, the lowest first: 5 bits are 4 and 1."""
        return tuple(size for size in (8, 4, 2, 1) if self.bits & size)

    @property
    def scale_columns(self) -> int:
        """How many columns share an entry of `scales`, or 0 for the whole row."""
        return self.block if self.scale_codes else self.group

    def groups(self, columns: int) -> int:
        return -(-columns // self.group) if self.group else 1

    def row_parts(self, columns: int) -> dict[str, tuple[int, str]]:
        """What a row has beside its codes, by the names in `Matrix`: how many numbers, and their type."""
        reals = (-(-columns // (self.scale_columns or columns)), self.scale_dtype)
        one_byte = (self.groups(columns), "uint8")
        present = {
            "scales": reals,
            "zeros": self.has_zeros and one_byte,
            "mins": self.has_mins and reals,
            "scale_codes": self.scale_codes and one_byte,
            "min_codes": self.has_mins and self.scale_codes == "int8" and one_byte,
        }
        return {name: part for name, part in present.items() if isinstance(part, tuple)}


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
    blocks: bool = False  # whether any matrix is in a block format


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
    formats: tuple[str, ...] = ("float",)  # of weights: "float" is unquantised; others are in QUANT_FAMILIES
    features: tuple[str, ...] = ()  # among FEATURES
    fp8_cache = False
    needs_torch = False
    captures = False  # whether small steps are padded to a few sizes, and given to `Backend.capture`
    self_test_module = ""  # checks the kernels on their first use: see `self_test.py`
    tuning_module = ""  # times its candidates for `llm doctor --tune`, in the same way
    logit_rows = 16
    speculates = False  # whether speculative decoding is on by default: only where its cost is measured
    expert_home = ""  # the device that fills its expert cache, if it has one: see `expert_cache.py`

    def __init_subclass__(cls) -> None:
        """Another backend inherits no features: it may have replaced the operations that had them."""
        super().__init_subclass__()
        if "backend_class" in vars(cls) and "features" not in vars(cls):
            cls.features = ()
        for name in ("expert_home", "tuning_module"):
            if "backend_class" in vars(cls) and name not in vars(cls):
                setattr(cls, name, "")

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
        return {
            "data": ((rows, round_up(columns, GROUP_MULTIPLE) * quant.bits // 8), "uint8"),
            **{name: ((rows, count), kind) for name, (count, kind) in quant.row_parts(columns).items()},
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
    formats: tuple[str, ...] = ("float", *QUANT_FAMILIES)
    features: tuple[str, ...] = FEATURES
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
