"""The rows of the one table, and where they go as they are found."""

import json
import sys
import threading
from pathlib import Path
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


class Results:
    """Takes rows from any thread. Each is shown at once, and added to a file if there is a `folder`."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self.rows, self._lock = folder, list[Row](), threading.Lock()
        if folder:
            folder.mkdir(parents=True, exist_ok=True)

    def add(self, *rows: Row) -> None:
        with self._lock:
            for row in rows:
                self.rows.append(row)
                print(" | ".join(filter(None, row)), file=sys.stderr, flush=True)
                if self.folder:
                    with open(self.folder / "results.jsonl", "a") as file:
                        print(json.dumps(row._asdict()), file=file)
