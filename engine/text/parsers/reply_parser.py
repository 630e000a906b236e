"""Splits a streaming reply into reasoning, content and tool calls. This is the reasoning parser."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ...events import ToolCallPiece
from .cursor import Cursor, Mismatch, Sink, Waits
from .formats import Expected, ToolFormat
from .markers import MarkerTokens
from .tool_calls import FUNCTION, CallLimitReached, ToolCallParser


@dataclass(frozen=True)
class ReasoningPiece:
    text: str


Found = list[str | ReasoningPiece | ToolCallPiece]


class Trimmed:
    """Passes text on, but holds blank space back until more text follows it."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit = emit
        self._held: list[str] = []
        self._gap, self._begun = "", False
        self.at_start = False  # while set, blank space is dropped

    def add(self, text: str) -> None:
        if self.at_start:
            text = text.lstrip()
        if body := text.rstrip():
            self._emit(self._gap + "".join(self._held) + body)
            self._held, self._gap, self._begun, self.at_start = [], "", True, False
        self._held.append(text[len(body) :])

    def next_line(self) -> None:
        """Any further text begins on a line of its own."""
        if self._begun:
            self._held, self._gap, self.at_start = [], "\n", True

    def flush(self) -> None:
        self._emit("".join(self._held))
        self._held = []


class ReplyParser:
    """`feed` and `end` return what has become certain: content as `str`, and the rest as its own types."""

    def __init__(self, expected: Expected, markers: MarkerTokens) -> None:
        self._expected, self._markers, self._cursor = expected, markers, Cursor()
        self._found: Found = []
        self._content = Trimmed(self._found.append)
        self._content.at_start = expected.trimmed
        self._tool_calls: ToolCallParser | None = None
        if form := expected.call_format:
            self._tool_calls = ToolCallParser(self._cursor, markers, form, expected, self._found.append)
        self._steps = self._parse()
        self.done = False

    @property
    def called(self) -> bool:
        """Whether there are tool calls, and all of them are complete."""
        return bool(self._tool_calls and self._tool_calls.count and not self._tool_calls.broken)

    def feed(self, text: str) -> Found:
        self._cursor.extend(text)
        next(self._steps, None)
        found, self._found[:] = self._found[:], []
        return found

    def end(self, *, cut_off: bool) -> Found:
        self._cursor.ended, self._cursor.cut_off = True, cut_off
        return self.feed("")

    def _parse(self) -> Waits[None]:
        yield from self._reasoning()
        with suppress(CallLimitReached):
            yield from self._answer()
        if not (self._tool_calls and self._tool_calls.count):
            self._content.flush()
        self.done = True

    def _answer(self) -> Waits[None]:
        if self._tool_calls:
            yield from self._content_and_calls(self._tool_calls)
        else:
            yield from self._cursor.until((), self._add_content)

    def _add_content(self, text: str) -> None:
        if not self._expected.must_call:  # then any text is a tool call that was cut off before its name
            self._content.add(self._markers.shown(text))

    def _reasoning(self) -> Waits[None]:
        cursor, expected = self._cursor, self._expected
        if not expected.thinking:
            return
        thought = Trimmed(lambda text: self._found.append(ReasoningPiece(text)))
        space = yield from cursor.space()
        # Some models write the opener even where the prompt already has it.
        opened = yield from cursor.accept(self._markers[expected.thinking.opener])
        if not opened and not expected.in_reasoning:
            self._add_content(space)
            return
        if opened or not expected.continues:
            yield from cursor.accept(expected.thinking.label)
        thought.at_start = opened or not expected.continues
        thought.add(space)
        closer = self._markers[expected.thinking.closer]

        def think(text: str) -> None:
            thought.add(self._markers.shown(text))

        if self._tool_calls and not expected.harmony:
            yield from self._thought_or_calls(closer, think)
        else:
            yield from cursor.until((closer,), think)
        yield from cursor.accept(closer)
        self._content.at_start = True

    def _thought_or_calls(self, closer: str, think: Sink) -> Waits[None]:
        """Calls in a thought are drafts if it closes. If the model ends its turn instead, it meant them."""
        drafts = _DraftParser(self._expected, self._markers, think)
        closed = yield from self._cursor.until((closer,), drafts.add)
        if not (closed or self._cursor.cut_off):
            drafts.found += drafts.end(cut_off=False)
            if drafts.called:
                self._found += drafts.found
                self._tool_calls = drafts._tool_calls
                return
        think("".join(drafts.held))

    def _openers(self, call_format: ToolFormat) -> list[str]:
        # Qwen3-Coder often leaves out the outer tag.
        return [self._markers[call_format.opener], *[FUNCTION] * (call_format.syntax == "xml")]

    def _content_and_calls(self, parser: ToolCallParser) -> Waits[None]:
        cursor, call_format = self._cursor, parser.format
        openers = self._openers(call_format)
        self._add_content((yield from cursor.space()))
        first = yield from cursor.peek()
        if call_format.bare and first == "{" and (self._expected.must_call or not self._expected.continues):
            yield from self._calls(parser, opened=False)
        if self._expected.only_json and not parser.count and not (yield from cursor.sees(openers[0])):
            openers = []
        while (yield from self._text(openers, self._add_content)):
            yield from self._calls(parser, opened=True)

    def _text(self, ends: Sequence[str], sink: Sink) -> Waits[str | None]:
        """Reads up to one of `ends`. What may be the start of one is dropped if the reply was cut off."""
        end = yield from self._cursor.until(ends, sink, to_end=False)
        if not end:
            yield from self._cursor.until((), len if self._cursor.cut_off else sink)
        return end

    def _calls(self, parser: ToolCallParser, *, opened: bool) -> Waits[None]:
        self._cursor.taken()
        try:
            yield from parser.read()
        except Mismatch:
            cut_off = self._cursor.cut_off
            if not parser.abandon(cut_off=cut_off) and not (cut_off and (opened or parser.count)):
                self._add_content(self._cursor.taken())
            elif self._cursor.ended:
                yield from self._cursor.until((), len)
            else:
                yield from parser.close()


class _DraftParser(ReplyParser):
    """Looks for tool calls in a thought. Text before the first goes to `think`, and the rest is held."""

    def __init__(self, expected: Expected, markers: MarkerTokens, think: Sink) -> None:
        super().__init__(replace(expected, thinking=None, must_call=False, only_json=False), markers)
        self._think = think
        self.held: list[str] = []  # the text as the model wrote it
        self.found: Found = []  # and what it comes to, if its calls are meant

    def add(self, text: str) -> None:
        self.held.append(text)
        if not self.done:
            self.found += self.feed(text)

    def _openers(self, call_format: ToolFormat) -> list[str]:
        return super()._openers(call_format) + ['{"name"'] * call_format.bare

    def _add_content(self, text: str) -> None:
        if self._tool_calls and self._tool_calls.count:
            self._found.append(ReasoningPiece(self._markers.shown(text)))
        elif text:
            self.held = ["".join(self.held)[len(text) :]]
            self._think(text)
