"""Reads a log in one pass, keeping only what its last attempts to start showed."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import BinaryIO

from . import (
    gguf_patterns,
    gpu_patterns,
    landmarks,
    memory_patterns,
    phrases,
    setup_patterns,
    verdict,
    worker_patterns,
)
from .attempt import Attempt, Sighting
from .decoding import batches
from .exceptions import errors
from .pages import Line, Page, pages
from .pattern import FailurePattern

PATTERNS = (
    *memory_patterns.PATTERNS,
    *gpu_patterns.PATTERNS,
    *setup_patterns.PATTERNS,
    *gguf_patterns.PATTERNS,
    *worker_patterns.PATTERNS,
)
_NO_GPU = next(pattern for pattern in PATTERNS if pattern.code == "no_gpu")
# How many matches of one phrase are read from each end of a page. The first and last pages get more.
_REPEATS, _REPEATS_AT_ENDS = 3, 200
_NEARBY = 1200  # squeezed characters
_STOPS = ("KeyboardInterrupt", "SystemExit", "asyncio.exceptions.CancelledError", "asyncio.CancelledError")
_sieve = cache(phrases.Sieve)  # built once, for the first log

Match = re.Match[bytes]
Handler = Callable[[Page, Match], None]


def read_log(stream: BinaryIO) -> verdict.Diagnosis:
    """Reads to the end, in bounded memory, and never seeks."""
    reader = _Reader()
    for page in pages(batches(stream)):
        reader.read(page)
    program = next((name for name in landmarks.PROGRAMS if name in reader.programs), None)
    return verdict.judge(reader.attempt, reader.earlier, program, reader.lines)


def _line(page: Page, found: Match) -> Line:
    return page.line(page.row_at(found.start()), page.row_at(found.end() - 1))


def _end(page: Page, line: Line) -> float:
    """An error's turn comes at its line's end, when it is known whether the line is a wrapper."""
    return page.starts[line.rows.stop] - 0.5


def _failure_level(line: Line) -> str:
    """Ollama reports a failure at any level. A row that was wrapped there may have lost the space."""
    return "error" if re.search(r'[ "]error=', line.text) else line.level


def _values(page: Page, found: Match) -> phrases.Values:
    return {
        name: phrases.respaced(value, _line(page, found).text) if isinstance(value, str) else value
        for name, value in phrases.values(found).items()
    }


class _Reader:
    def __init__(self) -> None:
        self.attempt = Attempt()
        self.earlier: Attempt | None = None  # the latest that failed
        self.programs: set[str] = set()
        self.lines = 0
        self._ignoring = False  # Python said that it ignored the next exception
        self._wrapper_rows = range(0)
        self._handlers: dict[str, list[Handler]] = {}
        for group, handler in self._table():
            for phrase in group:
                self._handlers.setdefault(phrase, []).append(handler)
        self._sieve = _sieve(tuple(self._handlers))

    def _table(self) -> Iterator[tuple[tuple[str, ...], Handler]]:
        yield landmarks.STARTS, self._start
        yield landmarks.READY, self._ready
        yield landmarks.WORKING, self._working
        yield landmarks.ANSWERING, self._answering
        yield landmarks.LOADED, self._loaded
        yield landmarks.FACTS, self._fact
        yield landmarks.WRAPPERS, self._wrapper
        yield landmarks.NO_PLATFORM, self._no_platform
        yield landmarks.NOT_INSPECTED, self._not_inspected
        yield landmarks.CRASHES, self._crash
        yield landmarks.TRACEBACKS, self._traceback
        yield landmarks.CHAINED, self._chained
        yield landmarks.IGNORED, self._ignored
        yield from ((group, partial(self._program, name)) for name, group in landmarks.PROGRAMS.items())
        yield from ((group, partial(self._stage, name)) for name, group in landmarks.STAGES.items())
        yield from ((pattern.signs, partial(self._fault, pattern)) for pattern in PATTERNS)

    def read(self, page: Page) -> None:
        repeats = _REPEATS_AT_ENDS if page.at_an_end else _REPEATS
        start, end = page.starts[page.own.start], page.starts[page.own.stop]
        events: list[tuple[float, Callable[[], None]]] = [
            (
                _end(page, _line(page, found)) if handler == self._crash else found.start(),
                partial(handler, page, found),
            )
            for phrase, found in self._sieve.find(page.squeezed, start, end, repeats)
            for handler in self._handlers[phrase]
        ]
        events += [(_end(page, x), partial(self._error, x)) for x in errors(page, repeats)]
        self._wrapper_rows = range(0)
        if page.at_an_end:
            self.programs |= {name for name, x in landmarks.PREFIXES.items() if re.search(x, page.whole_text)}
        for _, event in sorted(events, key=lambda event: event[0]):
            event()
        self.lines = page.line_number(page.own.stop - 1)

    def _program(self, name: str, page: Page, found: Match) -> None:
        self.programs.add(name)

    def _start(self, page: Page, found: Match) -> None:
        old = self.attempt
        if old.failures or old.ready:
            self.earlier = old if old.failures else self.earlier
            self.attempt, self._ignoring = Attempt(), False

    def _ready(self, page: Page, found: Match) -> None:
        line = _line(page, found)
        if page.is_source(line) or any(x.line.service != line.service for x in self.attempt.failures):
            return
        self.attempt.survive(everything=True)
        self.attempt.ready, self.attempt.stage, self.attempt.interrupted = line, "ready", False

    def _working(self, page: Page, found: Match) -> None:
        self.attempt.survive(everything=False)
        if not (self.attempt.ready or self.attempt.failures):
            self.attempt.ready, self.attempt.stage = _line(page, found), "ready"

    def _answering(self, page: Page, found: Match) -> None:
        if self.attempt.ready:
            self.attempt.survive(everything=False)

    def _loaded(self, page: Page, found: Match) -> None:
        if self.programs <= {"transformers"}:
            self._start(page, found)
            self.attempt.loaded, self.attempt.stage = _line(page, found), ""

    def _stage(self, stage: str, page: Page, found: Match) -> None:
        if not self.attempt.ready:
            self.attempt.stage, self.attempt.stage_line = stage, _line(page, found)

    def _fact(self, page: Page, found: Match) -> None:
        self.attempt.facts |= _values(page, found)

    def _no_platform(self, page: Page, found: Match) -> None:
        self.attempt.hints.setdefault("no_gpu", Sighting(replace(_NO_GPU, warns=True), _line(page, found)))

    def _not_inspected(self, page: Page, found: Match) -> None:
        self.attempt.not_inspected = True

    def _chained(self, page: Page, found: Match) -> None:
        for sighting in [*self.attempt.unknown.values()][-1:]:
            sighting.chained = True

    def _ignored(self, page: Page, found: Match) -> None:
        self._ignoring = True

    def _wrapper(self, page: Page, found: Match) -> None:
        line = _line(page, found)
        self._wrapper_rows = line.rows
        if _failure_level(line) == "error" and not page.is_source(line) and not self.attempt.interrupted:
            self.attempt.wrapper = self.attempt.wrapper or Sighting(verdict.CAUSE_NOT_SHOWN, line)

    def _traceback(self, page: Page, found: Match) -> None:
        if (line := _line(page, found)).level == "error":
            self.attempt.raising = Sighting(verdict.CAUSE_NOT_SHOWN, line)

    def _crash(self, page: Page, found: Match) -> None:
        self._error(_line(page, found))

    def _error(self, line: Line) -> None:
        ignoring, self._ignoring, self.attempt.raising = self._ignoring, False, None
        if line.text.startswith(_STOPS):
            self.attempt.interrupted |= line.text.startswith("KeyboardInterrupt")
        elif ignoring or self.attempt.interrupted or line.level != "error" or landmarks.HARMLESS in line.text:
            return
        elif line.rows.start not in self._wrapper_rows:
            killed = re.search(r"(?:^|\d )Killed\b", line.text)
            self.attempt.add_unknown(Sighting(memory_patterns.KILLED if killed else verdict.UNKNOWN, line))

    def _fault(self, pattern: FailurePattern, page: Page, found: Match) -> None:
        attempt, line = self.attempt, _line(page, found)
        level = _failure_level(line)
        if page.is_source(line) and line.text.startswith(("raise ", '"')) and not found.groupdict():
            attempt.raising = Sighting(pattern, line)
        if level == "info" or page.is_source(line) or (pattern.needs and pattern.needs not in attempt.facts):
            return
        if pattern is memory_patterns.OUT_OF_MEMORY:
            pattern = memory_patterns.BY_STAGE.get(attempt.stage, pattern)
        values = _values(page, found)
        for detail in pattern.details:
            places = (page.starts[line.rows.start], found.start() - 200, found.start() - _NEARBY)
            nearby = (phrases.search(detail, page.squeezed, x, found.end() + _NEARBY) for x in places)
            if near := next(filter(None, nearby), None):
                values = _values(page, near) | values
        sightings = attempt.faults if level == "error" else attempt.hints
        first = sightings.setdefault(pattern.code, Sighting(pattern, line, found[0].decode()))
        first.values = values | first.values
