"""The title bar and the status line. They fit themselves to the width, and update without a re-layout."""

from typing import Any

from textual.content import Content
from textual.widget import Widget

from ...engine.planning.advice.wording import place_name
from ...engine.planning.plan import Plan
from ...engine.units import format_size
from ..text import one_line

_GAUGE_CELLS = 10


def hints(keys: dict[str, str]) -> Content:
    parts = (Content.assemble((key, "bold"), (f" {what}", "dim")) for key, what in keys.items())
    return Content("   ").join(parts)


class _Bar(Widget):
    ALLOW_SELECT = False
    _choices: tuple[tuple[Content, Content], ...] = ((Content(), Content()),)

    def _set(self, *choices: tuple[Content, Content]) -> None:
        """Each choice is a left and a right part. The first that fits the width is shown."""
        if repr(choices) != repr(self._choices):
            self._choices = choices
            self.refresh()

    def render(self) -> Content:
        width = self.size.width
        fitting = (pair for pair in self._choices if pair[0].cell_length + pair[1].cell_length + 2 <= width)
        left, right = next(fitting, self._choices[-1])
        return left.truncate(max(1, width - right.cell_length - 2), ellipsis=True, pad=True) + "  " + right


class TitleBar(_Bar):
    def show(self, title: str, model: str, *, is_saved: bool) -> None:
        unsaved = Content.styled("not saved  " * (not is_saved), "$text-warning")
        self._set((Content.styled(one_line(title), "bold"), unsaved + Content.styled(model, "dim")))


def _used(used_bytes: int, planned_bytes: int) -> Content:
    used = (format_size(used_bytes), "$text-warning" if used_bytes > planned_bytes else "")
    return Content.assemble(used, (f"/{format_size(planned_bytes)}", "dim"))


class StatusLine(_Bar):
    def say(self, text: str) -> None:
        self._set((Content.styled(text, "dim"), Content()))

    def show(self, figures: dict[str, Any], plan: Plan, used_bytes: dict[str, int]) -> None:
        """`figures` are the details of the last reply. `used_bytes` is by device."""
        context_tokens = plan.max_model_len
        tokens = figures.get("prompt_tokens", 0) + figures.get("reply_tokens", 0)
        colour = "$text-warning" if tokens > 0.8 * context_tokens else "$text-primary"
        filled = min(_GAUGE_CELLS, -(-tokens * _GAUGE_CELLS // context_tokens))
        gauge = Content.assemble(("━" * filled, colour), ("─" * (_GAUGE_CELLS - filled) + " ", "dim"))
        rate = f"{figures['tokens_per_second']:.1f}" if "tokens_per_second" in figures else "–"
        wait = f"{figures['first_token_seconds']:.2f} s" if "first_token_seconds" in figures else "–"
        cached = f", {figures['cached_tokens']:,} cached" if figures.get("cached_tokens") else ""
        places = [_used(size, plan.bytes_on(device)) for device, size in used_bytes.items()]
        names = (Content.styled(f"{place_name(device)} ", "dim") for device in used_bytes)
        named = Content("  ").join(name + place for name, place in zip(names, places, strict=True))

        def line(context: Content, first: str, after: str, label: str | None) -> tuple[Content, Content]:
            left = Content.assemble(
                *(context, f"{tokens:,}", (f"/{context_tokens:,}  ", "dim")),
                *(rate, (f" tok/s  {first}", "dim"), wait, (after, "dim")),
            )
            if not places:
                return left, Content.styled("On a running server" if label else "", "dim")
            return left, named if label is None else Content.styled(label, "dim") + places[0]

        context = Content.styled("Context ", "dim")
        every_place = [line(context + gauge, "First token ", cached, None), line(Content(), "", "", None)]
        self._set(
            *every_place * bool(places[1:]),
            line(context + gauge, "First token ", cached, "Memory "),
            line(context, "First token ", "", "Memory "),
            line(context, "First ", "", "Mem "),
            line(Content(), "", "", ""),
        )
