"""What `--json` prints. Keys may be added, and never removed."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from ...engine.diagnosis.examination import Finding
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
        **picked(model.spec, "architecture max_model_len"),
    }
