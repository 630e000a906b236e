"""Counts the instructions that decoding takes for each quantised weight, in kernels compiled for sm_89."""

from collections.abc import Iterator
from pathlib import Path

from snugllm.engine.checkpoint.block_types import BY_NAME
from snugllm.kernels.layouts import QuantFormat
from snugllm.kernels.self_test import MatrixShape

from . import fake_triton, sass
from .compiling import launch_matrix
from .report import Row, checked

MOST_INSTRUCTIONS = 4.6
# Those that are held to it, each in the type that it usually runs in.
LIMITED = {
    "AWQ": (QuantFormat("int4", 128, "float16", has_zeros=True), "float16"),
    "GPTQ": (QuantFormat("int4", 128, "float16"), "float16"),
    "Q4_0": (BY_NAME["Q4_0"].quant, "bfloat16"),
    "Q4_K": (BY_NAME["Q4_K"].quant, "bfloat16"),
}


def instructions_per_weight(quant: QuantFormat, dtype: str) -> float:
    """The loop's length, times the threads that run it, over the weights in its tile."""
    fake_triton.builds.clear()
    launch_matrix(MatrixShape("linear", 4096, 4096, quant), dtype, (1,))
    [(build, tile)] = (each for each in fake_triton.builds.items() if each[0].name == "multiply")
    length = sass.loop_length(sass.parse(sass.dump(build.make().asm["cubin"], "-sass")))
    return length * 32 * tile["num_warps"] / (tile["ROWS"] * tile["COLUMNS"])


def instructions(quick: bool, _: Path) -> Iterator[Row]:
    counts = {name: instructions_per_weight(*each) for name, each in LIMITED.items()}
    title = "Instructions a weight, sm_89"
    yield checked(title, _listed(counts), max(counts.values()) <= MOST_INSTRUCTIONS)
    if not quick:
        others = {name: each.quant for name, each in BY_NAME.items() if each.quant and name not in LIMITED}
        counts = {name: instructions_per_weight(quant, "bfloat16") for name, quant in others.items()}
        yield Row(f"{title}, other GGUF types", _listed(counts))


def _listed(counts: dict[str, float]) -> str:
    return ", ".join(f"{name} {count:.1f}" for name, count in counts.items())
