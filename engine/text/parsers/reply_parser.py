"""A reply's text, split into reasoning, content and tool calls as it arrives."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ...events import CallPiece
from .cursor import Cursor, Mismatch, Waits
from .formats import Expected
from .markers import MarkerTokens
from .tool_calls import FUNCTION, Enough, ToolCallParser


@dataclass(frozen=True)
class Thought:
    text: str


Found = list[str | Thought | CallPiece]


class _Trimmed:
    """Passes text on, but holds blank space back until more text follows it."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit = emit
        self._held: list[str] = []
        self.at_start = False  # while set, blank space is dropped

    def add(self, text: str) -> None:
        if self.at_start:
            text = text.lstrip()
        if body := text.rstrip():
            self.at_start = False
            self._emit("".join(self._held) + body)
            self._held = []
        self._held.append(text[len(body) :])

    def flush(self) -> None:
        self._emit("".join(self._held))
        self._held = []


class ReplyParser:
    """`feed` and `end` return what has become certain: content as `str`, and the rest as its own types."""

    def __init__(self, expected: Expected, marks: MarkerTokens) -> None:
        self._expected, self._marks, self._cursor = expected, marks, Cursor()
        self._found: Found = []
        self._content = _Trimmed(self._found.append)
        self._content.at_start = expected.trimmed
        self._reader = expected.call_format and ToolCallParser(
            self._cursor, marks, expected.call_format, expected, self._found.append
        )
        self._steps, self._cut_off = self._parse(), False
        self.done = False

    @property
    def called(self) -> bool:
        """Whether there are calls, and all of them can be run."""
        return bool(self._reader and self._reader.count and not self._reader.broken)

    def feed(self, text: str) -> Found:
        self._cursor.extend(text)
        next(self._steps, None)
        found, self._found[:] = self._found[:], []
        return found

    def end(self, *, cut_off: bool) -> Found:
        self._cursor.ended, self._cut_off = True, cut_off
        return self.feed("")

    def _parse(self) -> Waits[None]:
        yield from self._reasoning()
        if self._reader:
            with suppress(Enough):
                yield from self._content_and_calls(self._reader)
        else:
            yield from self._cursor.until((), self._add_content)
        if not (self._reader and self._reader.count):
            self._content.flush()
        self.done = True

    def _add_content(self, text: str) -> None:
        if not self._expected.must_call:  # then any text is a call that was cut off before its name
            self._content.add(self._marks.shown(text))

    def _reasoning(self) -> Waits[None]:
        cursor, expected = self._cursor, self._expected
        if not expected.thinking:
            return
        thought = _Trimmed(lambda text: self._found.append(Thought(text)))
        space = yield from cursor.space()
        # Some models write the opener even where the prompt already has it.
        opened = yield from cursor.accept(self._marks[expected.thinking.opener])
        if not opened and not expected.in_thought:
            self._add_content(space)
            return
        if opened:
            yield from cursor.accept(expected.thinking.label)
        thought.at_start = opened or not expected.continues
        thought.add(space)
        closer = self._marks[expected.thinking.closer]
        yield from cursor.until((closer,), lambda text: thought.add(self._marks.shown(text)))
        yield from cursor.accept(closer)
        self._content.at_start = True

    def _content_and_calls(self, reader: ToolCallParser) -> Waits[None]:
        cursor, call_format = self._cursor, reader.format
        openers = [self._marks[call_format.opener]]
        if call_format.syntax == "xml":  # Qwen3-Coder often leaves out the outer tag
            openers.append(FUNCTION)
        self._add_content((yield from cursor.space()))
        first = yield from cursor.peek()
        if call_format.bare and first == "{" and (self._expected.must_call or not self._expected.continues):
            yield from self._calls(reader, opened=False)
        if self._expected.only_json and not reader.count and not (yield from cursor.sees(openers[0])):
            openers = []
        while (yield from cursor.until(openers, self._add_content)):
            yield from self._calls(reader, opened=True)

    def _calls(self, reader: ToolCallParser, *, opened: bool) -> Waits[None]:
        self._cursor.taken()
        try:
            yield from reader.read()
        except Mismatch:
            cut_off = self._cut_off and self._cursor.ended
            if not reader.abandon(cut_off=cut_off) and not (cut_off and (opened or reader.count)):
                self._add_content(self._cursor.taken())
            elif self._cursor.ended:
                yield from self._cursor.until((), len)
            else:
                yield from reader.close()
