"""Which measurements a GPU gets, in what order, and how they read."""

import shutil
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.sides import Runs, turns
from snugllm.engine.hardware.device import Device

from . import checkpoints
from .children import Children, Failed
from .device import gpu_dtypes
from .measuring import STREAMS, Load
from .offloading import offloaded_moe
from .report import Row, checked, goal

MIB, GIB = 1 << 20, 1 << 30
_LOAD = Load(context=8192, prefill=2048, prompt=128, decode=64, repeats=3)
_REHEARSAL = Load(context=24, prefill=8, prompt=2, decode=2, repeats=1, step=4)
_ROUNDS, _ROUND_SECONDS = 3, 50
_GOALS = {"snugllm": 0.85, "int4": 0.75}  # one stream's share of the copy bandwidth
_FIGURES = {
    "one": "Decode, 1 stream, tokens/s",
    "many": f"Decode, {STREAMS} streams, tokens/s",
    "prefill": "Prefill, tokens/s",
    "ready": "Launch to first token, s",
}


def _largest_model(room_bytes: int) -> dict[str, Any] | None:
    shapes = (checkpoints.LLAMA_8B | {"num_hidden_layers": layers} for layers in range(32, 0, -1))
    return next((shape for shape in shapes if checkpoints.size_bytes(shape) <= room_bytes), None)


def benchmark(device: Device, children: Children, scratch: Path, *, rehearsal: bool) -> Iterator[Row]:
    room_bytes = min(device.spare_bytes - 3 * GIB, shutil.disk_usage(scratch).free - GIB)
    values = checkpoints.TINY | {"num_hidden_layers": 1} if rehearsal else _largest_model(room_bytes)
    if values is None:
        yield Row("Speed and memory", "Not run: the GPU, or the scratch folder, has too little room", "FAIL")
        return
    load, dtype = _REHEARSAL if rehearsal else _LOAD, gpu_dtypes()[0]
    shape = (
        "A tiny shape" if rehearsal else f"Llama-3.1-8B's shape, {values['num_hidden_layers']} of 32 layers"
    )
    yield Row("Model", f"{shape}, random weights, {dtype}; prefill of {load.prefill:,} tokens")
    folder = children.call("checkpoints.write_random", scratch / "model", values)

    copy_rate = children.call("measuring.bandwidth", MIB if rehearsal else GIB // 2)
    yield Row("Copy bandwidth", f"{copy_rate / 1e9:,.0f} GB/s, reads and writes")
    runs: dict[str, list[dict[str, float]]] = {"snugllm": [], "int4": [], "transformers": [], "vllm": []}

    def measure(side: str) -> Iterator[Row]:
        try:
            runs[side].append(
                found := children.call("measuring.speed", side, folder, dtype, load, time.time())
            )
        except Failed as failure:
            yield Row(side, f"Not measured: {failure}", "FAIL" if side in _GOALS and not runs[side] else "")
            return
        yield Row(
            f"{side}, round {len(runs[side])}", "; ".join(f"{key} {found[key]:,.1f}" for key in _FIGURES)
        )

    for side, share in _GOALS.items():
        yield from measure(side)
        for found in runs[side]:
            reached = found["one"] * found["read_bytes"] / copy_rate
            yield goal(
                f"Decode at {share:.0%} of the bandwidth limit, {side}", f"{reached:.0%}", reached >= share
            )
            yield _host_row(side, found)
    for found in () if device.unified else runs["int4"]:
        result = f"{found['loading'] / MIB:,.0f} of {found['planned'] / MIB:,.0f} MiB"
        yield checked(
            "Peak inside the plan, quantising on load", result, 0 < found["loading"] <= found["planned"]
        )
    if device.unified:
        yield Row("Memory", "Not measured: the GPU shares the host's")
    for start in () if device.unified else ("first start", "second start"):
        try:
            yield from _memory_rows(start, children.call("measuring.memory", folder, load))
        except Failed as failure:
            yield Row(f"Peak inside the plan, {start}", str(failure), "FAIL")
    try:
        yield from offloaded_moe(device, children, scratch, rehearsal=rehearsal)
    except Failed as failure:
        yield Row("Offloaded MoE", str(failure), "FAIL")
    # vLLM comes last and once: it takes a minute or more to start.
    order = turns(("snugllm", "transformers"), 1 if rehearsal else _ROUNDS)[1:] + ["vllm"] * bool(
        find_spec("vllm")
    )
    for side in order:
        if children.seconds_left > _ROUND_SECONDS:
            yield from measure(side)
    if runs["snugllm"]:
        yield from _speed_rows({side: found for side, found in runs.items() if found and side != "int4"})


def _host_row(side: str, found: dict[str, float]) -> Row:
    """The GPU has the next step meanwhile, so it waits only if the host's work takes the whole step."""
    times = (
        f"{1e6 * found[f'{key} host']:,.0f} of {1e6 * found[f'{key} step']:,.0f} us with {streams}"
        for key, streams in (("one", "1 stream"), ("many", STREAMS))
    )
    return Row(f"The host's work in a step, {side}", "; ".join(times))


def _memory_rows(start: str, found: dict[str, int]) -> Iterator[Row]:
    planned, peak = found["planned"], found["peak"]
    result = (
        f"{peak / MIB:,.0f} of {planned / MIB:,.0f} MiB; runtime {found['start'] / MIB:,.0f} MiB when ready, "
        f"{(peak - found['buffers']) / MIB:,.0f} at the peak"
    )
    yield checked(f"Peak inside the plan, {start}", result, found["buffers"] < peak <= planned)
    yield goal(f"Peak within 2% of the plan, {start}", f"{peak / planned - 1:+.1%}", peak >= 0.98 * planned)


def _speed_rows(runs: dict[str, list[dict[str, float]]]) -> Iterator[Row]:
    yield Row("Medians of", ", ".join(f"{len(found)} for {side}" for side, found in runs.items()))
    for key, label in _FIGURES.items():
        medians = {side: Runs(run[key] for run in found).median for side, found in runs.items()}
        ours = medians.pop("snugllm")
        peers = (f"; {side} {theirs:,.1f} (ratio {ours / theirs:.2f})" for side, theirs in medians.items())
        yield Row(label, f"{ours:,.1f}{''.join(peers)}")
