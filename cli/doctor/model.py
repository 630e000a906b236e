"""`llm doctor MODEL`: whether it fits, its memory table, and the remedies or the capacity table."""

from dataclasses import asdict

from ...engine.diagnosis.examination import Examination, examine
from ...engine.hardware.device import Device
from ...engine.planning.advice.capacity_table import MOST_SEQUENCES, ceiling
from ...engine.planning.advice.remedies import Remedy
from ...engine.planning.advice.verdict import short_placement
from ...engine.planning.advice.wording import drafter_note, place_name, roughly, vision_note
from ...engine.planning.speed import PROMPT_TOKENS
from ...engine.settings import Settings
from ...engine.units import format_size
from ..terminal import styled
from .memory import show_memory
from .quantisations import quantisations_section, show_quantisations
from .report import Report, model_section, picked, report
from .screen import Screen, grid, rate_text

PLAN_KEYS = """
    weights_bytes kv_cache_bytes activation_bytes runtime_bytes total_bytes
    kv_bytes_per_token kv_cache_tokens sequence_bytes max_model_len max_num_seqs max_num_batched_tokens
    backend dtype kv_cache_dtype quantization runtime_measured estimated drafter drafter_bytes vision_bytes
"""


def look_at_model(settings: Settings, elsewhere: list[Device], screen: Screen | None) -> Report:
    found = examine(settings, *elsewhere)
    if screen:
        _show(found, screen)
    no_command = {} if found.runnable else {"command": None}
    return report(
        found.problem.device,
        [*found.findings, *filter(None, [found.shortfall or found.doubt])],
        model=model_section(found.problem.model),
        fits=found.fits,
        plan=picked(found.plan, PLAN_KEYS)
        | {"placements": [each.reported() for each in found.plan.placements]},
        estimated_speed=asdict(found.speeds[0]) if found.speeds else None,
        recommended=_settings_section(found.recommended) if found.recommended and found.runnable else None,
        ways_out=[_remedy_section(remedy) | no_command for remedy in found.remedies],
        contexts=[asdict(option) for option in found.capacity_table],
        quantisations=quantisations_section(found),
    )


def _settings_section(remedy: Remedy) -> Report:
    limits = picked(remedy.plan, "max_model_len max_num_seqs")
    return limits | picked(remedy, "gpu_memory_utilization longest_model_len command")


def _remedy_section(remedy: Remedy) -> Report:
    stop = [asdict(process) for process in remedy.stopped]
    return _settings_section(remedy) | picked(remedy, "action cost") | {"stop": stop}


def _show(found: Examination, screen: Screen) -> None:
    problem, plan = found.problem, found.plan
    if found.quantisations:
        show_quantisations(found, screen)
    _verdict(found, screen)
    screen.subject(problem.model, problem.device)
    show_memory(problem, plan, screen)
    if plan.vision_bytes:
        screen.say((f"  {vision_note(problem, plan)}", "dim"))
    if plan.drafter_bytes:
        screen.say((f"  {drafter_note(plan)}", "dim"))
    if found.shortfall:
        _show_remedies(found, screen)
    elif problem.model.task == "generate":
        _show_speed(found, screen)
        _show_capacity_table(found, screen)
    screen.findings([*found.findings, *filter(None, [None if found.shortfall else found.doubt])])
    if (remedy := found.recommended) and found.runnable:
        which = f" with remedy {found.remedies.index(remedy) + 1}" if found.remedies[1:] else ""
        screen.command(f"To serve it{which}:", remedy.command)


