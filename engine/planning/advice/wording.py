"""A plan's placement and speed in the user's words, and what else deserves a notice."""

from collections.abc import Iterator
from dataclasses import replace

from ...events import Notice
from ...units import format_size
from ..overhead import PICTURES_BYTES
from ..plan import Plan
from ..problem import Problem
from ..solver import best_capacity, tiers


def place_name(device: str) -> str:
    return {"cpu": "RAM", "cuda": "GPU", "disk": "Disk"}.get(device, device)


def roughly(tokens_per_second: float) -> str:
    """To two figures, since it is an estimate."""
    return f"{float(f'{tokens_per_second:.2g}'):,g}"


def holdings(problem: Problem, plan: Plan, device: str) -> str:
    """What a split plan keeps on one device."""
    experts, held = problem.decoder.sizes.experts, []
    for stage in plan.capacity.stages:
        if stage.device == device:
            layers = len(stage.layers)
            held.append(f"{layers} of {len(problem.spec.layers)} layers" if layers else "the embeddings")
            if stage.expert_slots:
                count = experts[stage.offloaded_end] - experts[stage.first_layer]
                held.append(f"a cache of {stage.expert_slots:,} of {count:,} experts")
    home = plan.parts[-1]
    if device == home.device and (layers := len({weight.layer for weight in home.weights})):
        how = ", which run on the CPU" if home.backend else ", pinned" * (device == "cpu")
        held.append(f"the experts of {layers} layer{'s' * (layers > 1)}{how}")
    return " and ".join(held) or "the process"


def drafter_note(plan: Plan) -> str:
    """For a plan that has a draft model or an MTP head."""
    draft = plan.draft
    which = (
        f"the draft model {draft.model} in {draft.quantization or draft.dtype}" if draft else "the MTP head"
    )
    return f"That includes {format_size(plan.drafter_bytes)} for {which}, with its KV cache."


def vision_note(problem: Problem, plan: Plan) -> str:
    """For a plan that has the vision tower."""
    assert problem.model.tower
    size, tokens = format_size(plan.vision_bytes), problem.model.tower.most_tokens
    return (
        f"That includes {size} to see pictures of up to {tokens:,} tokens. Decoding them is allowed "
        f"{format_size(PICTURES_BYTES)} of RAM. --language-model-only saves both."
    )


def why_left_out(problem: Problem) -> tuple[str, str]:
    """A cause and a fix, for a model whose vision tower is not in its plan."""
    assert problem.model.tower
    if "vision" in problem.possible_extras:
        fix = "A shorter --max-model-len, fewer --max-image-tokens or a larger budget makes room."
        return "Its vision tower does not fit beside what was asked for.", fix
    if "vision" in problem.layout.features:
        tokens = problem.model.tower.tile_tokens
        return f"A picture's {tokens} tokens must fit in one step.", "Raise --max-num-batched-tokens."
    return f"The {problem.backend} backend has no vision.", "Choose another --backend."


def offloading(problem: Problem, plan: Plan) -> str:
    """What it costs."""
    if not plan.capacity.stages:
        return "nothing has to be offloaded"
    home = plan.placement(plan.parts[-1].device)
    where = f"{format_size(home.weights_bytes)} of weights {'in RAM' if home.device == 'cpu' else 'on disk'}"
    if not (problem.timers[plan.device].rated or plan.device == "cpu"):
        return f"{where}, slower"
    return f"{where}, an estimated {roughly(problem.speed(plan.capacity).decode_tokens_per_second)} tokens/s"


def plan_notices(problem: Problem, plan: Plan) -> Iterator[Notice]:
    """For a plan that fits."""
    used = {each.device for each in plan.placements}
    if problem.model.tower and not plan.capacity.pictures:
        cause, fix = why_left_out(problem)
        yield Notice("vision_unused", "warning", f"{problem.name} will read only text. {cause}", fix)
    if "mtp" in problem.possible_extras and not plan.capacity.mtp:
        size = format_size(problem.decoder.mtp_footprint.size_bytes)
        cause = f"The MTP head, which speeds up replies, is left out: there is no room for its {size}."
        yield Notice("mtp_unused", "info", cause, "A shorter --max-model-len or a larger budget makes room.")
    if problem.device.absent and (idle := [gpu.label for gpu in problem.more_gpus if gpu.label not in used]):
        fix = f"To spread it anyway, add --pipeline-parallel-size {1 + len(problem.more_gpus)}."
        yield Notice("unused_gpu", "info", f"The plan has no need of {' or '.join(idle)}.", fix)
    if (
        plan.parts[-1].backend == "cpu"
        and problem.host
        and not problem.host.can_pin
        and not plan.parts[-1].stage
    ):
        cause = "RAM cannot be pinned here, as under Windows and WSL2, so offloaded experts run on the CPU."
        yield Notice("experts_on_cpu", "info", cause)
    if problem.host and problem.host.absent and any(stage.expert_slots for stage in plan.capacity.stages):
        assumed = (
            "This assumes Linux. Under Windows and WSL2 the experts run on the CPU, which slows prompts most."
        )
        yield Notice("other_machine", "info", assumed)
    if (
        problem.settings.max_model_len == "auto"
        and plan.max_num_batched_tokens < tiers(problem)[0].step_tokens
    ):
        usual = best_capacity(replace(problem, keeps_batch=True))
        if usual.context_tokens < plan.max_model_len:
            cost = f"{plan.max_num_seqs} at once and {plan.max_num_batched_tokens:,} tokens a step"
            fix = (
                f"--max-model-len {usual.context_tokens} allows {usual.sequences} at once and "
                f"{usual.step_tokens:,} tokens a step, which reads prompts faster."
            )
            yield Notice("longest_context", "info", f"The longest context leaves room for only {cost}.", fix)
