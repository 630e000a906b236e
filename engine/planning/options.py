"""The settings that bear on a plan, resolved once for a model on a device. The solver reads only these."""

from dataclasses import dataclass

from ...kernels.layouts import Layout
from ..hardware.device import Device
from ..settings import Settings, gpu_count
from ..units import GIB
from .backend_selection import nearest_dtype, usable_dtypes
from .execution import Execution

_NO_LIMIT = 1 << 60


@dataclass(frozen=True)
class PlanOptions:
    """None leaves a value to the solver."""

    budget_bytes: int | None
    max_model_len: int | None
    longest_model_len: int  # that the solver may choose
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    dtype: str
    kv_cache_dtype: str
    quantization: str | None
    threads: int
    cuda_graphs: bool
    prefix_caching: bool
    speculation: bool
    offloads_layers: bool  # it was asked for; if not, only a GPU's experts may be offloaded
    most_offloaded_bytes: int


def resolve(settings: Settings, execution: Execution, device: Device, layout: Layout) -> PlanOptions:
    if settings.dtype == "auto":
        dtype = execution.automatic_dtype(device, layout)
    else:
        dtype = nearest_dtype(settings.dtype, usable_dtypes(device, layout))
    gib = settings.cpu_offload_gb
    most_offloaded_bytes = (
        _NO_LIMIT
        if gib is None or (gib and device.kind == "cpu")
        else int(gib * GIB) * (gpu_count(settings) or 1)
    )
    return PlanOptions(
        budget_bytes=set_budget_bytes(settings, device),
        max_model_len=_number(settings.max_model_len),
        longest_model_len=execution.longest_context(settings),
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=_number(settings.max_num_batched_tokens),
        dtype=dtype,
        kv_cache_dtype=dtype
        if settings.kv_cache_dtype == "auto" or not execution.keeps_kv_cache
        else settings.kv_cache_dtype,
        quantization=settings.quantization,
        threads=settings.threads or device.cores,
        cuda_graphs=layout.captures and not settings.enforce_eager,
        prefix_caching=settings.enable_prefix_caching and not execution.one_sequence,
        speculation=execution.speculates(settings, layout),
        offloads_layers=bool(settings.offload or gib),
        most_offloaded_bytes=0 if settings.offload is False else most_offloaded_bytes,
    )


def set_budget_bytes(settings: Settings, device: Device) -> int | None:
    share = settings.gpu_memory_utilization
    return int(share * device.total_bytes) if share else _number(settings.memory_limit)


def _number(value: int | str | None) -> int | None:
    return value if isinstance(value, int) else None
