"""The models that a command names, each with its settings, posed under one budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..checkpoint.locate import open_checkpoint
from ..errors import BadSetting, DoesNotFit
from ..hardware.device import Device
from ..models.model import Model, model_of
from ..models.pooling import is_language_reranker
from ..settings import DRAFT_SETTINGS, TEXT_SETTINGS, VISION_SETTINGS, Settings, gpu_count
from ..units import format_size
from .joint import Footprint, JointPlan, Sizes, combined, confined, process_bytes, room_beside, solve_together
from .options import set_budget_bytes
from .problem import Problem, pose
from .quantisations import compare
from .solver import solve

Options = Mapping[str, Any]  # fields of `Settings`

BUDGET_OPTIONS = ("gpu_memory_utilization", "memory_limit")
_FOR_GENERATING = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_dtype", "enable_prefix_caching"),
    *("speculation", "seed", "offload", "cpu_offload_gb", "tensor_parallel_size", "pipeline_parallel_size"),
    *DRAFT_SETTINGS,
    *VISION_SETTINGS,
    *TEXT_SETTINGS,
)


@dataclass(frozen=True)
class Listed:
    """A model as the command line or the config file gives it."""

    model: str
    names: tuple[str, ...] = ()  # in the API, in place of its own
    options: Options = field(default_factory=dict, hash=False)  # which replace the general ones
    at_start: bool = True  # if not, the first request for it loads it


@dataclass(frozen=True)
class Member:
    listed: Listed
    model: Model

    @classmethod
    def open(cls, listed: Listed, general: Options, *, alone: bool = False) -> "Member":
        """Beside other models, a reranker that is a whole language model scores unless it is told not to."""
        settings = Settings(listed.model, **_for_each(general) | {**listed.options})
        checkpoint = open_checkpoint(settings)
        if not alone and settings.task == "auto" and is_language_reranker(checkpoint):
            listed = replace(listed, options={**listed.options, "task": "score"})
            settings = replace(settings, task="score")
        return cls(listed, model_of(checkpoint, settings))

    @property
    def names(self) -> tuple[str, ...]:
        checkpoint = self.model.checkpoint
        own = (checkpoint.name, self.listed.model) if checkpoint.is_gguf else (checkpoint.name,)
        return tuple(dict.fromkeys(self.listed.names or own))

    def settings(self, general: Options) -> Settings:
        options = _for_each(general)
        if self.model.task != "generate":
            options = {name: value for name, value in options.items() if name not in _FOR_GENERATING}
            if "device" in options:  # only a decoder is split
                options["device"] = Settings(self.listed.model, device=options["device"]).device.split(",")[0]
        return Settings(self.listed.model, **options | {**self.listed.options})

    def pose(self, general: Options, *elsewhere: Device) -> Problem:
        return pose(self.model, self.settings(general), "serve", *elsewhere)


def _for_each(general: Options) -> dict[str, Any]:
    return {name: value for name, value in general.items() if name not in BUDGET_OPTIONS}


def open_members(listed: Sequence[Listed], general: Options, *, on_demand: bool = False) -> list[Member]:
    """Raises if two have the same name."""
    members = [Member.open(each, general, alone=not (listed[1:] or on_demand)) for each in listed]
    owners: dict[str, Member] = {}
    for member in members:
        for name in member.names:
            if owners.setdefault(name.lower(), member) is not member:
                fix = "Give each its own `name` in the `models` list of --config."
                raise BadSetting(f"Two models are called {name}.", fix)
    return members


def budgets_for(problems: Sequence[Problem], general: Options, held: Sizes | None = None) -> dict[str, int]:
    """For each device. `held` is what this process has there already, which is not free but is ours.

    A budget that was set is that of each GPU, or of RAM if the models run on the CPU.
    """
    asked = Settings("any", **{name: general[name] for name in BUDGET_OPTIONS if name in general})
    on_gpus, budgets = any(problem.device.kind != "cpu" for problem in problems), {}
    for label, device in devices_of(problems).items():
        ours, applies = (held or {}).get(label, 0), device.kind not in ("disk", "cpu" * on_gpus)
        set_bytes = set_budget_bytes(asked, device) if applies else None
        if set_bytes and held is None and set_bytes > device.free_bytes:
            free = f"{format_size(device.free_bytes)} that is free ({device.limited_by})"
            raise DoesNotFit(
                f"The budget of {format_size(set_bytes)} is more than the {free}.",
                "Lower it, or leave it out.",
            )
        budgets[label] = min(set_bytes, device.free_bytes + ours) if set_bytes else device.spare_bytes + ours
    return budgets


def devices_of(problems: Sequence[Problem]) -> dict[str, Device]:
    return {label: device for problem in reversed(problems) for label, device in problem.devices.items()}


def plan_together(
    members: Sequence[Member],
    general: Options,
    *elsewhere: Device,
    held: Sizes | None = None,
    resting: Sizes | None = None,
) -> JointPlan:
    """A model whose name leaves its quantisation open gets the best that leaves the others room to run.

    `held` is as in `budgets_for`. `resting` is the process's overhead, which earlier models may have raised.
    """
    problems = [member.pose(general, *elsewhere) for member in members]
    budgets = budgets_for(problems, general, held)
    shared = combined(Footprint(shared=process_bytes(problem)) for problem in problems).shared
    for device, size_bytes in (resting or {}).items():
        if device in shared:
            budgets[device] -= max(0, size_bytes - shared[device])
    for index, problem in enumerate(problems):
        if problem.model.checkpoint.quantisations:
            others = (confined(each, {}) for each in problems if each is not problem)
            least = combined(Footprint.of(each, solve(each)) for each in others)
            posed = partial(_posed_in, problem.settings, room_beside(least, problem, budgets), elsewhere)
            chosen = compare(problem.model, posed).problem
            fixed = replace(chosen.model.checkpoint, quantisations=None)
            again = pose(replace(chosen.model, checkpoint=fixed), problem.settings, "serve", *elsewhere)
            problems[index] = replace(again, notices=chosen.notices)
    joint = solve_together(problems, budgets)
    if not (problems[1:] and any(problem.more_gpus for problem in problems)):
        return joint
    return max(solve_together(_apart(problems, budgets, elsewhere), budgets), joint, key=_merit)


def _apart(problems: Sequence[Problem], budgets: Sizes, elsewhere: Sequence[Device]) -> list[Problem]:
    """Each whole on the GPU that has most room left, the largest first. One that no GPU holds stays split."""
    placed, left = list(problems), dict(budgets)
    for index in sorted(range(len(problems)), key=lambda at: -problems[at].model.parameters):
        problem = problems[index]
        if problem.more_gpus and not gpu_count(problem.settings):
            gpu = max((each.label for each in (problem.device, *problem.more_gpus)), key=left.__getitem__)
            moved = pose(problem.model, replace(problem.settings, device=gpu), "serve", *elsewhere)
            if (alone := solve_together([moved], budgets)).fits:
                placed[index] = replace(moved, notices=problem.notices)
                left[gpu] -= alone.total.own[gpu]
    return placed


def _merit(joint: JointPlan) -> tuple[bool, list[int]]:
    """The shortest context counts most."""
    return joint.fits, sorted(plan.max_model_len for plan in joint.plans)


def _posed_in(settings: Settings, room: Sizes, elsewhere: Sequence[Device], model: Model) -> Problem:
    return confined(pose(model, settings, "serve", *elsewhere), room)


def settled(members: Sequence[Member], joint: JointPlan) -> list[Member]:
    """With the quantisations and the GPUs that were chosen: at a later load, another GPU may be freer."""
    found = []
    for member, problem, plan in zip(members, joint.problems, joint.plans, strict=True):
        gpus = [each.label for each in (problem.device, *problem.more_gpus) if plan.bytes_on(each.label)]
        options = {**member.listed.options} | (
            {"device": ",".join(gpus)} if problem.device.one_of_several else {}
        )
        found.append(Member(replace(member.listed, options=options), problem.model))
    return found
