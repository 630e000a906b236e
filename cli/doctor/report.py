"""The report that `--json` prints, and the exit code. Keys may be added, but never removed."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import typer

from ...engine.diagnosis.examination import Finding
from ...engine.errors import Error
from ...engine.hardware.device import Device, find_host
from ...engine.models.model import Model

Report = dict[str, Any]


def report(device: Device | None, findings: Iterable[Finding], **sections: object) -> Report:
    return {
        "schema": 1,
        "device": picked(device or find_host(), "kind name total_bytes free_bytes label"),
        **dict.fromkeys(("model", "fits", "plan", "recommended")),
        **sections,
        "findings": [asdict(finding) for finding in findings],
    }


def picked(source: object, names: str) -> Report:
    return {name: getattr(source, name) for name in names.split()}


def model_section(model: Model) -> Report:
    return {
        "name": model.checkpoint.name,
        "parameters": model.parameters,
        "task": model.task,
        **picked(model.spec, "architecture max_model_len"),
    }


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
