"""One message laid out as rows of the transcript. Rows are made lazily, and then only appended to."""

from rich.segment import Segment
from rich.style import Style

from ..engine.units import format_size
from .history.records import Attached, AttachedPicture, Message
from .markdown.flow import Flow, Row
from .markdown.spans import Palette, wrap
from .text import counted, one_line

_BOUNDARY = "The context is full: the model no longer sees what is above"


class _Growing:
    """The rows of a text that only gets longer."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self._fed, self._tail = flow, 0, list[Row]()

    def parts(self, text: str) -> list[list[Row]]:
        if len(text) > self._fed:
            self._flow.feed(text[self._fed :])
            self._fed, self._tail = len(text), self._flow.tail()
        return [self._flow.rows, self._tail]


class Entry:
    def __init__(self, message: Message) -> None:
        self.message = message
        self.version = (1, 1)
        self.is_unseen = self.is_first_seen = self.is_live = self.shows_reasoning = False
        self._look: tuple[int, Palette] | None = None
        self._state: object = None
        self._parts: list[list[Row]] = []

    @property
    def size(self) -> int:
        """Characters, plus an allowance for the heading. It places the scroll bar without any layout."""
        return len(self.message.text) + 150

    def lay_out(self, width: int, palette: Palette) -> int:
        """Returns its height."""
        message = self.message
        if self._look != (width, palette):
            self._look, self._state = (width, palette), None
            self._text = _Growing(Flow(width, palette, palette.text, markdown=message.role == "assistant"))
            self._thought = _Growing(Flow(width, palette, palette.muted + Style(italic=True), markdown=False))
        flags = (self.version, self.is_unseen, self.is_first_seen, self.is_live, self.shows_reasoning)
        if self._state != (state := (len(message.text), len(message.reasoning), message.ending, flags)):
            self._state = state
            self._parts = [
                self._opening(width, palette),
                *(self._thought.parts(message.reasoning) if self.shows_reasoning else ()),
                [Row()] * bool(self.shows_reasoning and message.reasoning and message.text),
                *self._text.parts(message.text),
                self._closing(width, palette),
            ]
        return sum(map(len, self._parts))

    def rows(self, start: int = 0, end: int = 1 << 60) -> list[Row]:
        found: list[Row] = []
        for part in self._parts:
            found += part[max(0, start) : max(0, end)]
            start, end = start - len(part), end - len(part)
        return found

    def _opening(self, width: int, palette: Palette) -> list[Row]:
        message, rows = self.message, []
        if self.is_first_seen:
            rule = Segment(f" {_BOUNDARY} ".center(width, "╌"), palette.warning)
            rows += [*(Row(spans, "outside") for spans in wrap((rule,), width)), Row(kind="outside")]
        if message.role == "user":
            title = [Segment("You", palette.user)]
        else:
            title = [Segment(short_name(message.model or "Model"), palette.model)]
        if self.version[1] > 1:
            title.append(Segment("  ‹ {} of {} ›".format(*self.version), palette.muted))
        if self.is_unseen:
            title.append(Segment("  out of view", palette.warning))
        rows.append(Row(tuple(title), "version" * (self.version[1] > 1)))
        for attachment in message.attachments:
            name = Segment(f"+ {one_line(attachment.name)}", palette.literal)
            rows += map(Row, wrap((name, Segment(f"  {_facts(attachment)}", palette.muted)), width))
        if message.reasoning:
            label = "Thinking…" if self.is_live and not message.text else "Reasoning"
            fold = f"{'▸▾'[self.shows_reasoning]} {label}  {counted(len(message.reasoning), 'character')}"
            rows.append(Row((Segment(fold, palette.muted),), "reasoning"))
        return rows

    def _closing(self, width: int, palette: Palette) -> list[Row]:
        message, remark = self.message, self.message.remark.replace("--max-tokens", "its limit of tokens")
        is_empty = message.role == "assistant" and not (message.text or message.reasoning)
        if self.is_live:
            remark = "…" * is_empty
        elif is_empty:
            remark = remark or "The reply was empty."
        style = palette.muted if self.is_live or message.ending == "stopped" else palette.warning
        return [*map(Row, wrap((Segment(remark, style),), width) if remark else ()), Row(kind="outside")]


def _facts(attachment: Attached) -> str:
    if isinstance(attachment, AttachedPicture):
        return f"picture, {format_size(len(attachment.content))}"
    return (
        f"{counted(len(attachment.text.splitlines()), 'line')}, {format_size(len(attachment.text.encode()))}"
    )


def short_name(model: str) -> str:
    return one_line(model.rstrip("/").rpartition("/")[2] or model, 60)
