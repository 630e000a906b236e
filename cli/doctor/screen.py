"""Terminal output that all of the doctor's reports share."""

from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ...engine.diagnosis.examination import Finding
from ...engine.hardware.device import Device
from ...engine.models.model import Model
from ...engine.models.tasks import DOES
from ...engine.units import format_size
from ..terminal import LABELS, console, styled

WIDTH = 100
# state: (glyph, the same in ASCII, style)
_MARKS = {
    "ok": ("✓", "+", "bold green"),
    "info": ("·", "-", "dim"),
    "warning": ("!", "!", "bold yellow"),
    "error": ("✗", "x", "bold red"),
}


class Screen:
    """Prints a report. In a pipe, sentences are not wrapped, but bars and tables keep to a width."""

    def __init__(self) -> None:
        self._out: Console = console()
        self.ascii_only = self._out.options.ascii_only
        self.width = min(WIDTH, self._out.width)

    def say(self, *parts: str | tuple[str, str]) -> None:
        self._out.print(styled(*parts), width=WIDTH if self._out.is_terminal else None)

    def draw(self, picture: RenderableType) -> None:
        for line in self._out.render_lines(picture, self._out.options.update_width(self.width)):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            text.rstrip()
            self._out.print(text, soft_wrap=True)

    def command(self, title: str, command: str) -> None:
        """Prints a command without wrapping it, so that it can be copied as one line."""
        self.say("\n", title)
        self.line("  ", (command, "bold cyan"))

    def line(self, *parts: str | tuple[str, str]) -> None:
        self._out.print(styled(*parts), soft_wrap=True)

    def mark(self, state: str) -> tuple[str, str]:
        glyph, plain, style = _MARKS[state]
        return plain if self.ascii_only else glyph, style

    def findings(self, findings: Iterable[Finding]) -> None:
        for found in findings:
            self.say("\n", LABELS[found.severity], found.message, (f" {found.fix}" * bool(found.fix), "dim"))

    def subject(self, model: Model, device: Device) -> None:
        count = model.parameters
        size = f"{count / 1e9:.1f}B" if count >= 9.995e8 else f"{count / 1e6:.{0 if count >= 1e7 else 2}f}M"
        limit = f"up to {model.spec.max_model_len:,} tokens"
        self.say((f"  {model.spec.architecture}, {size} parameters, {limit}", "dim"))
        if pooling := model.spec.pooling:
            how = {"first": "its first token", "mean": "the mean of its tokens", "last": "its last token"}
            made = f": {model.spec.hidden_size:,} numbers for a text, from {how[pooling.mode]}"
            self.say((f"  It {DOES[model.task]}{made * (not pooling.labels)}", "dim"))
        elif model.task == "transcribe":
            self.say((f"  It {DOES[model.task]}, 30 seconds at a time, through transformers", "dim"))
        self.say((f"  on {described(device)}", "dim"))


def described(device: Device) -> str:
    total = format_size(device.total_bytes)
    if device.absent:
        return f"{device.name}, with {total} usable"
    label = device.label.replace("cpu", "CPU")
    return f"{device.name} ({label}), {format_size(device.free_bytes)} free of {total}"


def rate_text(tokens_a_second: float) -> str:
    return f"{tokens_a_second:,.{0 if tokens_a_second >= 9.95 else 1}f}"


def grid(alignments: str, rows: Iterable[Iterable[str | tuple[str, str] | Text]]) -> Table:
    """A table with a column for each letter: `l` aligns left, `r` right, and `w` wraps."""
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for letter in alignments:
        table.add_column(justify="right" if letter == "r" else "left", no_wrap=letter != "w", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else styled(cell) for cell in row))
    return table
