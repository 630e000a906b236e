"""A device's memory as one bar, drawn with Rich. Each part has its own glyph, so colour is optional."""

from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from ..engine.hardware.device import Device
from ..engine.planning.plan import Placement
from ..engine.units import format_size

# name: (glyph, the same in ASCII, style)
PARTS = {
    "Other programs": ("▚", "o", "bright_black"),
    "Weights": ("█", "#", "blue"),
    "KV cache": ("▓", "=", "green"),
    "Activations": ("▒", "+", "yellow"),
    "Runtime": ("░", "-", "magenta"),
    "Free": ("·", ".", "dim"),
}
_LIMIT_STYLE = "bold red"


def shares(sizes: list[int], cells: int) -> list[int]:
    """Divides `cells` in proportion to `sizes`. Every non-empty part gets at least one."""
    counts = [int(size > 0) for size in sizes]
    for _ in range(cells - sum(counts) if any(sizes) else 0):
        counts[max(range(len(sizes)), key=lambda at: sizes[at] * cells - counts[at] * sum(sizes))] += 1
    return counts


@dataclass(frozen=True)
class MemoryBar:
    """A second line marks what does not fit. With `legend`, a key follows."""

    placement: Placement
    device: Device
    legend: bool = False

    @property
    def sizes(self) -> dict[str, int]:
        plan, device = self.placement, self.device
        planned = (plan.weights_bytes, plan.kv_cache_bytes, plan.activation_bytes, plan.runtime_bytes)
        others, free = device.total_bytes - device.free_bytes, device.free_bytes - plan.total_bytes
        return dict(zip(PARTS, (max(0, others), *planned, max(0, free)), strict=True))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        sizes, cells = self.sizes, options.max_width
        bar = Text(no_wrap=True)
        for name, count in zip(sizes, shares([*sizes.values()], cells), strict=True):
            bar += key(name, options.ascii_only, count)
        yield bar
        if (over_bytes := self.placement.total_bytes - self.device.free_bytes) > 0:
            over = min(cells, max(1, round(cells * over_bytes / sum(sizes.values()))))
            marks, label = ("^" if options.ascii_only else "▔") * over, "past the end "
            line = label + marks if len(label) + over <= cells else marks[len(label) :] + f" {label}"[:-1]
            yield Text(line.rjust(cells), _LIMIT_STYLE, no_wrap=True)
        if self.legend:
            row = Text()
            for name in filter(sizes.get, sizes):  # Rich would wrap inside an entry, at any kind of space
                label = name.lower().replace("kv", "KV")
                entry = key(name, options.ascii_only) + f" {label} {format_size(sizes[name])}"
                if row and len(row) + 2 + len(entry) > cells:
                    yield row
                    row = Text()
                row += Text("  " * bool(row)) + entry
            yield row


def key(part: str, ascii_only: bool, count: int = 1) -> Text:
    glyph, plain, style = PARTS[part]
    return Text.assemble(((plain if ascii_only else glyph) * count, style))
