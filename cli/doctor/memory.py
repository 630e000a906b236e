"""A plan's memory as the doctor shows it: a bar and a table for each place."""

from rich.table import Table

from ...engine.planning.advice.wording import holdings, place_name
from ...engine.planning.plan import Plan
from ...engine.planning.problem import Problem
from ...engine.units import format_size
from ...tui.memory_bar import MemoryBar, key
from ...tui.text import counted
from ..terminal import styled
from .screen import Screen, grid


def show_memory(problem: Problem, plan: Plan, screen: Screen) -> None:
    for each in plan.placements:
        device = problem.devices[each.device]
        screen.say()
        if plan.capacity.stages:
            named = f" ({device.name})" * (device.kind == "disk" or device.index is not None)
            screen.say((place_name(each.device), "bold"), f"{named}: {holdings(problem, plan, each.device)}")
        screen.draw(bar := MemoryBar(each, device))
        screen.draw(_table(plan, bar, screen.ascii_only))


def _table(plan: Plan, bar: MemoryBar, ascii_only: bool) -> Table:
    sizes, details, sequence = bar.sizes, dict[str, str](), ""
    if bar.placement.device == plan.device:
        step = f"{plan.max_num_batched_tokens:,} tokens a step, {counted(plan.max_num_seqs, 'sequence')}"
        runtime = (
            "measured here, with a margin" if plan.runtime_measured else "an estimate until the first start"
        )
        details = {
            "Weights": plan.quantization or plan.dtype,
            "KV cache": _kv_cache_detail(plan),
            "Activations": step,
            "Runtime": runtime,
        }
        if not plan.kv_cache_tokens:
            del details["KV cache"]
    parts = (part for part in plan.parts if part.device == bar.placement.device)
    if cache_bytes := sum(part.arena_bytes["experts"] for part in parts):
        cache = f"{format_size(cache_bytes)} of it the expert cache"
        details["Weights"] = ", ".join(filter(None, (details.get("Weights"), cache)))
    if plan.kv_cache_tokens and not plan.capacity.stages:
        sequence = f"with {format_size(plan.sequence_bytes)} for one sequence of {plan.max_model_len:,}"
    if (limit := bar.device.limited_by).startswith("ulimit"):
        details["Other programs"] = f"and all that {limit} puts out of reach"
    rows = [
        (key(part, ascii_only) + f" {part}", format_size(size), (details.get(part, ""), "dim"))
        for part, size in sizes.items()
        if size or part in details
    ]
    total_bytes, after = bar.placement.total_bytes, len(rows) - bool(sizes["Free"])
    total = (styled(("  Total planned", "bold")), (format_size(total_bytes), "bold"), (sequence, "dim"))
    return grid("lrw", [*rows[:after], total, *rows[after:]])


def _kv_cache_detail(plan: Plan) -> str:
    if not plan.kv_bytes_per_token:
        return "none of it grows with the context"
    if plan.capacity.stages[1:]:
        return f"{plan.kv_cache_tokens:,} tokens, for these layers"
    fixed_bytes = plan.kv_cache_bytes - plan.kv_cache_tokens * plan.kv_bytes_per_token
    draft_bytes = plan.draft.kv_cache_bytes if plan.draft else 0
    own = "of sliding windows" if plan.capacity.windows else "of recurrent state"
    others = {own: fixed_bytes - draft_bytes, "for the draft model": draft_bytes}
    fixed = "".join(f", and {format_size(size)} {kind}" for kind, size in others.items() if size > 1 << 20)
    return f"{plan.kv_cache_tokens:,} tokens at {format_size(plan.kv_bytes_per_token)}{fixed}"
