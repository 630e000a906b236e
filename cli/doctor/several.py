"""`llm doctor A B C`: whether the models fit together, each one's share, and the remedies."""

from collections.abc import Iterator, Sequence

from ...engine.diagnosis.examination import Finding
from ...engine.errors import Error
from ...engine.hardware.device import Device
from ...engine.planning.advice.joint_verdict import joint_command, joint_refusal, joint_remedies
from ...engine.planning.advice.wording import place_name
from ...engine.planning.joint import JointPlan
from ...engine.planning.lineup import Member, open_members, plan_together
from ...engine.planning.plan import Placement
from ...engine.units import format_size
from ..arguments.translation import ConfigModels
from ..lineup import lineup
from ..options import Options
from .model import PLAN_KEYS
from .report import Report, model_section, picked, report
from .screen import Screen, described, grid


def look_at_models(
    typed: Sequence[str],
    config: ConfigModels | None,
    options: Options,
    elsewhere: list[Device],
    screen: Screen | None,
) -> Report:
    arguments = [*typed, *(("--config", config.path) if config else ())]
    members = open_members(lineup(typed, config.listed if config else ()), options)
    joint = plan_together(members, options, *elsewhere)
    remedies = [] if joint.fits else joint_remedies(members, options, joint, *elsewhere)
    findings = list(dict.fromkeys(_findings(joint)))
    runs = not any(finding.severity == "error" for finding in findings)
    # With --on-demand, the models that the arguments name would still all be loaded at the start.
    ways_out = [
        picked(remedy, "action cost")
        | {"command": joint_command(arguments, remedy.options) if runs and not remedy.on_demand else None}
        for remedy in remedies
    ]
    command = joint_command(arguments, options) if joint.fits else ways_out and ways_out[0]["command"]
    shortfall = None if joint.fits else Finding.of(joint_refusal(members, joint, remedies))
    if screen:
        _show(members, joint, shortfall, screen)
        screen.findings(findings)
        if command and runs:
            screen.command("To serve them:", command)
    placements = [_placement(joint, device).reported() for device in joint.total.own]
    for each, device in zip(placements, joint.total.own, strict=True):
        each["budget_bytes"] = joint.budgets[device]
    return report(
        joint.device,
        [*findings, *filter(None, [shortfall])],
        fits=joint.fits,
        plan={name: size for name, size in placements[0].items() if name != "device"}
        | {"placements": placements},
        models=[
            model_section(problem.model)
            | {
                "served_name": member.names[0],
                "own_bytes": footprint.own[plan.device],
            }
            | {"plan": picked(plan, PLAN_KEYS)}
            for member, problem, plan, footprint in zip(
                members, joint.problems, joint.plans, joint.footprints, strict=True
            )
        ],
        recommended={"command": command} if command and runs else None,
        ways_out=ways_out,
    )


def _findings(joint: JointPlan) -> Iterator[Finding]:
    for problem in joint.problems:
        yield from map(Finding.of, problem.notices)
        try:
            problem.model.check_runnable()
        except Error as error:  # a config without weights can still be planned
            yield Finding.of(error, "error" if problem.model.checkpoint.tensors else "warning")


def _placement(joint: JointPlan, device: str) -> Placement:
    each = [plan.placement(device) for plan in joint.plans]
    buffers = [
        sum(getattr(one, name) for one in each)
        for name in ("weights_bytes", "kv_cache_bytes", "activation_bytes")
    ]
    weights, kv_cache, activations = buffers
    return Placement(device, weights, kv_cache, activations, joint.total.bytes_on(device) - sum(buffers))


def _show(members: Sequence[Member], joint: JointPlan, shortfall: Finding | None, screen: Screen) -> None:
    verdict = "The models fit together." if joint.fits else "The models do not fit together."
    screen.say(screen.mark("ok" if joint.fits else "error"), " ", (verdict, "bold"))
    screen.say((f"  on {described(joint.device)}", "dim"))
    for device in joint.total.own:
        titles = (place_name(device), "Context", "Weights", "KV cache", "Other", "Total")
        rows: list[Sequence[str | tuple[str, str]]] = [[(title, "dim") for title in titles]]
        for member, plan, footprint in zip(members, joint.plans, joint.footprints, strict=True):
            if own_bytes := footprint.own.get(device):
                held = plan.placement(device)
                other_bytes = own_bytes - held.weights_bytes - held.kv_cache_bytes
                sizes = (held.weights_bytes, held.kv_cache_bytes, other_bytes, own_bytes)
                rows.append([member.names[0], f"{plan.max_model_len:,}", *map(format_size, sizes)])
        totals = {
            "The process, once": joint.total.shared.get(device, 0),
            "Together": joint.total.bytes_on(device),
            "Budget": joint.budgets[device],
        }
        rows += ([title, *[""] * 4, format_size(size)] for title, size in totals.items() if size)
        screen.say()
        screen.draw(grid("wrrrrr", rows))
    if shortfall:
        screen.say("\n", shortfall.message, "\n", shortfall.fix)
