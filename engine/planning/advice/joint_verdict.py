"""Why models do not fit together, and settings with which they do. Each is planned in full."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from ....kernels.layouts import round_up
from ...errors import DoesNotFit, Error
from ...hardware.device import Device
from ...settings import Settings, as_typed
from ...units import MIB, format_size
from ..joint import JointPlan
from ..lineup import BUDGET_OPTIONS, Member, Options, plan_together
from .command import difference
from .wording import place_name

_MOST_REMEDIES = 4
_LEAST_CONTEXT = 512
_WEIGHTS = {
    "int8": "8-bit weights, a slight loss of quality",
    "int4": "4-bit weights, a clear loss of quality",
}


@dataclass(frozen=True)
class JointRemedy:
    options: Options = field(hash=False)  # all the general ones
    action: str
    cost: str
    on_demand: bool = False


def words_for(options: Options) -> list[str]:
    settings = Settings("any", **options)
    return [word for name in options for word in as_typed(settings, name)]


def joint_remedies(
    members: Sequence[Member], general: Options, joint: JointPlan, *elsewhere: Device
) -> list[JointRemedy]:
    """Cheapest first. A set of changes is left out if some of them are enough."""

    def planned(some: Sequence[Member], options: Options) -> JointPlan | None:
        try:
            found = plan_together(some, options, *elsewhere)
        except Error:  # such as a type that one of the models cannot take
            return None
        return found if found.fits else None

    asked, remedies, enough = Settings("any", **general), list[JointRemedy](), list[set[str]]()
    for changes, cost in _changes(asked, joint):
        kinds = {name if name == "max_model_len" else f"{name}={value}" for name, value in changes.items()}
        if len(remedies) == _MOST_REMEDIES or any(each <= kinds for each in enough):
            continue
        options = {name: value for name, value in {**general, **changes}.items() if value is not None}
        if planned(members, options):
            changed = Settings("any", **options)
            remedies.append(JointRemedy(options, difference(asked, changed, changed), cost))
            enough.append(kinds)
    if members[1:] and all(planned([member], general) for member in members):
        cost = "other downloaded models load when asked for, evicting idle ones"
        remedies.append(JointRemedy(general, "--on-demand, and only one MODEL", cost, on_demand=True))
    return remedies


def _changes(asked: Settings, joint: JointPlan) -> Iterator[tuple[dict[str, Any], str]]:
    if any(getattr(asked, name) for name in BUDGET_OPTIONS):
        needed_bytes = round_up(joint.total.bytes_on(joint.plans[0].device), MIB)
        if asked.max_model_len:
            yield {"gpu_memory_utilization": None, "memory_limit": needed_bytes}, "a larger budget"
        yield dict.fromkeys(BUDGET_OPTIONS), "the budget is then the memory that is spare"
    if asked.max_num_seqs or asked.max_num_batched_tokens:
        yield {"max_num_seqs": None, "max_num_batched_tokens": None}, "smaller batches"
    contexts: list[tuple[dict[str, Any], str]] = [({}, "")]
    if isinstance(tokens := asked.max_model_len, int):
        contexts.append(({"kv_cache_dtype": "fp8"}, "an 8-bit KV cache, a slight loss of quality"))
        powers = range((tokens - 1).bit_length() - 1, _LEAST_CONTEXT.bit_length() - 2, -1)
        contexts += [({"max_model_len": 1 << power}, "a shorter context") for power in powers]
    weights = [({}, ""), *(({"quantization": kind}, cost) for kind, cost in _WEIGHTS.items())]
    for (first, first_cost), (second, second_cost) in product(weights, contexts):
        if first or second:
            yield first | second, "; ".join(filter(None, (first_cost, second_cost)))
    if any(problem.host for problem in joint.problems):
        yield {"offload": True, "cpu_offload_gb": None}, "some weights in RAM, slower"


def joint_refusal(members: Sequence[Member], joint: JointPlan, remedies: Sequence[JointRemedy]) -> DoesNotFit:
    fix = "Choose fewer or smaller models." if members[1:] else "Choose a smaller model, or free some memory."
    if remedies:
        lead = "Any one of these makes room, cheapest first:" if remedies[1:] else "This makes room:"
        fix = "\n".join([lead, *(f"  {remedy.action} ({remedy.cost})" for remedy in remedies)])
    return DoesNotFit(_cause([member.names[0] for member in members], joint), fix)


def _cause(names: Sequence[str], joint: JointPlan) -> str:
    for name, problem, plan in zip(names, joint.problems, joint.plans, strict=True):
        if plan.max_model_len > (limit := problem.spec.max_model_len):
            return f"--max-model-len is {plan.max_model_len:,}, but the limit of {name} is {limit:,} tokens."
    for device, budget_bytes in joint.budgets.items():
        if (needed_bytes := joint.total.bytes_on(device)) > budget_bytes:
            sizes = zip(names, (each.own.get(device, 0) for each in joint.footprints), strict=True)
            parts = [*sizes, ("the process", joint.total.shared.get(device, 0))]
            held = ", ".join(f"{format_size(size)} for {name}" for name, size in parts if size)
            return (
                f"{'Together the models need' if names[1:] else f'{names[0]} needs'} at least "
                f"{format_size(needed_bytes)} ({place_name(device)}), which is "
                f"{format_size(needed_bytes - budget_bytes)} more than the budget of "
                f"{format_size(budget_bytes)}: {held}."
            )
    return "The models' own limits on memory and offloading cannot all be kept within the budget."


def joint_command(models: Sequence[str], options: Options, *more: str) -> str:
    return shlex.join(["llm", "serve", *models, *words_for(options), *more])
