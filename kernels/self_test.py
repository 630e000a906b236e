"""The kernel self-test, which runs in a child process, and the shapes that it is given.

A kernel that faults spoils its process's CUDA context for good, and a compiler may abort. Neither must take
the engine down with it.
"""

import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from .child_process import ChildProcess, tell
from .interface import Activation, Gating, Routing, Unavailable, Ungated, first_line
from .layouts import QuantFormat

_MOST_SECONDS = 600
REPORT = "Please report this, with the GPU's name and the versions of torch and Triton."


@dataclass(frozen=True)
class AttentionShape:
    query_heads: int
    kv_heads: int
    head_dim: int
    normalised: bool  # whether it has QK norm
    nope_dim: int = 0  # channels that RoPE leaves alone
    mla: bool = False  # if so, `nope_dim` is the kv_lora_rank
    query_gains: bool = False
    value_norm: bool = False
    shares_kv: bool = False
    sinks: bool = False
    horizons: bool = False


@dataclass(frozen=True)
class DeltaNetShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int
    tiled: bool = False


@dataclass(frozen=True)
class MatrixShape:
    """`use` is the operation, or `logits` for a `linear` whose output is float32."""

    use: Literal["embed", "linear", "logits", "linear_by_head", "linear_by_expert"]
    rows: int
    columns: int
    quant: QuantFormat | None = None
    bias: bool = False
    first_output: int = 0
    output_width: int = 0  # of a row of `out`, which may be more than this matrix or stack fills
    stack: int = 0
    gated: Literal["", "both", "up"] = ""  # which halves it gives, if it is the last of a `linear_and_gate`


@dataclass(frozen=True)
class RouteShape:
    num_experts: int
    experts_per_token: int
    routing: Routing
    shared: bool
    gains: bool = False


@dataclass(frozen=True)
class GateShape:
    """A call to `modulate`."""

    activation: Gating
    width: int
    lone: bool = False  # one float32 gate for a row
    parts: int = 1  # of that width, in a row of `x`


@dataclass(frozen=True)
class SumShape:
    """A call to `add`. The residual is float32, and the others are activations."""

    width: int
    of_residual: bool = False
    into_residual: bool = False
    update: bool = True
    gain: bool = False
    float32_update: bool = False


@dataclass(frozen=True)
class TowerShape:
    heads: int
    head_dim: int
    taps: int  # rows of its table in each patch's position embedding
    gap: int  # as in `HeadRotation`, or 0 without RoPE
    normalised: bool  # as Gemma 4's is, which also clamps and standardises


@dataclass(frozen=True)
class SelfTest:
    """All that selects a kernel's variants, so that those tried are those that will run."""

    device: str
    uuid: str
    dtype: str
    cache_dtype: str
    graphs: bool
    hidden_size: int
    vocab_size: int
    gate_widths: tuple[int, ...] = ()
    attentions: tuple[AttentionShape, ...] = ()
    matrices: tuple[MatrixShape, ...] = ()
    routes: tuple[RouteShape, ...] = ()
    activation: Activation = "silu"
    norm_dtype: str | None = None  # of norms' weights, where it is not `dtype`
    inner_norm_widths: tuple[int, ...] = ()  # of activations that are normalised in place
    delta_nets: tuple[DeltaNetShape, ...] = ()
    gates: tuple[GateShape, ...] = ()
    sums: tuple[SumShape, ...] = ()
    logit_softcap: float = 0.0
    caches_experts: bool = False
    encoder_heads: tuple[tuple[int, int], ...] = ()  # their number and size
    layer_norms: tuple[tuple[int, bool], ...] = ()  # the width, and `post`
    ungated: tuple[tuple[int, Ungated], ...] = ()  # the width, and the activation
    pools: tuple[tuple[int, bool], ...] = ()  # the width, and whether the result is float32
    towers: tuple[TowerShape, ...] = ()


@dataclass(frozen=True)
class TuningRequest:
    shapes: SelfTest
    step_tokens: int
    context_tokens: int
    copied_bytes: int  # to measure the bandwidth
    most_seconds: float  # after which nothing more is begun


def run_self_test(module: str, self_test: SelfTest) -> None:
    """Returns if `module`, which calls `answer`, finds nothing wrong. Raises Unavailable or MemoryError."""
    try:
        outcome = ChildProcess(module, pickle.dumps(self_test).hex(), most_seconds=_MOST_SECONDS).outcome()
    except OSError as error:
        cause = f"The kernel self-test could not start ({first_line(error)})."
        raise Unavailable(cause, "Let this process start another Python.") from None
    match outcome.facts.get("verdict"):
        case None:
            raise Unavailable(f"The kernel self-test {outcome.failure}.", REPORT)
        case ["memory", cause]:
            raise MemoryError(cause)
        case ["unavailable", cause, fix, part]:
            raise Unavailable(cause, fix, part)


def answer(check: Callable[[SelfTest], object]) -> None:
    """Called in the child: runs `check` on the `SelfTest` in its arguments, and reports the verdict."""
    verdict = ["passed"]
    try:
        check(pickle.loads(bytes.fromhex(sys.argv[1])))
    except MemoryError as error:
        verdict = ["memory", str(error)]
    except Unavailable as error:
        verdict = ["unavailable", *error.args]
    except Exception as error:
        verdict = ["unavailable", f"The kernel self-test failed ({first_line(error)}).", REPORT, "backend"]
    tell(verdict=verdict)
