"""Parses a reply in gpt-oss's harmony format, where each message's header says what its body is."""

import re

from ..tokenizer.interface import Tokenizer
from .cursor import Mismatch, Waits
from .formats import (
    CHANNEL,
    CONSTRAIN,
    END,
    FUNCTIONS,
    HAND_OVER,
    HARMONY,
    HARMONY_MARKERS,
    MESSAGE,
    RETURN,
    START,
    TO,
)
from .reply_parser import ReasoningPiece, ReplyParser, Trimmed
from .tool_calls import ToolCallParser

_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(analysis|commentary|final)")
_AFTER_NAME = re.compile(r"\s|<\||$")


def with_harmony_ends(eos_ids: frozenset[int], tokenizer: Tokenizer) -> frozenset[int]:
    """Some checkpoints leave `<|call|>` out of their EOS tokens, or list `<|end|>`, which ends a message."""
    ids = tokenizer.control_ids
    if not all(marker in ids for marker in HARMONY_MARKERS):
        return eos_ids
    return eos_ids - {ids[END]} | {ids[RETURN], ids[HAND_OVER]}


class HarmonyParser(ReplyParser):
    """The prompt ends with `<|start|>assistant`, so a reply begins in the middle of a header."""

    def _answer(self) -> Waits[None]:
        cursor, expected = self._cursor, self._expected
        # A model sometimes begins the next header without ending the message.
        self._ends = [self._markers[marker] for marker in (END, RETURN, HAND_OVER, START, CHANNEL)]
        self._thought = Trimmed(lambda text: self._found.append(ReasoningPiece(text)))
        self._thought.at_start = True
        header = "" if expected.in_final else (yield from self._header())
        while True:
            yield from self._body(header)
            yield from cursor.accept(self._markers[END])
            for marker in (RETURN, HAND_OVER):
                # Their tokens are EOS tokens, and come this far only under ignore_eos.
                if (yield from cursor.accept(self._markers[marker])) and marker not in self._markers.ids:
                    return
            if not (yield from cursor.peek()):
                return
            header = yield from self._header()
            if (yield from cursor.peek()):
                self._thought.next_line()
                self._content.next_line()

    def _header(self) -> Waits[str]:
        """Reads a header and spells its markers out. If the model writes none, its text is content."""
        cursor, markers = self._cursor, self._markers
        yield from cursor.space()
        for first in (*(markers[marker] for marker in (START, CHANNEL, CONSTRAIN, MESSAGE)), TO):
            if (yield from cursor.sees(first)) or (cursor.cut_off and cursor.rest_begins(first)):
                break
        else:
            return ""
        pieces: list[str] = []
        ends = [markers[marker] for marker in (MESSAGE, END, RETURN, HAND_OVER)]
        yield from cursor.until(ends, pieces.append)
        header = "".join(pieces)
        for marker in (START, CHANNEL, CONSTRAIN):
            header = header.replace(markers[marker], marker)
        if (yield from cursor.accept(markers[MESSAGE])):
            return header
        if not cursor.cut_off:  # an answer that lacks only its <|message|> is not lost
            self._add_content(header.partition(f"{CHANNEL}final")[2].partition("<|")[0].strip())
        return ""

    def _body(self, header: str) -> Waits[None]:
        parser = self._tool_calls
        if parser and parser.format == HARMONY and (name := self._recipient(header)):
            yield from self._call(parser, name)
        elif self._expected.analysis and _CHANNEL_NAME.findall(header)[-1:] == ["analysis"]:
            yield from self._text(self._ends, lambda text: self._thought.add(self._markers.shown(text)))
        elif parser and parser.format != HARMONY:  # --tool-call-parser named another, taught in the prompt
            opener = self._markers[parser.format.opener]
            if parser.format.bare and (yield from self._cursor.sees("{")):
                yield from self._calls(parser, opened=False)
            while (yield from self._text([*self._ends, opener], self._add_content)) == opener:
                yield from self._calls(parser, opened=True)
        else:
            yield from self._text(self._ends, self._add_content)

    def _recipient(self, header: str) -> str | None:
        """The tool that a header names, before or after its channel."""
        named = [text for to in header.split(TO)[1:] for text in (to.removeprefix(FUNCTIONS), to)]
        names = (tool.name for tool in self._expected.tools)
        found = (n for n in names for text in named if text.startswith(n) and _AFTER_NAME.match(text, len(n)))
        return max(found, key=len, default=None)

    def _call(self, parser: ToolCallParser, name: str) -> Waits[None]:
        cursor, rest = self._cursor, self._add_content
        yield from cursor.space()
        cursor.taken()
        empty = not (yield from cursor.peek()) and not cursor.cut_off
        for end in self._ends:
            empty = empty or (yield from cursor.sees(end))
        count = parser.count
        try:
            yield from parser.read_arguments(name, empty=empty)
        except Mismatch:
            if not parser.abandon(cut_off=cursor.cut_off):
                rest(cursor.taken())
        yield from self._text(self._ends, rest if parser.count == count else len)
