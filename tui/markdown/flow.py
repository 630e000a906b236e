"""Markdown into rows as it arrives, at a cost that does not depend on how much came before.

Markdown libraries lay out a block at a time, so a long paragraph, list or code block costs more with every
token. Here a row is final once its line, or its piece of a long line, has ended. That takes one liberty with
CommonMark, usual in chats: a line's end always ends the row.
"""

import re
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style

from ..text import one_line, printable
from .spans import Palette, Spans, highlight, inline, width_of, wrap
from .tables import Table, is_rule, table_rows

_PIECE, _LONGEST_PIECE = 200, 1000  # in characters
_MEASURED_TABLE_LINES = 16

_QUOTES = re.compile(r"(?: {0,3}> ?)*")
_ITEM = re.compile(r"([-*+]|\d{1,9}[.)]) +(\[[ xX]\] )?")
_FENCE = re.compile(r"(`{3,}(?=[^`]*$)|~{3,}) *(.*)")
_HEADING = re.compile(r"(#{1,6}) +")
_RULE = re.compile(r"([-*_=])(?: *\1){2,} *")


class Row(NamedTuple):
    spans: Spans = ()
    kind: str = ""  # fence (which opens a code block), code, or what a click on it does
    source: str = ""  # the code that starts in this row
    goes_on: bool = False  # it was wrapped


@dataclass(frozen=True)
class _OpenLine:
    """A line of the source that has begun, and not yet ended."""

    lead: Spans  # the prefix of its next row, such as a bullet
    indent: Spans  # the prefix of its later rows
    style: Style
    is_markdown: bool
    unwrapped: Spans = ()


@dataclass(frozen=True)
class _Fence:
    marker: str
    language: str
    quotes: int
    column: int
    indent: Spans
    before: str = ""  # for `highlight`


