"""`/plan`: the memory that was planned, beside what is measured now."""

from ..hardware.processes import peak_resident_bytes, resident_bytes
from ..service.service import Service
from .wire import Json

# As `llm doctor --json` names them.
_PLANNED = (
    *("weights_bytes", "kv_cache_bytes", "activation_bytes", "runtime_bytes", "total_bytes"),
    *("kv_bytes_per_token", "kv_cache_tokens", "sequence_bytes"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "estimated"),
)


def memory_report(service: Service) -> Json:
    """This may query the GPU's driver, so do not call it on the event loop."""
    stats, plan, memory = service.loop.stats, service.plan, service.memory[service.plan.device]
    return {
        "model": plan.model,
        "device": plan.device,
        "backend": plan.backend,
        "plan": {name: getattr(plan, name) for name in _PLANNED}
        | {"placements": [each.reported() for each in plan.placements]},
        "measured": {
            "total_bytes": memory.now_bytes(),
            "resident_bytes": resident_bytes(),
            "peak_resident_bytes": peak_resident_bytes(),
            "runtime_bytes": memory.runtime_bytes,
            "kv_cache_tokens": stats.held_pages * plan.kv_cache_tokens // stats.pages if stats.pages else 0,
            "placements": [
                {"device": device, "total_bytes": use.now_bytes()} for device, use in service.memory.items()
            ],
            "expert_cache_hit_rate": stats.expert_hits / stats.expert_lookups
            if stats.expert_lookups
            else None,
        },
    }
