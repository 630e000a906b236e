"""Terminal output. Results go to stdout and the rest to stderr. Control characters are always escaped."""

import os
import re
import shutil
import sys
import time
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ..engine.errors import Error
from ..engine.events import Notice, Progress
from ..engine.units import format_size
from ..tui.text import printable

LABELS = {
    "error": ("Error: ", "bold red"),
    "warning": ("Warning: ", "bold yellow"),
    "info": ("Note: ", "bold"),
}
_SECONDS_BETWEEN_LOG_LINES = 10
_LONGEST_WORD = 20


def console(*, stderr: bool = False) -> Console:
    """Wraps between words on a terminal, and leaves lines whole in a pipe."""
    out = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    out.soft_wrap = not out.file.isatty()
    return out


def styled(*parts: str | tuple[str, str]) -> Text:
    return Text.assemble(*(printable(p) if isinstance(p, str) else (printable(p[0]), p[1]) for p in parts))


def note(*parts: str | tuple[str, str]) -> None:
    console(stderr=True).print(styled(*parts))


def complain(error: Error) -> None:
    note(LABELS["error"], error.message)
    if error.fix:
        console(stderr=True).print(styled(error.fix), soft_wrap=True)  # it may hold a command to paste


def tell(notice: Notice) -> None:
    """Prints a notice, first erasing any progress line."""
    if console(stderr=True).is_terminal and not console(stderr=True).is_dumb_terminal:
        _erase_line()
    note(LABELS[notice.severity], notice.message)
    if notice.fix:
        console(stderr=True).print(styled(notice.fix), soft_wrap=True)


def warn(message: str) -> None:
    note((message, "yellow"))


def _erase_line() -> None:
    sys.stderr.write("\r\x1b[K")
    sys.stderr.flush()


class ReplyWriter:
    """Streams a reply. On a terminal, a word waits for its end so that it is not broken across lines."""

    def __init__(self, stream: TextIO, *, dim: bool = False) -> None:
        self._stream, self._wraps = stream, stream.isatty()
        self._dim = dim and self._wraps and os.environ.get("TERM") != "dumb"
        self._held, self._column, self._line_open = "", 0, True

    def write(self, text: str) -> None:
        text = printable(text)
        if not self._wraps:
            self._put(text)
            return
        *words, self._held = re.split(r"(?<=\S)(?=\s)|(?<=\n)", self._held + text)
        if cell_len(self._held) > _LONGEST_WORD:  # scripts such as Chinese have no spaces to wait for
            words, self._held = [*words, self._held], ""
        for word in words:
            self._put_word(word)

    def close(self) -> None:
        self._put_word(self._held)
        if self._line_open:
            self._put("\n")

    def _put_word(self, word: str) -> None:
        width, cells = shutil.get_terminal_size().columns, cell_len(word.expandtabs())
        if self._column and self._column + cells > width and word.startswith(" ") and word.strip():
            self._put("\n")
            self._column, word, cells = 0, word[1:], cells - 1
        self._put(word)
        self._column = 0 if word.endswith("\n") else self._column + cells
        if self._column > width:  # the terminal has wrapped it
            self._column %= width

    def _put(self, text: str) -> None:
        if text:
            self._line_open = not text.endswith("\n")
            try:
                self._stream.write(f"\x1b[2m{text}\x1b[22m" if self._dim else text)
                self._stream.flush()
            except BrokenPipeError:  # or the flush at exit would fail again
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
                raise


class ProgressLine:
    """Shows progress as one redrawn line on a terminal, or in a log as a line per stage and every 10 s."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._live = self._console.is_terminal and not self._console.is_dumb_terminal
        self._stage, self._shown_at, self._logged = "", 0.0, set[str]()

    def __call__(self, progress: Progress) -> None:
        pause = 0.1 if self._live else _SECONDS_BETWEEN_LOG_LINES
        again = progress.stage == self._stage if self._live else progress.stage in self._logged
        self._logged.add(progress.stage)
        if again and time.monotonic() - self._shown_at < pause:
            return
        self._stage, self._shown_at = progress.stage, time.monotonic()
        detail = f" {progress.detail}" if progress.detail and self._live else ""
        line = styled(progress.stage, (detail, "dim"))
        if progress.total and not self._live and not again:
            line += f" ({format_size(progress.total)})"
        elif progress.total:
            filled = 20 * progress.done // progress.total
            line += styled((f" {'━' * filled}", "cyan"), ("─" * (20 - filled), "dim")) if self._live else ":"
            line += f" {format_size(progress.done)} of {format_size(progress.total)}"
        if self._live:
            _erase_line()
            line.truncate(self._console.width - 1)
        self._console.print(line, end="" if self._live else "\n")

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        if self._live and self._stage:
            _erase_line()
        self._stage = ""
