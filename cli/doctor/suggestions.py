"""`llm doctor` with no model: what to run, here or on another machine."""

from dataclasses import asdict
from itertools import groupby

from ...engine.diagnosis.catalogue import DATE
from ...engine.diagnosis.examination import Finding
from ...engine.diagnosis.suggestions import Suggestion, suggest
from ...engine.hardware.device import Device
from ...engine.planning.advice.wording import roughly
from ...engine.planning.backend_selection import choose
from ...engine.settings import Settings
from ...engine.units import format_size
from .report import Report, report
from .screen import Screen, described


def look_at_other_machine(elsewhere: list[Device], screen: Screen | None) -> Report:
    choice, suggestions = choose(Settings("any"), elsewhere), suggest(elsewhere)
    findings = [*map(Finding.of, choice.notices)]
    if screen:
        screen.say(("On ", "bold"), " and ".join(map(described, (choice.device, *choice.more_gpus))))
        if host := choice.host:
            whose = "" if host.absent else ", as this machine has. --ram changes that"
            screen.say((f"  beside {format_size(host.total_bytes)} of RAM{whose}", "dim"))
        show_suggestions(suggestions, screen)
        screen.findings(findings)
    return report(choice.device, findings, suggestions=[*map(asdict, suggestions)])


def show_suggestions(suggestions: list[Suggestion], screen: Screen) -> None:
    if not suggestions:
        screen.say("\n", "None of the usual models fits. `llm doctor MODEL` plans any other.")
        return
    for use, group in groupby(suggestions, lambda each: each.use):
        screen.say("\n", (f"For {use}", "bold"))
        for each in group:
            screen.line("  ", (each.command, "bold cyan"))
            screen.say((f"    {_facts(each)}", "dim"))
    screen.say(
        "\n",
        (f"These are estimates, from a catalogue of {DATE}. `llm doctor MODEL` plans one exactly.", "dim"),
    )


def _facts(each: Suggestion) -> str:
    facts = [format_size(each.download_bytes), f"on {each.placement}", f"{each.max_model_len:,} tokens"]
    if rate := each.ceiling_tokens_per_second:
        is_split = "+" in each.placement or "," in each.placement
        facts.append(f"{'about' if is_split else 'up to'} {roughly(rate)} tokens/s")
    kind = {"embed": "embeddings: ", "score": "reranking: "}.get(each.task, "")
    return kind + "; ".join(facts)
