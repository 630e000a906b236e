"""Splits a log into overlapping pages, strips line prefixes, and maps a match back to its line."""

import re
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, compress, count, islice
from operator import methodcaller

from .decoding import BREAK, FOLD
from .phrases import squeezed

_MARGIN_ROWS = 64  # of the pages on either side, for a message that crosses over
_MOST_JOINED = 24
_USUAL_TERMINAL, _WIDEST_TERMINAL = 132, 320
_LEVEL = r"(?:DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL)"
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?+(?:Z|[+-]\d\d:?\d\d)?+"
_GGML_TIME = r"\d{1,6}+\.\d\d\.\d{3}\.\d{3}"
_SERVICE = r"[a-zA-Z][\w.-]{0,62}+ {1,40}+\|"
_PREFIXES = (
    rf"{_LEVEL}(?::| {{1,4}}\d\d-\d\d {_TIME}(?: \[?[\w./-]{{1,80}}+:\d{{1,6}}\])?+| (?=\d{{4}}-))",
    rf"{_LEVEL} \[[\w./-]{{1,80}}+:\d{{1,6}}\]",
    r"\((?:[^()\n]{1,160}? )?pid=[^()\n]{1,80}+\)",  # vLLM's and Ray's workers
    rf"\[(?:rank\d{{1,4}}\]:|{_LEVEL}(?:\|[^\]\n]{{1,80}}+)?\]|\d{{4}}-\d\d-\d\d[^\]\n]{{0,60}}+\]|pod/[^\]\n]{{1,200}}+\])",
    rf"\d{{4}}[-/]\d\d[-/]\d\d[T ]{_TIME}(?: std(?:out|err) [FP]|[ \t-]{{1,3}}{_LEVEL}\b| >>"
    r"| [\w.-]{1,64}+ [\w.@-]{1,64}+\[\d{1,8}\]:)?+",
    rf"time=\S{{1,40}}+ level={_LEVEL}(?: source=\S{{1,80}}+)?+",  # Ollama
    rf"(?:\[\d{{4,10}}\] )?{_GGML_TIME} [DIWE](?= )|\[\d{{4,10}}\]",  # llama.cpp, and its router's ports
    rf"[A-Z][a-z]{{2}} [ \d]\d {_TIME} \S{{1,64}}+ [^\s:]{{1,80}}+:",  # journald and syslog
    _SERVICE,  # docker compose
    r"[│|>]",  # a panel, an exception group, a quotation
)
# Every repeat is bounded or possessive, so the time is linear in the text.
_PREFIX = re.compile(rf"\n(?=.{{4}})(?: {{0,4}}+(?:{'|'.join(_PREFIXES)})){{1,8}}+ ?")
_FRAME = re.compile(r'\s{0,16}File "')
_FRAME_END = re.compile(r", line \d+, in \S+$")
# A row that begins like this is not the rest of the one above.
_OPENING = re.compile(
    r"\s\s|Traceback \(|[\w.]{0,120}(?:Error|Exception|Warning)(?::|$)|\w{1,60}_\w{1,60}: "
    r"|(?:/|[A-Z]:\\)\S{1,120}: |Aborted |\[[A-Z]{1,8}\]"
    r"|(?:CUDA|ROCm|HIP|rocBLAS) error|Killed|Segmentation|panic: |terminate called|\S{0,80}\$ "
    r"|main: |(?:srv|slot|cmn) {1,24}\w{1,60}: |[\w.-]{1,60}(?: [a-z]{1,20})?: error: "
)


@dataclass(frozen=True)
class Line:
    """A line of the log, as it was before any terminal wrapped it."""

    number: int
    prefix: str
    text: str
    rows: range

    @property
    def level(self) -> str:
        """`info`, `warning`, or else `error`, since tracebacks have none."""
        if re.search(r"ERROR \d\d-\d\d ", self.text):  # two lines have run together
            return "error"
        if letter := re.search(rf"{_GGML_TIME} ([DIWE])", self.prefix):
            return {"E": "error", "W": "warning"}.get(letter[1], "info")
        levels = re.findall(_LEVEL, self.prefix) or re.findall(rf"\b{_LEVEL}\b", self.text[:60])[:1]
        if re.search(r"Warning: |^W\d{4} |^\[W", self.text[:400]) or "".join(levels[-1:]).startswith("WARN"):
            return "warning"
        return "info" if levels[-1:] in (["INFO"], ["DEBUG"]) else "error"

    @property
    def service(self) -> str:
        """Which of docker compose's containers wrote it."""
        found = re.match(_SERVICE, self.prefix)
        return found[0].rstrip(" |") if found else ""


