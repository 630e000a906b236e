"""`llm doctor` with no model: the machine, and the models that it already has."""

from contextlib import suppress
from dataclasses import asdict

from rich.text import Text

from ...engine.checkpoint.sources.suggestions import DEFAULT_MODELS
from ...engine.diagnosis.cached_models import FitSummary, cached_models, fit_summary, model_stores
from ...engine.diagnosis.examination import Finding
from ...engine.diagnosis.machine.checks import Check
from ...engine.diagnosis.machine.survey import machine_checks
from ...engine.diagnosis.suggestions import suggest
from ...engine.errors import Error
from ...engine.hardware import bandwidth
from ...engine.hardware.device import find_host
from ...engine.planning.backend_selection import choose
from ...engine.settings import Settings
from ...engine.units import format_size
from ...tui.text import counted
from ..terminal import styled
from .report import Report, report
from .screen import Screen, described, grid
from .suggestions import show_suggestions

_TOPIC_WIDTH = 9


def look_at_machine(screen: Screen | None) -> Report:
    """Each check is shown as it comes, since importing torch takes seconds."""
    device = host = find_host()
    with suppress(Error):  # a check will say why
        device = choose(Settings("any")).device
    bandwidth.measure_host(host)  # before the checks' subprocesses compete for the cores
    if screen:
        rate = bandwidth.bytes_a_second(device)
        speed = f", read at {rate / 1e9:,.0f} GB/s" if rate else ""
        screen.say(("Models run on ", "bold"), described(device), speed, "\n")
    checks = []
    for check in machine_checks():
        checks.append(check)
        if screen:
            text = styled(check.message, (f"\n{check.fix}" * bool(check.fix), "dim"))
            screen.draw(grid("llw", [(screen.mark(check.state), check.topic.ljust(_TOPIC_WIDTH), text)]))
    models = [fit_summary(name, {}, "chat", folder) for name, folder in cached_models().items()]
    stores, suggestions = model_stores(), []
    with suppress(Error):  # as above
        suggestions = suggest()
    if screen:
        _show_models(models, stores, screen)
        show_suggestions(suggestions, screen)
        _conclude(checks, models, screen)
    return report(
        device,
        (Finding(each.code, each.state, each.message, each.fix) for each in checks if each.state != "ok"),
        checks=[*map(asdict, checks)],
        suggestions=[*map(asdict, suggestions)],
        cached_models=[asdict(model) | {"store": stores.get(model.name, "")} for model in models],
    )


def _show_models(models: list[FitSummary], stores: dict[str, str], screen: Screen) -> None:
    def row(model: FitSummary) -> list[str | tuple[str, str] | Text]:
        store = f" ({stores[model.name]})" if model.name in stores else ""
        name = styled(model.name, (store, "dim"), f"\n{model.obstacle}" * bool(model.obstacle))
        if model.obstacle:
            return [screen.mark("info"), name, "", ("cannot run", "dim")]
        size = format_size(model.weights_bytes)
        if model.fits:
            return [screen.mark("ok"), name, size, f"fits, to {model.longest_model_len:,} tokens"]
        return [screen.mark("error"), name, size, ("does not fit", "red")]

    screen.say("\n", ("Downloaded models", "bold") if models else "No model has been downloaded yet.")
    if models:
        screen.draw(grid("lwrl", map(row, models)))


def _conclude(checks: list[Check], models: list[FitSummary], screen: Screen) -> None:
    counts = {state: sum(check.state == state for check in checks) for state in ("error", "warning")}
    faults = " and ".join(counted(count, state) for state, count in counts.items() if count)
    name = next((model.name for model in models if not model.fits and not model.obstacle), DEFAULT_MODELS[0])
    verdict = f"Found {faults}" if faults else "Nothing is wrong"
    screen.command(f"{verdict}. To plan a model:", f"llm doctor {name}")