class Flow:
    """Apart from `rows`, its state is immutable, so `tail` can lay out the end on a shallow copy."""

    def __init__(self, width: int, palette: Palette, style: Style, *, markdown: bool) -> None:
        self.rows: list[Row] = []
        self._width, self._palette, self._style, self._markdown = max(width, 12), palette, style, markdown
        self._pending = self._source = ""
        self._line: _OpenLine | None = None
        self._fence: _Fence | None = None
        self._table: Table | None = None
        self._items: tuple[tuple[int, int], ...] = ()  # open list items: a marker's column, and the indent
        self._begun = self._gap = False

    def feed(self, text: str) -> None:
        pending, start = self._pending + printable(text), 0
        while end := self._piece_end(pending, start):
            self._take(pending[start:end])
            start = end
        self._pending = pending[start:]

    def tail(self) -> list[Row]:
        """The rows after `rows`, as they would be if nothing more came."""
        preview = copy(self)
        preview.rows = []
        closing = preview._fence and not preview._line and not preview._pending.strip("`~ ")
        if (preview._pending or preview._line) and not closing:
            preview._take(preview._pending + "\n")
        preview._end_table()
        preview._end_fence()
        return preview.rows

    def _piece_end(self, text: str, start: int) -> int | None:
        """A long line is cut at a space outside any emphasis, code or link."""
        line_end = text.find("\n", start, start + _LONGEST_PIECE) + 1
        limit = line_end or min(len(text), start + _LONGEST_PIECE)
        if not (self._fence or text.startswith("|", start)):
            cut = start + _PIECE
            while cut := text.find(" ", cut, limit) + 1:
                if _is_balanced(text[start:cut]):
                    return cut
        return line_end or (limit if limit == start + _LONGEST_PIECE else None)

    def _take(self, piece: str) -> None:
        text, ends = piece.removesuffix("\n"), piece.endswith("\n")
        if self._line is None:
            begin_prose = self._begin_markdown if self._markdown else self._begin
            begin = self._begin_code if self._fence else begin_prose
            if (rest := begin(text, ends)) is None:
                return
            text = rest
        assert self._line
        line, palette = self._line, self._palette
        if fence := self._fence:
            self._source += text + "\n" * ends
            spans, before = highlight(text.expandtabs(4), fence.language, fence.before, palette)
            self._fence = replace(fence, before=before)
        elif line.is_markdown:
            spans = inline(text.expandtabs(4), line.style, palette)
        else:
            spans = (Segment(text.expandtabs(4), line.style),)
        *whole, last = wrap(line.unwrapped + spans, self._width - width_of(line.indent) - bool(fence))
        for spans in whole:
            self._add(line.lead, spans, goes_on=True)
            line = replace(line, lead=line.indent)
        if ends:
            self._add(line.lead, last)
        self._line = None if ends else replace(line, unwrapped=last)

    def _add(self, lead: Spans, spans: Spans, *, kind: str = "", goes_on: bool = False) -> None:
        self.rows += [Row()] * (self._gap and self._begun)
        self._begun, self._gap = True, False
        if self._fence:
            padding = Segment(" " * (self._width - width_of(lead + spans)), self._palette.code)
            self.rows.append(Row((*lead, *spans, padding), kind or "code", self._source, goes_on))
            self._source = ""
        else:
            self.rows.append(Row(lead + spans, kind, goes_on=goes_on))

    # Each of these opens `_line` and returns its text, or deals with the whole line and returns None.

    def _begin(self, text: str, ends: bool) -> str | None:
        if ends and not text.strip():
            self._gap = True
            return None
        self._line = _OpenLine((), (), self._style, is_markdown=False)
        return text

    def _begin_code(self, text: str, ends: bool) -> str | None:
        fence = self._fence
        assert fence
        text = re.sub(rf"^(?: {{0,3}}> ?){{0,{fence.quotes}}} {{0,{fence.column}}}", "", text)
        if ends and re.fullmatch(rf" {{0,3}}{fence.marker}+ *", text):
            self._end_fence()
            return None
        indent = (*fence.indent, Segment(" ", self._palette.code))
        self._line = _OpenLine(indent, indent, self._palette.code, is_markdown=False)
        return text

    def _begin_markdown(self, text: str, ends: bool) -> str | None:
        if ends and text.lstrip().startswith("|"):
            self._extend_table(text.strip().expandtabs(1))
            return None
        self._end_table()
        palette, style = self._palette, self._style
        quoted = _QUOTES.match(text)[0]  # type: ignore[index]
        bars = (Segment("▎ " * min(quoted.count(">"), self._width // 8), palette.muted),) * bool(quoted)
        text = text[len(quoted) :].expandtabs(4)
        column, text = len(text) - len(text.lstrip(" ")), text.lstrip(" ")
        if ends and not text:
            self._gap = self._gap or not bars
            if bars:
                self._add(bars, ())
            return None
        self._items = tuple(item for item in self._items if item[0] < column)
        outer, depth = self._items[-1] if self._items else (-2, 0)
        lead = indent = (*bars, Segment(" " * depth))
        if ends and _RULE.fullmatch(text):
            self._add(lead, (Segment("─" * (self._width - width_of(lead)), palette.muted),))
            return None
        if item := _ITEM.match(text):
            marker = item[1] if item[1][0].isdigit() else "•◦"[len(self._items) % 2]
            marker += {None: " ", "[ ] ": " ☐ "}.get(item[2], " ☑ ")
            depth = min(depth + len(marker), self._width // 2)
            self._items += ((column, depth),)
            lead, indent = (*lead, Segment(marker, palette.heading)), (*bars, Segment(" " * depth))
            column, text = column + item.end(), text[item.end() :]
            if width_of(lead) > width_of(indent):  # nested too deep for the width
                lead, text = indent, marker + text
        if ends and (fence := _FENCE.fullmatch(text)):
            self._gap = self._gap or not self._items
            self._fence = _Fence(fence[1], fence[2].partition(" ")[0], quoted.count(">"), column, indent)
            self._add_edge(lead, f" {one_line(fence[2], 40)} " * bool(fence[2]), " copy ", "fence")
            return None
        is_literal = not item and column - outer >= 6  # an indented code block
        if heading := not is_literal and _HEADING.match(text):
            style += palette.heading + Style(underline=len(heading[1]) == 1)
            text, self._gap = text[heading.end() :], True
        self._line = _OpenLine(lead, indent, style, is_markdown=not is_literal)
        return " " * (column - depth) * is_literal + text

    def _add_edge(self, lead: Spans, left: str, right: str, kind: str) -> None:
        """A code block is set off by its background, or where there is none by rules."""
        code, room = self._palette.code, self._width - width_of(lead)
        fill = " " if code.bgcolor and not code.bgcolor.is_default else "─"
        edge = left + fill * (room - cell_len(left + right)) + right
        self._add(lead, wrap((Segment(edge, code + self._palette.muted),), room)[0], kind=kind)

    def _end_fence(self) -> None:
        if self._fence:
            self._add_edge(self._fence.indent, "", "", "code")
            self._fence, self._gap = None, not self._items

    def _extend_table(self, line: str) -> None:
        table = self._table or Table()
        if len(table.lines) == 1 and not table.widths and not is_rule(line):
            self._end_table()
            table = Table()
        self._table = replace(table, lines=(*table.lines, line))
        if table.widths or len(self._table.lines) == _MEASURED_TABLE_LINES:
            self._table = self._add_table(self._table)  # later lines keep to these widths

    def _end_table(self) -> None:
        if self._table:
            self._add_table(self._table)
            self._table = None

    def _add_table(self, table: Table) -> Table:
        rows, table = table_rows(table, self._width, self._style, self._palette)
        for spans in rows:
            self._add((), spans)
        return table


def _is_balanced(text: str) -> bool:
    stars = len(re.findall(r"\*(?=\S)|(?<=\S)\*", text))
    pairs = (stars, text.count("`"), text.count("**"), text.count("~~"))
    return not any(count % 2 for count in pairs) and text.count("[") <= text.count("]")


def code_blocks(rows: list[Row]) -> list[str]:
    blocks: list[str] = []
    for row in rows:
        if row.kind == "fence":
            blocks.append("")
        elif row.kind == "code" and blocks:
            blocks[-1] += row.source
    return [block.removesuffix("\n") for block in blocks]


def selected_text(rows: list[Row], start: int, end: int | None) -> str:
    """From a column of the first row to one of the last. What was wrapped is one line again."""
    text, wrapped = "", False
    for at, row in enumerate(rows):
        line = "".join(span.text for span in row.spans)[: end if at == len(rows) - 1 else None]
        line = line[max(start * (at == 0), row.kind == "code") :]
        line = line.lstrip(" ▎") if wrapped else line
        wrapped = row.goes_on
        if row.kind != "fence":
            text += line.rstrip(" ") + (" " * line.endswith(" ") if wrapped else "\n")
    return text.rstrip()
