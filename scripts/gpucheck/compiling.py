"""Builds, for a card that is not here, whatever the engine launches on the shapes of real models."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import triton

from snugllm import Sampling, Settings, plan
from snugllm.engine.families.model import open_model
from snugllm.engine.runtime.profile import full_step, warm_up
from snugllm.engine.runtime.runner import Runner
from snugllm.engine.runtime.sampler import Sampler

from . import fake_triton
from .checkpoints import config, write_config
from .report import Row, checked

# The most shared memory that a program may have, from NVIDIA's table of compute capabilities.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}

# The last three are there for their heads, and their families do not run yet.
SHAPES = {
    "Llama-3.1-8B": config("llama", 4096, 14_336, 32, 8, 128, 128_256),
    "Llama-3.1-70B": config("llama", 8192, 28_672, 64, 8, 128, 128_256),
    "Llama-3.2-1B": config("llama", 2048, 8192, 32, 8, 64, 128_256),
    "Mistral-7B-v0.1": config("mistral", 4096, 14_336, 32, 8, 128, 32_000, sliding_window=4096),
    "Mistral-Nemo": config("mistral", 5120, 14_336, 32, 8, 128, 131_072, sliding_window=None),
    "Qwen2.5-0.5B": config("qwen2", 896, 4864, 14, 2, 64, 151_936),
    "Qwen2.5-7B": config("qwen2", 3584, 18_944, 28, 4, 128, 152_064),
    "Qwen3-0.6B": config("qwen3", 1024, 3072, 16, 8, 128, 151_936),
    "Qwen3-32B": config("qwen3", 5120, 25_600, 64, 8, 128, 151_936),
    "SmolLM2-360M": config("llama", 960, 2560, 15, 5, 64, 49_152),
    "SmolLM2-1.7B": config("llama", 2048, 8192, 32, 32, 64, 49_152),
    "Danube-1.8B": config("mistral", 2560, 6912, 32, 8, 80, 32_000),
    "Phi-3-mini": config("llama", 3072, 8192, 32, 32, 96, 32_064),
    "Gemma-3-4B": config("qwen3", 2560, 10_240, 8, 4, 256, 262_208),
}


def _launch_all(folder: Path, **types: str) -> int:
    """Starts as the engine does, then takes steps of other sizes. Says how many builds those needed."""
    spec, planned = open_model(Settings(folder)).spec, plan(Settings(folder, max_model_len=4096, **types))
    with closing(Runner(spec, planned)) as runner:
        warm_up(runner, spec, planned)
        ready = len(fake_triton.compiled)
        for tokens in (1, 3, 17, 33, 48, 100, 257, 2047):
            chunks = full_step(planned, tokens)
            runner.run(chunks, [Sampler(Sampling(), [], spec.vocabulary) for _ in chunks[1:]])
    return len(fake_triton.compiled) - ready


def _registers_and_stack(kernel: Any) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[-1]
    return int(registers), int(stack)


def faults(kernel: Any, capability: int, *, narrow: bool) -> Iterator[str]:
    registers, stack = _registers_and_stack(kernel)
    if kernel.metadata.shared > SHARED_KIB[capability] << 10:
        yield f"takes {kernel.metadata.shared:,} bytes of shared memory"
    if registers * 32 * kernel.metadata.num_warps > 65_536:
        yield f"takes {registers} registers a thread"
    if narrow and capability >= 80:
        if stack:
            yield f"spills {stack} bytes"
        if kernel.name == "attend" and "mma" not in kernel.asm["ptx"]:
            yield "has no tensor-core instruction"
        if kernel.name == "attend" and not re.search(r"cp\.async\.cg.*0x10", kernel.asm["ptx"]):
            yield "does not prefetch the cache in 16-byte pieces"


def builds(capability: int, scratch: Path) -> Iterator[Row]:
    folders = {name: write_config(scratch / name, values) for name, values in SHAPES.items()}
    dtypes = ("bfloat16", "float16") if capability >= 80 else ("float16",)
    late = sum(_launch_all(folder, dtype=dtype) for dtype in dtypes for folder in folders.values())
    narrow = set(fake_triton.compiled)
    # These take the path without tensor cores, and need only fit.
    late += _launch_all(folders["Llama-3.1-8B"], dtype="float32")
    late += _launch_all(folders["Llama-3.2-1B"], dtype=dtypes[0], kv_cache_dtype="float32")

    found = [
        f"{kernel.name}{tuple(constants.values())[:-1]} {fault}"
        for kernel, constants in fake_triton.compiled.items()
        for fault in faults(kernel, capability, narrow=kernel in narrow)
    ] + [f"{late} builds were needed after the warm-up"] * bool(late)
    shared = max(kernel.metadata.shared for kernel in fake_triton.compiled) / 1024
    summary = (
        f"{len(fake_triton.compiled)} builds; at most {shared:.0f} of {SHARED_KIB[capability]} KiB shared"
    )
    summary += "; tensor cores; no spills" * (capability >= 80)
    yield checked(f"Compiles for sm_{capability}", "; ".join(found) or summary, not found)
