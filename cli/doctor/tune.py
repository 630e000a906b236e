"""`llm doctor MODEL --tune`: tunes the GPU's kernels, then times the model, for a bug report."""

import statistics
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from importlib.metadata import version

from ...engine.diagnosis.examination import Finding
from ...engine.events import Progress
from ...engine.hardware.bandwidth import measure_host
from ...engine.hardware.device import Device
from ...engine.runtime.tuning import TunedGpu
from ...engine.service.rates import decoding_rate, prefill_rate
from ...engine.service.startup import Process, prepare
from ...engine.settings import Settings
from ..terminal import ProgressLine
from .report import Report
from .screen import Screen, grid
from .verify import listener_after


def tuned(settings: Settings, result: Report, screen: Screen | None) -> Report:
    """`result` is the report of a plan that fits."""
    with ProgressLine() as progress:
        listener = listener_after(result, progress)
        prepared = prepare(settings, "serve", listener, Process(owned=True, fresh=False))
        gpus = prepared.tune()
        with closing(prepared.load()) as service:
            progress(Progress("Timing the model"))
            plan, device = service.plan, service.memory[service.plan.device].device
            decode, prefill = (_warm(partial(rate, service)) for rate in (decoding_rate, prefill_rate))
    bandwidth = gpus[0].bytes_a_second if gpus else measure_host(device) if device.kind == "cpu" else None
    is_whole = not plan.capacity.stages
    found = {
        "setup": f"{plan.quantization or plan.dtype} on {_machine(device, plan.backend)}",
        "decode_tokens_per_second": decode,
        "prefill_tokens_per_second": prefill,
        "bytes_a_second": bandwidth,
        "bandwidth_share": decode * plan.read_bytes_per_token / bandwidth
        if decode and bandwidth and is_whole
        else None,
        "gpus": [asdict(gpu) for gpu in gpus],
    }
    findings = [
        Finding(
            "tuning_unfinished",
            "warning",
            f"Some kernels on {gpu.device} were not tuned: {gpu.left_out}.",
            "Run it again: compiled kernels are kept.",
        )
        for gpu in gpus
        if gpu.left_out
    ]
    if not gpus:
        findings.append(
            Finding("unused_option", "info", f"The {plan.backend} backend has no kernels to tune.")
        )
    if screen:
        _show(plan.model, found, gpus, screen)
        screen.findings(findings)
    return result | {"tuned": found, "findings": [*result["findings"], *map(asdict, findings)]}


def _warm(measure: Callable[[], float]) -> float:
    """A thread's first steps also set up cuBLAS."""
    return statistics.median([measure() for _ in range(4)][1:])


def _machine(device: Device, backend: str) -> str:
    packages = ("snugllm", "torch", "triton") if backend == "cuda" else ("snugllm",)
    driver = [f"driver {device.driver}"] * bool(device.driver)
    return ", ".join([device.name, *driver, *(f"{name} {version(name)}" for name in packages)])


def _show(model: str, found: Report, gpus: list[TunedGpu], screen: Screen) -> None:
    screen.say("\n", ("Measured", "bold"), f": {model}, {found['setup']}")
    share, bandwidth = found["bandwidth_share"], found["bytes_a_second"]
    of_limit = f"{share:.0%} of the measured {bandwidth / 1e9:,.0f} GB/s" if share else ""
    rates = (
        ("Decode", found["decode_tokens_per_second"], of_limit),
        ("Prefill", found["prefill_tokens_per_second"], ""),
    )
    screen.draw(grid("lrw", ((name, f"{rate:,.1f} tokens/s", more) for name, rate, more in rates if rate)))
    for gpu in (gpu for gpu in gpus if gpu.kernels):
        rows: list[list[str | tuple[str, str]]] = [
            [(title, "dim") for title in (gpu.device, "Before, us", "Tuned, us", "GB/s")]
        ]
        for each in gpu.kernels:
            times = (f"{1e6 * seconds:,.1f}" for seconds in (each.usual_seconds, each.seconds))
            rows.append([each.label, *times, f"{each.read_bytes / each.seconds / 1e9:,.0f}"])
        screen.say()
        screen.draw(grid("wrrr", rows))
