"""`/plan`: the memory that was planned, beside what is measured now."""

from ..hardware.processes import peak_resident_bytes, resident_bytes
from ..planning.plan import Plan
from ..service.catalogue import Catalogue
from ..service.loaded import LoadedModel
from ..service.loop import EngineStats
from ..service.service import Service
from .wire import Json

# As `llm doctor --json` names them.
_PLANNED = (
    *("weights_bytes", "kv_cache_bytes", "activation_bytes", "runtime_bytes", "total_bytes"),
    *("kv_bytes_per_token", "kv_cache_tokens", "sequence_bytes"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "estimated"),
)


def engine_stats(service: LoadedModel | None) -> EngineStats:
    """All zero for a model that is not loaded, or does not generate."""
    return service.loop.stats if isinstance(service, Service) else EngineStats()


def _described(plan: Plan) -> Json:
    sizes = {name: getattr(plan, name) for name in _PLANNED}
    sizes["placements"] = [each.reported() for each in plan.placements]
    return {"model": plan.model, "device": plan.device, "backend": plan.backend, "plan": sizes}


def joint_report(catalogue: Catalogue) -> Json:
    total, budgets = catalogue.multiplexer.footprint, catalogue.loader.budgets
    return {
        "models": [
            {"name": entry.name, "task": entry.member.model.task, "loaded": entry.service is not None}
            | {"requests": entry.holders, "own_bytes": entry.footprint.own[entry.plan.device]}
            | _described(entry.plan)
            for entry in catalogue.entries
        ],
        "placements": [
            {"device": device, "total_bytes": total.bytes_on(device), "budget_bytes": budgets.get(device)}
            for device in total.shared
        ],
        "measured": {"resident_bytes": resident_bytes(), "peak_resident_bytes": peak_resident_bytes()},
    }


def memory_report(service: LoadedModel) -> Json:
    """This may query the GPU's driver, so do not call it on the event loop."""
    stats, plan, memory = engine_stats(service), service.plan, service.memory[service.plan.device]
    return {
        **_described(plan),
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