class Page:
    def __init__(self, rows: list[str], own: range, first_line: int) -> None:
        self.own, self._rows, self._first_line = own, rows, first_line
        self.at_an_end = own.start == 0 or own.stop == len(rows)
        self.whole_text = "\n" + "\n".join(rows)  # a new line, then a row, and so on
        self.text = _PREFIX.sub("\n", self.whole_text)
        self._squeezed_rows = squeezed(self.text).split(b"\n")[1:]
        self.squeezed = b"".join(self._squeezed_rows)

    @cached_property
    def bodies(self) -> list[str]:
        return self.text.split("\n")[1:]

    @cached_property
    def starts(self) -> list[int]:
        """The offset of each row in the squeezed text, and then that text's length."""
        return [0, *accumulate(map(len, self._squeezed_rows))]

    @cached_property
    def _text_starts(self) -> list[int]:
        return [0, *accumulate(map((1).__add__, map(len, self.bodies)))]

    @cached_property
    def _unended(self) -> list[int]:
        if BREAK not in self.text and FOLD not in self.text:
            return []
        return [*compress(count(), map(methodcaller("endswith", (BREAK, FOLD)), self._rows))]

    @cached_property
    def _wrap(self) -> tuple[int, bool]:
        """The width at which rows may have been wrapped, and whether that was in mid-word."""
        lengths = [*map(len, self._rows)]
        width = max(lengths)
        long = (row for row, length in enumerate(lengths[:-1]) if length > width - 12)
        near = [lengths[row] for row in islice(long, 200) if self._may_continue(row + 1)]
        if width > (_WIDEST_TERMINAL if len(near) > 2 else _USUAL_TERMINAL):
            return sys.maxsize, False
        return width, 2 * sum(length >= width - 1 for length in near) >= len(near)

    def row_at(self, place: int) -> int:
        return bisect_right(self.starts, place) - 1

    def row_at_text(self, place: int) -> int:
        return bisect_right(self._text_starts, place) - 1

    def line_number(self, row: int) -> int:
        return self._first_line + row - bisect_left(self._unended, row)

    def line(self, first: int, last: int | None = None) -> Line:
        """The line that holds these rows."""
        last = first if last is None else last
        least, most = max(0, first - _MOST_JOINED), min(len(self._rows) - 1, last + _MOST_JOINED)
        if self._rows[first].endswith(FOLD) or self._rows[first - 1].endswith(FOLD):
            least, most = max(least, first - 1), min(most, last + 1)
        while first > least and self._runs_on(first - 1):
            first -= 1
        while last < most and self._runs_on(last):
            last += 1
        text = "".join(self._with_joint(row) for row in range(first, last + 1)).strip()
        prefix = self._rows[first].removesuffix(self.bodies[first])
        return Line(self.line_number(first), prefix, text, range(first, last + 1))

    def is_source(self, line: Line) -> bool:
        """Whether a traceback is quoting code."""
        row = line.rows.start
        if line.text.startswith(("raise ", '"', 'f"', "except ")):
            return True
        return row > 0 and self.bodies[row].startswith("  ") and bool(_FRAME_END.search(self.bodies[row - 1]))

    def follows_frame(self, row: int) -> bool:
        return any(map(_FRAME.match, self.bodies[max(0, row - 4) : row]))

    def _may_continue(self, row: int) -> bool:
        text = self._rows[row]
        return bool(text.strip()) and text == self.bodies[row] and not _OPENING.match(text)

    def _runs_on(self, row: int) -> bool:
        this, following = self._rows[row], self._rows[row + 1]
        if this.endswith((FOLD, BREAK)):
            return this.endswith(FOLD)
        if not self._may_continue(row + 1):
            return False
        width, mid_word = self._wrap
        return len(this) >= width - 1 if mid_word else len(this) + len(following.split()[0]) >= width

    def _with_joint(self, row: int) -> str:
        body, (width, mid_word) = self.bodies[row], self._wrap
        if body.endswith(FOLD) or (mid_word and len(self._rows[row]) == width):
            return body.removesuffix(FOLD)
        return body.rstrip(" │\r") + " "


def pages(batches: Iterable[list[str]]) -> Iterator[Page]:
    """Pages overlap, but each row is in the `own` range of exactly one."""
    rows: list[str] = []
    done, first_line = 0, 1
    for batch in batches:
        if len(rows) > done + 2 * _MARGIN_ROWS:
            page = Page(rows, range(done, len(rows) - _MARGIN_ROWS), first_line)
            yield page
            kept = len(rows) - 2 * _MARGIN_ROWS
            rows, done, first_line = rows[kept:], _MARGIN_ROWS, page.line_number(kept)
        rows = rows + batch
    if rows:
        yield Page(rows, range(done, len(rows)), first_line)
