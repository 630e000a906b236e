"""Instruction sets, and the register tiles that suit each."""

import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from ...interface import Unavailable

VARIABLE = "SNUGLLM_CPU_ISA"


@dataclass(frozen=True)
class Isa:
    name: str
    triple: str
    cpu: str
    features: str
    lanes: int  # float32 values in a register
    registers: int
    bfloat_dot: bool = False  # multiplies pairs of bfloat16 in one instruction
    converts_half: bool = True
    integer_dot: bool = False  # multiplies bytes and int16 in pairs
    fused_dot: bool = False  # and adds them to a sum in the same instruction: VNNI

    @property
    def tile_lanes(self) -> int:
        """A matmul's tile is `tile_rows` by `tile_lanes` sums, all held in registers."""
        return min(32, self.lanes * self.vectors)

    @property
    def tile_rows(self) -> int:
        return 12 if self.lanes == 16 else 5 if self.lanes == 4 else 6

    @property
    def direct_rows(self) -> int:
        """The tallest tile that leaves half of the registers for unpacking weights."""
        return self.registers * self.lanes // (2 * self.tile_lanes)

    @property
    def most_direct_rows(self) -> int:
        """Up to this many input rows, unpacking weights in registers is faster than filling a `Slab`."""
        return 3 * self.direct_rows

    @property
    def prefetch_bytes(self) -> int:
        """How far ahead weights are asked for. Each request holds a miss buffer of L1 until memory answers.

        Further was slower on a Zen 3, which has few. On an EPYC with AVX-512, 1,024 gained 6 to 7%.
        """
        return 1024 if self.lanes == 16 else 256

    @property
    def vectors(self) -> int:
        """Registers across a tile of six rows, leaving some for the operands."""
        return self.registers // 8


_X86 = {
    # name: (the features it needs, lanes, registers)
    "avx512-bf16": ("avx512bf16 avx512vnni avx512f avx512bw avx512dq avx512vl fma f16c", 16, 32),
    "avx512-vnni": ("avx512vnni avx512f avx512bw avx512dq avx512vl fma f16c", 16, 32),
    "avx512": ("avx512f avx512bw avx512dq avx512vl fma f16c", 16, 32),
    "avx2-vnni": ("avxvnni avx2 fma f16c", 8, 16),
    "avx2": ("avx2 fma f16c", 8, 16),
    "sse2": ("sse2", 4, 16),
}


def neon(triple: str) -> Isa:
    return Isa("neon", triple, "generic", "+neon", lanes=4, registers=32)


def x86(name: str, triple: str) -> Isa:
    needs, lanes, registers = _X86[name]
    return Isa(
        name,
        triple,
        "x86-64",
        ",".join(f"+{feature}" for feature in needs.split()),
        lanes,
        registers,
        bfloat_dot="avx512bf16" in needs,
        converts_half="f16c" in needs,
        integer_dot=lanes > 4,
        fused_dot="vnni" in needs,
    )


def available() -> list[Isa]:
    """What this CPU can run, best first."""
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return [neon(triple)]
    if not triple.startswith("x86_64"):
        return [Isa("generic", triple, "", "", lanes=4, registers=16, converts_half=False)]
    present = llvm.get_host_cpu_features()
    return [x86(name, triple) for name, (needs, *_) in _X86.items() if all(map(present.get, needs.split()))]


def chosen() -> Isa:
    """The best instruction set here, unless the environment names a lesser one."""
    options = {isa.name: isa for isa in available()}
    name = os.environ.get(VARIABLE, "").strip().lower() or next(iter(options))
    if name not in options:
        raise Unavailable(f"{VARIABLE} is {name!r}.", f"Unset it, or choose from {', '.join(options)}.")
    return options[name]
