"""The transcript: one widget that lays out and draws only the visible messages.

A widget per message, or Textual's own scrolling, would need every message's height after each change. Here a
position is a message and a row within it, and the end is found by walking back from the last row.
"""

from dataclasses import dataclass, fields
from functools import partial
from itertools import accumulate, pairwise
from typing import ClassVar, NamedTuple

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.geometry import Offset, Region
from textual.message import Message as Event
from textual.selection import Selection
from textual.strip import Strip
from textual.widget import Widget

from ..conversation import unseen_count
from ..entry import Entry
from ..history.records import Message, Record
from ..markdown.flow import Row, code_blocks, selected_text
from ..markdown.spans import Palette, between

_GUTTER = 2
_WIDEST_TEXT = 120
_WHEEL_ROWS = 3
_ROWS_AN_ENTRY = 1 << 24  # a selection's y is entry * this + row
_DIM = Style(dim=True)


class Place(NamedTuple):
    entry: int
    row: int


class _ScreenLine(NamedTuple):
    """Everything that determines one line of the screen, so it can be the key of a cache."""

    row: Row = Row()
    gutter: Segment = Segment(" ")
    is_dim: bool = False
    selected: tuple[int, int] | None = None
    bar: str = " "


class Transcript(Widget):
    COMPONENT_CLASSES: ClassVar[set[str]] = {f"transcript--{field.name}" for field in fields(Palette)}

    @dataclass
    class VersionWanted(Event):
        message: Message

    @dataclass
    class CodeChosen(Event):
        code: str

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.marked: Entry | None = None
        self._top: Place | None = None  # None follows the end
        self._offsets = [0]
        self._places: list[Place] = []
        self._lines: list[_ScreenLine] = []
        self._strips: dict[_ScreenLine, Strip] = {}
        self._palette: Palette | None = None

    def show(self, record: Record, *, live: Message | None = None) -> None:
        """Call after any change except a reply's growth. The view stays put if messages were appended."""
        known, branch, children = {e.message: e for e in self.entries}, record.branch(), record.children()
        entries, unseen = [known.get(message) or Entry(message) for message in branch], unseen_count(branch)
        for at, entry in enumerate(entries):
            versions = children[entry.message.parent]
            entry.version = (versions.index(entry.message) + 1, len(versions))
            entry.is_unseen, entry.is_first_seen = at < unseen, 0 < at == unseen
            entry.is_live = entry.message is live
        if entries[: len(self.entries)] != self.entries:
            self._top = self.marked = None
            self.screen.clear_selection()
        self.entries, self._offsets = entries, [0, *accumulate(entry.size for entry in entries)]
        self.redraw()

    def follow(self) -> None:
        self._top = self.marked = None
        self.redraw()

    def scroll_rows(self, count: int) -> None:
        if self.entries:
            top = self._moved(self._top or self._last_top(), count)
            self._top = top if top < self._last_top() else None
            self.redraw()

    def scroll_pages(self, count: int) -> None:
        self.scroll_rows(count * max(1, self.size.height - 2))

    def reveal(self, entry: int) -> None:
        if self.entries:
            self._top = Place(entry, 0)
            self.scroll_rows(0)

    def mark(self, at: int) -> None:
        """Marks the message that commands act on. An index past the end clears the mark."""
        if at >= len(self.entries):
            self.follow()
        elif self.entries:
            self.marked = self.entries[at := max(0, at)]
            self.redraw() if Place(at, 0) in self._places else self.reveal(at)

    def move_mark(self, step: int) -> None:
        self.mark((self.entries.index(self.marked) if self.marked else len(self.entries)) + step)

    def code_blocks(self, entry: Entry) -> list[str]:
        self._height(self.entries.index(entry))
        return code_blocks(entry.rows())

    def redraw(self) -> None:
        """Repaints from the first line that has changed to the last."""
        before, self._lines = self._lines, self._visible_lines()
        if len(before) != len(self._lines):
            self.refresh()
        elif changed := [y for y, line in enumerate(self._lines) if line != before[y]]:
            self.refresh(Region(0, changed[0], self.size.width, changed[-1] + 1 - changed[0]))

    @property
    def palette(self) -> Palette:
        if self._palette is None:
            names = (field.name for field in fields(Palette))
            self._palette = Palette(**{name: self._own_style(name) for name in names})
        return self._palette

    def _own_style(self, name: str) -> Style:
        """A component's style, with its background dropped if it is the widget's own."""
        style = self.get_component_rich_style(f"transcript--{name}")
        background = None if style.bgcolor == self.rich_style.bgcolor else style.bgcolor
        return style.without_color + Style.from_color(style.color, background)

    def _height(self, entry: int) -> int:
        return self.entries[entry].lay_out(min(self.size.width - _GUTTER - 2, _WIDEST_TEXT), self.palette)

    def _moved(self, place: Place, rows: int) -> Place:
        entry, row = place.entry, min(place.row, self._height(place.entry)) + rows
        while row < 0 < entry:
            entry -= 1
            row += self._height(entry)
        while entry + 1 < len(self.entries) and row >= (height := self._height(entry)):
            entry, row = entry + 1, row - height
        return Place(entry, max(0, row))

    def _last_top(self) -> Place:
        last = len(self.entries) - 1
        return self._moved(Place(last, self._height(last) - 1), -self.size.height)

    def _visible_lines(self) -> list[_ScreenLine]:
        height, rows = self.size.height, list[Row]()
        self._places = []
        if self.entries and height:
            at, first = self._moved(self._top, 0) if self._top else self._last_top()
            while at < len(self.entries) and len(rows) < height:
                self._height(at)
                found = self.entries[at].rows(first, first + height - len(rows))
                self._places += [Place(at, first + offset) for offset in range(len(found))]
                rows, at, first = rows + found, at + 1, 0
        lines = [*map(partial(self._line, self.text_selection), self._places, rows, self._scroll_bar())]
        return lines + [_ScreenLine()] * (height - len(lines))

    def _line(self, selection: Selection | None, place: Place, row: Row, bar: str) -> _ScreenLine:
        entry, palette = self.entries[place.entry], self.palette
        if row.kind == "outside":
            gutter = Segment(" ")
        elif entry is self.marked:
            gutter = Segment("▌", palette.warning)
        else:
            gutter = Segment("▎", palette.user) if entry.message.role == "user" else Segment(" ")
        selected = selection.get_span(place.entry * _ROWS_AN_ENTRY + place.row) if selection else None
        return _ScreenLine(row, gutter, entry.is_unseen, selected, bar)

    def _scroll_bar(self) -> str:
        """Shown only while scrolled up."""
        height = self.size.height
        if not (self._top and self._places):
            return " " * height
        total = self._offsets[-2] + self.entries[-1].size
        start, end = (
            (self._offsets[at] + self.entries[at].size * row / self._height(at)) / total * height
            for at, row in (self._places[0], self._places[-1])
        )
        length = max(1, round(end - start))
        return ("│" * min(int(start), height - length) + "┃" * length).ljust(height, "│")

    def render_lines(self, crop: Region) -> list[Strip]:
        if len(self._lines) != self.size.height:
            self._lines = self._visible_lines()
        self._strips = {line: self._strips.get(line) or self._strip(line) for line in self._lines}
        strips = [self._strips[line] for line in self._lines[crop.y : crop.bottom]]
        return strips if crop.width == self.size.width else [s.crop(crop.x, crop.right) for s in strips]

    def _strip(self, line: _ScreenLine) -> Strip:
        spans, base = list(line.row.spans), self.rich_style
        if line.selected:
            start, end = (max(0, x - _GUTTER) if x >= 0 else 1 << 30 for x in line.selected)
            parts = [between(spans, *part) for part in pairwise((0, start, end, 1 << 30))]
            spans = [*parts[0], *Segment.apply_style(parts[1], post_style=Style(reverse=True)), *parts[2]]
        text = Segment.adjust_line_length([line.gutter, Segment(" "), *spans], self.size.width - 1)
        text.append(Segment(line.bar, self.palette.muted))
        segments = Segment.apply_style(text, base, _DIM if line.is_dim else None)
        strip = Strip([segment for segment in segments if segment.text], self.size.width)
        for line_filter in self.get_line_filters():
            strip = strip.apply_filter(line_filter, self.background_colors[1])
        return strip

    def render_line(self, y: int) -> Strip:
        """Textual calls this only to find the character under the pointer."""
        if not self._places:
            return Strip.blank(self.size.width)
        entry, row = self._places[y := min(y, len(self._places) - 1)]
        return self._strip(self._lines[y]).apply_offsets(0, entry * _ROWS_AN_ENTRY + row)

    def get_selection(self, selection: Selection) -> tuple[str, str] | None:
        start = selection.start or Offset(0, 0)
        end = selection.end or Offset(1 << 30, len(self.entries) * _ROWS_AN_ENTRY - 1)
        rows: list[Row] = []
        for at in range(start.y // _ROWS_AN_ENTRY, min(len(self.entries), end.y // _ROWS_AN_ENTRY + 1)):
            self._height(at)
            rows += self.entries[at].rows(start.y - at * _ROWS_AN_ENTRY, end.y + 1 - at * _ROWS_AN_ENTRY)
        return selected_text(rows, max(0, start.x - _GUTTER), max(0, end.x - _GUTTER)), "\n"

    def selection_updated(self, selection: Selection | None) -> None:
        self.redraw()

    def on_mount(self) -> None:
        self.auto_links = False
        self.app.theme_changed_signal.subscribe(self, lambda _: self.call_after_refresh(self._restyle))

    def _restyle(self) -> None:
        self._palette = None
        self.on_resize()

    def on_resize(self) -> None:
        self._strips, self._lines = {}, []
        self.scroll_rows(0) if self._top else self.redraw()

    def on_mouse_scroll_up(self) -> None:
        self.scroll_rows(-_WHEEL_ROWS)

    def on_mouse_scroll_down(self) -> None:
        self.scroll_rows(_WHEEL_ROWS)

    def on_click(self, event: events.Click) -> None:
        event.prevent_default()  # a double click would select every message
        if event.y >= len(self._places) or self.text_selection:
            return
        place, kind = self._places[event.y], self._lines[event.y].row.kind
        entry = self.entries[place.entry]
        if event.x == self.size.width - 1 and self._top:
            self.reveal(len(self.entries) * event.y // self.size.height)
        elif kind == "reasoning":
            entry.shows_reasoning = not entry.shows_reasoning
            self.redraw()
        elif kind == "version":
            self.post_message(self.VersionWanted(entry.message))
        elif kind == "fence":
            self.post_message(self.CodeChosen(code_blocks(entry.rows(place.row))[0]))
