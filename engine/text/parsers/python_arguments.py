"""Converts the arguments of a call in Python's syntax, as LFM2 writes it, to JSON as they arrive.

They are keywords with literals, Python's or JSON's: `(city='Oslo', days=3, units={"metric": true})`.
"""

import json
import re
from collections.abc import Callable

from ..json_values import MAX_DEPTH, to_json
from .cursor import Cursor, Mismatch, Sink, Waits
from .gemma_arguments import SCALAR
from .markers import MarkerTokens

NAME = re.compile(r"[\w.$:/@-]*")
_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("abfnrtv\\'\"/", "\a\b\f\n\r\t\v\\'\"/", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class PythonArguments:
    def __init__(self, cursor: Cursor, markers: MarkerTokens, sink: Sink) -> None:
        self._cursor, self._markers, self._sink = cursor, markers, sink

    def read(self) -> Waits[None]:
        """Converts from `(` to `)`. The tool call parser validates the JSON once it is complete."""
        if not (yield from self._cursor.sees("(")):
            raise Mismatch
        yield from self._members(")", "{}", self._keyword, 1)

    def _members(
        self, closer: str, brackets: str, member: Callable[[int], Waits[None]], depth: int
    ) -> Waits[None]:
        cursor, separator, more = self._cursor, "", True
        if depth > MAX_DEPTH:
            raise Mismatch
        cursor.take(1)
        self._sink(brackets[0])
        yield from cursor.space()
        while more and (yield from cursor.peek()) not in (closer, ""):
            self._sink(separator)
            yield from member(depth)
            separator, more = ", ", (yield from cursor.accept(","))
            yield from cursor.space()
        yield from cursor.expect(closer)
        self._sink(brackets[1])

    def _keyword(self, depth: int) -> Waits[None]:
        name: list[str] = []
        yield from self._cursor.run(NAME, name.append)
        yield from self._cursor.space()
        yield from self._cursor.expect("=")
        self._sink(f"{to_json(''.join(name))}: ")
        yield from self._value(depth)

    def _entry(self, depth: int) -> Waits[None]:
        yield from self._value(depth)
        yield from self._cursor.expect(":")
        self._sink(": ")
        yield from self._value(depth)

    def _value(self, depth: int) -> Waits[None]:
        cursor = self._cursor
        yield from cursor.space()
        first = yield from cursor.peek()
        if first == "{":
            yield from self._members("}", "{}", self._entry, depth + 1)
        elif first in ("[", "("):
            yield from self._members("]" if first == "[" else ")", "[]", self._value, depth + 1)
        elif first in ("'", '"'):
            yield from self._string(first * 3 if (yield from cursor.sees(first * 3)) else first)
        else:
            pieces: list[str] = []
            yield from cursor.run(SCALAR, pieces.append)
            if not (word := "".join(pieces)):
                raise Mismatch
            self._sink(_WORDS.get(word, word))
        yield from cursor.space()

    def _string(self, quote: str) -> Waits[None]:
        """LFM2's templates escape nothing, so a quote ends a string only if the call goes on after it."""
        cursor = self._cursor
        cursor.take(len(quote))
        self._sink('"')
        while end := (yield from cursor.until((quote, "\\"), self._text, to_end=False)):
            cursor.take(len(end))
            if end != quote:
                yield from self._escape()
                continue
            space = yield from cursor.space()
            if (yield from cursor.peek()) in ",:)]}":
                self._sink('"')
                return
            self._text(quote + space)
        raise Mismatch

    def _text(self, text: str) -> None:
        self._sink(to_json(self._markers.shown(text))[1:-1])

    def _escape(self) -> Waits[None]:
        cursor = self._cursor
        letter = yield from cursor.peek()
        if letter in _ESCAPES:
            self._text(_ESCAPES[cursor.take(1)])
        elif count := _HEX_DIGITS.get(letter):
            written = cursor.take(1)
            while len(written) <= count and re.fullmatch("[0-9A-Fa-f]", (yield from cursor.peek())):
                written += cursor.take(1)
            if len(written) > count and (code := int(written[1:], 16)) <= 0x10FFFF:
                self._sink(json.dumps(chr(code))[1:-1])  # left escaped, since it may be half of a pair
            else:
                self._text(f"\\{written}")
        else:
            self._text("\\")  # Python keeps the backslash of an unknown escape
