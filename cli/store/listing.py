"""`llm models`."""

import json
from dataclasses import asdict

from rich.cells import cell_len

from ...engine.diagnosis.inventory import StoredModel, inventory
from ...engine.server_notes import loaded_models
from ...engine.units import format_size
from ...tui.text import printable
from ..terminal import console, note, styled

_TITLES = ("Model", "Size", "Format", "Store", "Task", "Fits up to", "Loaded")
_ALIGNED_RIGHT = ("Size", "Fits up to")


def list_models(as_json: bool) -> None:
    models, loaded = [*inventory()], {name.lower() for name in loaded_models()}
    if as_json:
        entries = [asdict(each) | {"loaded": each.name.lower() in loaded} for each in models]
        print(json.dumps({"schema": 1, "models": entries}, indent=2))
    elif models:
        _show([_row(each, each.name.lower() in loaded) for each in models])
        if unfit := [each.name for each in models if not each.longest_model_len]:
            note(("\nFor the reason that a model does not run, use ", "dim"), f"llm doctor {unfit[0]}")
    else:
        note("No model has been downloaded yet. `llm doctor` suggests some, and `llm pull MODEL` gets one.")


def _row(model: StoredModel, loaded: bool) -> list[str]:
    fit = f"{model.longest_model_len:,}" if model.longest_model_len else "does not fit"
    return [
        printable(model.name),
        format_size(model.size_bytes),
        f"{model.format} {model.precision or ''}".strip(),
        model.store,
        model.task or "-",
        "cannot run" if model.obstacle else fit,
        "yes" * loaded,
    ]


def _show(rows: list[list[str]]) -> None:
    """A name is never broken, since it is there to be copied. If lines would wrap, it gets its own."""
    out, widths = console(), [max(map(cell_len, column)) for column in zip(_TITLES, *rows, strict=True)]
    is_narrow = out.is_terminal and sum(widths) + 2 * len(widths) - 2 > out.width
    for row in (_TITLES, *rows):
        name, *facts = (
            gap + cell if title in _ALIGNED_RIGHT else cell + gap
            for title, cell, width in zip(_TITLES, row, widths, strict=True)
            for gap in [" " * (width - cell_len(cell))]
        )
        lead = f"{name.rstrip()}\n" if is_narrow else name
        styles = ("dim", "dim") if row is _TITLES else ("bold", "")
        out.print(styled((lead, styles[0]), (f"  {'  '.join(facts)}".rstrip(), styles[1])), soft_wrap=True)
