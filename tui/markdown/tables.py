"""Markdown's tables, whose later lines can follow without moving the earlier ones."""

import re
from dataclasses import dataclass
from itertools import zip_longest

from rich.segment import Segment
from rich.style import Style

from .spans import Palette, Spans, between, inline, width_of, wrap

_GAP = " │ "
_NARROWEST = 3


@dataclass(frozen=True)
class Table:
    lines: tuple[str, ...] = ()  # not yet laid out
    widths: tuple[int, ...] = ()
    rules: tuple[str, ...] = ()  # such as --:, which aligns a column to the right


def is_rule(line: str) -> bool:
    return all(re.fullmatch(":?-+:?", cell) for cell in _cells(line))


def _cells(line: str, most: int = 0) -> list[str]:
    """Splits a line into at most `most` cells. Any surplus stays in the last."""
    inner = re.sub(r"^\||(?<!\\)\|$", "", line)
    cells = [inner] if most == 1 else re.split(r"(?<!\\)\|", inner, maxsplit=max(0, most - 1))
    return [cell.strip().replace(r"\|", "|") for cell in cells]


def table_rows(table: Table, width: int, style: Style, palette: Palette) -> tuple[list[Spans], Table]:
    """Returns rows, and the table for later lines to join. An invalid or too wide one becomes text."""
    lines, widths, rules = list(table.lines), list(table.widths), table.rules
    if not widths:
        rules = tuple(_cells(lines[1])) if len(lines) > 1 and is_rule(lines[1]) else ()
        if not rules or len(rules) * (_NARROWEST + len(_GAP)) > width:
            return [row for line in lines for row in wrap(inline(line, style, palette), width)], Table()
        del lines[1]
    styles = [style + palette.heading if at == 0 and not widths else style for at in range(len(lines))]
    cells = [
        [inline(cell, look, palette) for cell in _cells(line, len(rules))]
        for line, look in zip(lines, styles, strict=True)
    ]
    if not widths:
        columns = zip_longest(*cells, [()] * len(rules), fillvalue=())
        widths = [max(_NARROWEST, *map(width_of, column)) for column in columns]
        for _ in range(sum(widths) + len(_GAP) * (len(widths) - 1) - width):
            widths[widths.index(max(widths))] -= 1
    rows = []
    for at, line in enumerate(cells):
        wrapped = map(wrap, [*line, *[()] * len(widths)], widths)
        rows += [_row(parts, widths, rules, palette) for parts in zip_longest(*wrapped, fillvalue=())]
        if at == 0 and not table.widths:
            rows.append((Segment("─┼─".join("─" * room for room in widths), palette.muted),))
    return rows, Table((), tuple(widths), rules)


def _row(cells: tuple[Spans, ...], widths: list[int], rules: tuple[str, ...], palette: Palette) -> Spans:
    spans: list[Segment] = []
    for cell, room, rule in zip(cells, widths, rules, strict=True):
        cell = between(cell, 0, len("".join(span.text for span in cell).rstrip(" ")))
        spare = room - width_of(cell)
        left = spare // (1 + rule.startswith(":")) if rule.endswith(":") else 0
        spans += [Segment(" " * left), *cell, Segment(" " * (spare - left)), Segment(_GAP, palette.muted)]
    return tuple(spans[:-1])
