"""What the engine takes for granted of the driver and of torch, and the stand-in can only imitate."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from snugllm.engine.hardware.device import free_now
from snugllm.kernels.interface import Matrix

from .device import open_gpu, the_gpu
from .report import Row, checked

MIB = 1 << 20
_BLOCK_BYTES, _SLACK_BYTES = 64 * MIB, 8 * MIB


def checks(_: Path) -> Iterator[Row]:
    yield from free_memory()
    yield graph_workspace()


def free_memory() -> Iterator[Row]:
    """The engine measures by NVML alone. That must see what CUDA allocates, whatever the gap between them."""
    if (before := the_gpu()).unified:
        yield Row("Free memory", "Not measured: the GPU shares the host's")
        return
    with open_gpu() as backend, backend.gpu.active():
        nvml_bytes = free_now(before).free_bytes
        cuda_bytes = torch.cuda.mem_get_info(backend.gpu.device.index)[0]
        backend.allocate(_BLOCK_BYTES, sparse=False)
        backend.gpu.wait()
        seen_bytes = nvml_bytes - free_now(before).free_bytes
    yield Row(
        "Free memory",
        f"NVML: {before.free_bytes / MIB:,.0f} MiB, and {nvml_bytes / MIB:,.0f} with a context; "
        f"CUDA: {(cuda_bytes - nvml_bytes) / MIB:+,.0f} MiB on that",
    )
    result = f"{seen_bytes / MIB:,.0f} of {_BLOCK_BYTES // MIB} MiB"
    yield checked("NVML sees an allocation", result, abs(seen_bytes - _BLOCK_BYTES) <= _SLACK_BYTES)


def graph_workspace() -> Row:
    """Frees cuBLAS's workspaces, as `torch.compile` does. A graph that held one would now fault, or write to
    whatever has taken its place.
    """
    with open_gpu() as backend, backend.gpu.active():
        zeros = partial(torch.zeros, dtype=torch.float16, device=backend.gpu.device)
        # With so few results and so many columns, cuBLAS is likely to split its sums in the workspace.
        x, weight, out = zeros(16, 32_768).fill_(1), zeros(64, 32_768).fill_(2**-10), zeros(16, 64)

        def step() -> None:
            backend.linear(x, Matrix(weight, *weight.shape), scratch=x, out=out)

        backend.replay(step)
        graph = backend.capture(step)
        torch._C._cuda_clearCublasWorkspaces()
        backend.gpu.trim()
        bystanders = [zeros(size_mib * MIB // 2) for size_mib in (32, 16, 8, 4)]
        out.fill_(torch.nan)
        backend.replay(graph)
        is_right, is_alone = bool((out.cpu() == 32).all()), not any(each.cpu().any() for each in bystanders)
    result = (
        f"Its result is {'right' if is_right else 'wrong'}, and it writes to {'no ' * is_alone}other memory"
    )
    return checked("A graph outlives cuBLAS's workspaces", result, is_right and is_alone)
