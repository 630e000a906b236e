"""`llm doctor MODEL --verify`: planned beside measured."""

from contextlib import closing
from dataclasses import asdict
from importlib import import_module

from ...engine.diagnosis.examination import Finding
from ...engine.hardware.processes import reset_peak_resident
from ...engine.models.model import open_model
from ...engine.planning.advice.wording import place_name
from ...engine.service.service import Service
from ...engine.service.startup import Listener, Process, prepare_any
from ...engine.service.transcriber import Transcriber
from ...engine.service.verify import MeasuredPart, MeasuredPlace, Verification, verify, verify_transcriber
from ...engine.settings import Settings
from ...engine.units import format_size
from ..terminal import ProgressLine, tell
from .report import Report
from .screen import Screen, grid


def listener_after(result: Report, progress: ProgressLine) -> Listener:
    """For a start that follows a report, whose findings it does not repeat."""
    told = {found["message"] for found in result["findings"]}
    return Listener(progress, lambda notice: None if notice.message in told else tell(notice))


def verified(settings: Settings, result: Report, screen: Screen | None) -> Report:
    """`result` is the report of a plan that fits."""
    import_module("..serve.run", __package__)  # what is measured, and remembered, is a server's process
    reset_peak_resident()  # the doctor has just measured RAM's bandwidth, over a large block
    with ProgressLine() as progress:
        listener = listener_after(result, progress)
        prepared = prepare_any(open_model(settings), settings, "serve", listener, Process(owned=True))
        with closing(prepared.load()) as service:
            if isinstance(service, Transcriber):
                found = verify_transcriber(service, progress)
            else:
                assert isinstance(service, Service)
                found = verify(service, progress)
    faults = [fault for place in found.places.values() for fault in _faults(place.total)]
    lines = {device: [*map(asdict, (*place.parts, place.total))] for device, place in found.places.items()}
    if screen:
        _show(found, faults, screen)
    return result | {
        "verified": {
            "lines": next(iter(lines.values())),
            "placements": [{"device": device, "lines": lines[device]} for device in lines],
            "tokens_per_second": found.tokens_per_second,
        },
        "findings": [*result["findings"], *map(asdict, faults)],
    }


def _faults(total: MeasuredPart) -> list[Finding]:
    if total.measured_bytes is None:
        return [
            Finding("not_measured", "warning", "It ran, but this device does not tell how much it holds.")
        ]
    if (over_bytes := total.measured_bytes - total.planned_bytes) > 0:
        fix = "Leave that much more free. Unless another program took it meanwhile, please report this."
        return [Finding("over_plan", "error", f"It took {format_size(over_bytes)} more than planned.", fix)]
    return []


def _show(found: Verification, faults: list[Finding], screen: Screen) -> None:
    verdict = "The worst case " + ("did not confirm the plan" if faults else "stayed inside the plan")
    screen.say("\n", screen.mark(faults[0].severity if faults else "ok"), (f" {verdict}", "bold"))
    for device, place in found.places.items():
        _show_place(place, place_name(device) * (len(found.places) > 1), screen)
    if found.tokens_per_second:
        screen.say(f"  A short reply decoded at {found.tokens_per_second:,.1f} tokens/s.")
    screen.findings(faults)


def _show_place(found: MeasuredPlace, name: str, screen: Screen) -> None:
    rows = [[(title, "dim") for title in (name, "Planned", "Measured", "Unused")]]
    for line in (*(each for each in found.parts if each.planned_bytes), found.total):
        cells = [line.part.replace("Cache", "KV cache"), format_size(line.planned_bytes), "", ""]
        if line.measured_bytes is not None:
            unused = line.planned_bytes - line.measured_bytes
            cells[2:] = (
                format_size(line.measured_bytes),
                "-" * (unused < 0) + f"{abs(unused) / 2**20:,.1f} MiB",
            )
        rows.append([(cell, "bold" if line is found.total else "") for cell in cells])
    screen.draw(grid("lrrr", rows))
