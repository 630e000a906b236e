"""`llm doctor MODEL --engine vllm`: estimates vLLM's memory use, and settings that it can start with."""

from dataclasses import replace

from ...engine.diagnosis.examination import Finding
from ...engine.diagnosis.vllm.estimate import VllmEstimate, VllmRun, estimate_vllm
from ...engine.errors import BadSetting, Unsupported
from ...engine.hardware.device import Device, gpu_device
from ...engine.hardware.nvml import survey
from ...engine.models.model import Model, open_model
from ...engine.settings import Settings, gpu_indices
from ...engine.units import format_size
from ...tui.text import counted
from ..options import Options
from .report import Report, model_section, picked, report
from .screen import Screen, grid


def look_for_vllm(name: str, options: Options, others: list[Device], screen: Screen | None) -> Report:
    # Here `--device cuda:1 -tp 2` means two GPUs from cuda:1 on, which `Settings` would refuse.
    sizes = {key: value for key, value in options.items() if key.endswith("_parallel_size")}
    settings = Settings(name, **{key: value for key, value in options.items() if key not in sizes})
    listed = gpu_indices(settings)
    asked = replace(settings, **sizes, device=settings.device if listed[1:] else "auto")
    gpus = asked.tensor_parallel_size or (1 if sizes else len(listed or others) or 1)
    device = min(others[:gpus], key=lambda gpu: gpu.free_bytes) if others else _own_gpu(settings, gpus)
    model = open_model(settings)
    if model.checkpoint.is_gguf:
        cause = f"{model.checkpoint.name} is GGUF, and the estimate for vLLM is for safetensors."
        raise Unsupported(cause, "Give the original model, or leave --engine out.")
    found = estimate_vllm(model, settings, device, gpus)
    findings = [replace(Finding.of(risk), severity="error") for risk in found.asked.risks]
    findings += map(Finding.of, found.notices)
    if (stages := asked.pipeline_parallel_size or 1) > 1:
        left_out = f"The estimate for vLLM leaves out --pipeline-parallel-size {stages}."
        findings.append(Finding("unused_option", "warning", left_out, "Use --tensor-parallel-size."))
    if screen:
        _show(found, model, device, screen)
        screen.findings(findings)
    recommended = None
    if advice := found.recommended:
        longest = estimate_vllm(model, replace(advice.settings, max_model_len="auto"), device, gpus).asked
        recommended = picked(advice.run, "gpu_memory_utilization max_model_len max_num_seqs") | {
            "longest_model_len": max(longest.max_model_len, advice.run.max_model_len),
            "command": advice.command,
        }
        if screen:
            screen.command(f"This should be safe, with {advice.run.max_model_len:,} tokens:", advice.command)
    sections = {"model": model_section(model), "plan": _plan_section(found.asked), "recommended": recommended}
    return report(device, findings, fits=found.safe, engine="vllm", **sections)


def _own_gpu(settings: Settings, count: int) -> Device:
    """The GPU with least free memory of those vLLM would use, whether or not our torch supports it."""
    found, listed = survey(), gpu_indices(settings) or (0,)
    usable = found.gpus if settings.device.partition(":")[0] in ("auto", "cuda") else ()
    indices = listed if listed[1:] else range(listed[0], listed[0] + count)
    gpus = [usable[index] for index in indices if index < len(usable)]
    if len(gpus) < count:
        raise BadSetting(
            f"The estimate for vLLM needs {counted(count, 'NVIDIA GPU')}, and has {len(gpus) or 'none'}.",
            "Name one with --gpu or --gpu-memory.",
        )
    return min((gpu_device(gpu, found) for gpu in gpus), key=lambda device: device.free_bytes)


def _plan_section(run: VllmRun) -> Report:
    sizes = picked(run, "weights_bytes kv_cache_bytes activation_bytes")
    sizes["runtime_bytes"] = run.non_torch_bytes + run.graph_bytes
    return {
        **sizes,
        "total_bytes": sum(sizes.values()),
        "kv_bytes_per_token": run.sequence_bytes // run.max_model_len,
        **picked(run, "kv_cache_tokens sequence_bytes"),
        **picked(run, "max_model_len max_num_seqs max_num_batched_tokens dtype"),
        "estimated": True,
    }


def _show(found: VllmEstimate, model: Model, device: Device, screen: Screen) -> None:
    run, gpus = found.asked, found.tensor_parallel_size
    verdict = ("should start", "bold green") if found.safe else ("may not start", "bold red")
    mark = screen.mark("ok" if found.safe else "error")
    screen.say(mark, " ", (model.checkpoint.name, "bold"), " ", verdict, " in vLLM as asked")
    screen.subject(model, device)
    each = f" on each of {gpus} GPUs" * (gpus > 1)
    utilization = f"--gpu-memory-utilization {run.gpu_memory_utilization:g}"
    screen.say(f"\nEstimated{each}, for {utilization} and {run.max_model_len:,} tokens")
    step = f"{run.max_num_batched_tokens:,} tokens a step, {counted(run.max_num_seqs, 'sequence')}"
    kv_cache = f"{run.kv_cache_tokens:,} tokens; one sequence needs {format_size(run.sequence_bytes)}"
    rows = (
        ("Weights", run.weights_bytes, ""),
        ("Activations", run.activation_bytes, step),
        ("Non-torch", run.non_torch_bytes, ""),
        ("CUDA graphs", run.graph_bytes, ""),
        ("Left for KV cache", run.kv_cache_bytes, kv_cache),
    )
    screen.draw(grid("lrw", ((part, format_size(size), (detail, "dim")) for part, size, detail in rows)))
