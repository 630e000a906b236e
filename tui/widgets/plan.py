"""Widgets that show a plan as a memory bar, and the progress of loading the model."""

import time
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import Static

from ...engine.events import Progress
from ...engine.planning.advice.wording import holdings, place_name
from ...engine.planning.plan import Plan
from ...engine.planning.problem import Problem
from ...engine.units import format_size
from ..entry import short_name
from ..memory_bar import MemoryBar
from ..model_manager import Loading
from ..text import counted, one_line, printable

_BAR_CELLS = 24
_PULSE_CELLS = 6


class PlanView(Vertical):
    def compose(self) -> ComposeResult:
        yield Static(classes="headline")
        yield Static(classes="memory")

    def show(self, problem: Problem, plan: Plan) -> None:
        device = problem.device
        place = counted(plan.threads, "CPU thread") if device.kind == "cpu" else one_line(device.name)
        size, context = format_size(plan.total_bytes), f" for {plan.max_model_len:,} tokens of context"
        where = f", in {plan.quantization or plan.dtype} on {place}"
        headline = Content.assemble("About " * plan.estimated, (size, "bold"), context, (where, "dim"))
        self.query_one(".headline", Static).update(headline)
        self.query_one(".memory", Static).update(Group(*_bars(problem, plan)))
        self.display = True


def _bars(problem: Problem, plan: Plan) -> Iterator[RenderableType]:
    for each in plan.placements:
        if plan.capacity.stages:
            held = f"{format_size(each.total_bytes)} for {holdings(problem, plan, each.device)}"
            yield Text.assemble((place_name(each.device), "bold"), f": {held}")
        if each.device != "disk":
            yield MemoryBar(each, problem.devices[each.device], legend=True)


class LoadPanel(Vertical):
    """The plan and the progress of a load. It stays until the first message or Esc, so it can be read."""

    _plan: Plan | None = None

    def compose(self) -> ComposeResult:
        yield PlanView()
        yield Static(id="notices")
        yield Static(id="progress")

    def show(self, loading: Loading, *, is_ready: bool = False) -> None:
        self.display, self.border_title = True, Content(short_name(loading.choice.model))
        if loading.planned is None:
            self.query_one(PlanView).display = False
        elif loading.planned[1] is not self._plan:
            self._plan = loading.planned[1]
            self.query_one(PlanView).show(*loading.planned)
        notices = self.query_one("#notices", Static)
        told = printable("\n".join(f"{each.message} {each.fix}" for each in loading.notices))
        notices.display = bool(told)
        if notices.content != (content := Content(told)):
            notices.update(content)
        line = Content.styled("✓ Ready", "$text-success") if is_ready else _progress_line(loading.progress)
        self.query_one("#progress", Static).update(line, layout=False)


def _progress_line(progress: Progress) -> Content:
    if progress.total:
        start, length = 0, _BAR_CELLS * progress.done // progress.total
        detail = f"{format_size(progress.done)} of {format_size(progress.total)}"
    else:  # the total is unknown, so show a moving pulse
        span = _BAR_CELLS - _PULSE_CELLS
        start, length = abs(int(time.monotonic() * 12) % (2 * span) - span), _PULSE_CELLS
        detail = progress.detail
    return Content.assemble(
        ("─" * start, "dim"),
        ("━" * length, "$text-primary"),
        ("─" * (_BAR_CELLS - start - length), "dim"),
        f" {one_line(progress.stage, 29 if progress.total else 200)} ",
        (one_line(detail), "dim"),
    )