def _verdict(found: Examination, screen: Screen) -> None:
    name, context = (found.problem.name, "bold"), f"a context of {found.plan.max_model_len:,} tokens"
    context = context.replace("a context of", "texts of up to") if found.problem.spec.pooling else context
    if found.doubt:
        screen.say(
            screen.mark("warning"), " ", name, (" may or may not fit", "bold yellow"), ": we do not know"
        )
    elif found.shortfall:
        asked = " as asked" * bool(found.remedies)
        short = short_placement(found.problem, found.plan)
        if found.plan.max_model_len > (limit := found.problem.spec.max_model_len):
            asked += f": its own limit is {limit:,} tokens"
        elif (short_bytes := short.total_bytes - found.problem.budgets[short.device]) > 0:
            asked += f": {format_size(short_bytes)} short" + f" ({place_name(short.device)})" * bool(
                found.plan.capacity.stages
            )
        screen.say(screen.mark("error"), " ", name, (" does not fit", "bold red"), asked)
    elif not found.runnable or any(each.severity == "error" for each in found.findings):
        screen.say(screen.mark("warning"), " ", name, (" would fit, but cannot run yet", "bold yellow"))
    else:
        verb = " should fit" if found.plan.estimated else " fits"
        screen.say(screen.mark("ok"), " ", name, (verb, "bold green"), f", with {context}")


def _show_remedies(found: Examination, screen: Screen) -> None:
    assert found.shortfall
    screen.say("\n", found.shortfall.message)
    if not found.remedies:
        screen.say(found.shortfall.fix)
        return
    screen.say("\n", ("Remedies, cheapest first" if found.remedies[1:] else "Remedy", "bold"))
    rows = (
        (f"{number}.", styled(remedy.action, (f"\n{remedy.cost}", "dim")))
        for number, remedy in enumerate(found.remedies, 1)
    )
    screen.draw(grid("rw", rows))


def _show_speed(found: Examination, screen: Screen) -> None:
    if not found.speeds:
        return
    usual, *extremes = found.speeds
    least, most = (roughly(each.decode_tokens_per_second) for each in extremes)
    spread = f"; {least} to {most}, by the expert cache's hit rate" * (least != most)
    rows = (
        ("Decode", usual.decode_tokens_per_second, f"bound by {usual.decode_bound}{spread}"),
        ("Prefill", usual.prefill_tokens_per_second, f"bound by {usual.prefill_bound}"),
    )
    screen.say(
        "\n", ("Estimated speed", "bold"), (f", for one reply to a prompt of {PROMPT_TOKENS:,} tokens", "dim")
    )
    screen.draw(grid("lrw", ((name, f"{roughly(rate)} tokens/s", (why, "dim")) for name, rate, why in rows)))


def _show_capacity_table(found: Examination, screen: Screen) -> None:
    problem, options, rate = found.problem, found.capacity_table, found.bytes_a_second
    spare, is_split = format_size(problem.budget_bytes), bool(found.plan.capacity.stages)
    room = "In this budget" if problem.options.budget_bytes else f"In the {spare} to spare"
    room = "Split like this" if is_split else room
    rows = [
        ["Context", *(f"{each.max_model_len:,}" for each in options)],
        ["At once", *(f"{each.sequences}{'+' * (each.sequences == MOST_SEQUENCES)}" for each in options)],
    ]
    if is_split and found.plan.parts[-1].weights:  # each column's KV cache would hold one context
        del rows[1]
    if rate:
        rows.append(["Tokens/s", *(rate_text(each.ceiling_tokens_per_second or 0) for each in options)])
    screen.say("\n", (room, "bold"), (", from a short context to the longest that fits", "dim"))
    # On a narrow terminal, drop the shortest contexts rather than truncate the numbers.
    columns = [*zip(*rows, strict=True)]
    asked = f"{found.plan.max_model_len:,}"
    while len(columns) > 2 and sum(2 + max(map(len, column)) for column in columns) > screen.width:
        del columns[1 + (len(columns) > 3 and columns[1][0] == asked)]
    screen.draw(grid("l" + "r" * (len(columns) - 1), zip(*columns, strict=True)))
    if is_split and rate:
        screen.say(("  Tokens/s is an estimate for one reply, at the end of that context.", "dim"))
    elif ceiling(found.plan, rate) and rate:
        measured = "as measured under load" if found.measured_under_load else "as measured here"
        source = measured if problem.device.kind == "cpu" else "as rated"
        bandwidth = f"{rate / 1e9:,.0f} GB/s {source}"
        screen.say((f"  Tokens/s is a ceiling for one reply, reading {bandwidth}.", "dim"))
