"""A row of the one table."""

from typing import Literal, NamedTuple


class Row(NamedTuple):
    check: str
    result: str
    # A goal of speed or tightness can be missed. Only a wrong answer, a crash or an overrun fails.
    verdict: Literal["pass", "FAIL", "met", "missed", ""] = ""


def checked(check: str, result: str, holds: bool) -> Row:
    return Row(check, result, "pass" if holds else "FAIL")


def goal(check: str, result: str, holds: bool) -> Row:
    return Row(check, result, "met" if holds else "missed")


def table(rows: list[Row]) -> str:
    cells = [("Check", "Result", "Verdict"), *(tuple(cell.replace("|", "/") for cell in row) for row in rows)]
    widths = [min(72, max(map(len, column))) for column in zip(*cells, strict=True)]
    cells.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
