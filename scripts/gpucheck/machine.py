"""The machine that the stand-in pretends to be."""

from dataclasses import dataclass, field

from .fake_nvml import MIB, FakeGpu


@dataclass
class Machine:
    gpus: list[FakeGpu] = field(default_factory=lambda: [FakeGpu()])
    torch_cuda: tuple[int, int] | None = (13, 0)
    driver_cuda: int = 13_000
    nvml_error: int = 0
    has_memory_v2: bool = True
    context_bytes: int = 450 * MIB
    cuda_offset_bytes: int = 0  # how much more CUDA says is free than NVML does
    processors: int = 4  # few, because the interpreter runs programs one by one
    triton: str = "interpret"  # or compile, or real
    early_copies: bool = False
    finds_races: bool = False
    # "init", "capture", "register", "pin N" for the Nth pinned allocation, or a kernel's name after "skip "
    # or "abort ".
    fault: str = ""
