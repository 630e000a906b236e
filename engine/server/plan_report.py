"""`/plan`: the memory that was planned, beside what is measured now."""

from ..hardware.device import free_now
from ..runtime.profile import peak_resident_bytes, resident_bytes
from ..service.service import Service
from .wire import Json

# As `llm doctor --json` names them.
_PLANNED = (
    *("weights_bytes", "kv_cache_bytes", "activation_bytes", "runtime_bytes", "total_bytes"),
    *("kv_bytes_per_token", "kv_cache_tokens", "sequence_bytes"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "estimated"),
)


def memory_report(service: Service) -> Json:
    """It may ask a GPU's driver, so not on the event loop."""
    load, plan, device = service.check_ready().load, service.plan, service.startup.problem.device
    resident, total_bytes = resident_bytes(), None
    if device.kind == "cpu":
        total_bytes = resident
    elif device.kind == "cuda" and not device.unified:  # with whatever other programs have taken since
        total_bytes = max(0, device.free_bytes - free_now(device).free_bytes)
    return {
        "model": plan.model,
        "device": plan.device,
        "backend": plan.backend,
        "plan": {name: getattr(plan, name) for name in _PLANNED},
        "measured": {
            "total_bytes": total_bytes,
            "resident_bytes": resident,
            "peak_resident_bytes": max(resident, peak_resident_bytes()),
            "runtime_bytes": service.startup.measured_runtime_bytes,
            "kv_cache_tokens": load.held_pages * plan.kv_cache_tokens // load.pages if load.pages else 0,
        },
    }
