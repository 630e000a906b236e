"""Which of its examinations the doctor was asked for."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from ...engine.diagnosis.examination import Finding, examine
from ...engine.errors import Error
from ...engine.hardware.device import Device
from ...engine.hardware.gpu_catalog import named_gpu, sized_gpu
from ...engine.settings import Settings
from .model import model_report, show_model
from .report import Report, report
from .screen import Screen


@contextmanager
def errors_as_json(as_json: bool) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if as_json:
            print(json.dumps(report(None, [Finding.of(error)]), indent=2))
        raise


def conclude(result: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    if any(found["severity"] == "error" for found in result["findings"]):
        raise typer.Exit(1)


def other_gpu(name: str | None, memory: str | None) -> Device | None:
    return named_gpu(name) if name is not None else sized_gpu(memory) if memory is not None else None


def look_at_model(settings: Settings, elsewhere: Device | None, screen: Screen | None) -> Report:
    found = examine(settings, elsewhere)
    if screen:
        show_model(found, screen)
    return model_report(found)
