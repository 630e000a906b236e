"""Converts Gemma 4's tool call arguments to JSON as they arrive.

Keys are bare, and a string lies between quote markers with nothing escaped: `{city:<|"|>Oslo<|"|>,days:3}`.
JSON's own strings are read too, since that is what a schema is enforced on.
"""

import re
from collections.abc import Callable

from ..json_values import MAX_DEPTH, to_json
from .cursor import Cursor, Mismatch, Sink, Waits
from .formats import QUOTE
from .markers import MarkerTokens

SCALAR = re.compile(r"[\w.+-]*")


class GemmaArguments:
    def __init__(
        self, cursor: Cursor, markers: MarkerTokens, json_string: Callable[[Sink], Waits[None]], sink: Sink
    ) -> None:
        self._cursor, self._markers, self._json_string, self._sink = cursor, markers, json_string, sink

    def value(self, depth: int = 0) -> Waits[None]:
        """Converts one value. The tool call parser validates the JSON once it is complete."""
        cursor = self._cursor
        yield from cursor.space()
        if closer := {"{": "}", "[": "]"}.get((yield from cursor.peek())):
            yield from self._members(closer, depth + 1)
        elif not (yield from self._string()):
            pieces: list[str] = []
            yield from cursor.run(SCALAR, pieces.append)
            self._sink("null" if "".join(pieces) == "None" else "".join(pieces))  # as its template writes it
        yield from cursor.space()

    def _members(self, closer: str, depth: int) -> Waits[None]:
        cursor = self._cursor
        if depth > MAX_DEPTH:
            raise Mismatch
        self._sink(cursor.take(1))
        yield from cursor.space()
        more = not (yield from cursor.sees(closer))
        while more:
            if closer == "}":
                yield from self._key()
            yield from self.value(depth)
            if more := (yield from cursor.accept(",")):
                self._sink(", ")
        yield from cursor.expect(closer)
        self._sink(closer)

    def _key(self) -> Waits[None]:
        yield from self._cursor.space()
        if not (yield from self._string()):
            pieces: list[str] = []
            if (yield from self._cursor.until((":", "}", self._markers[QUOTE]), pieces.append)) != ":":
                raise Mismatch
            self._sink(to_json(self._markers.shown("".join(pieces)).strip()))
        yield from self._cursor.space()
        yield from self._cursor.expect(":")
        self._sink(": ")

    def _string(self) -> Waits[bool]:
        cursor, quote = self._cursor, self._markers[QUOTE]
        if (yield from cursor.sees('"')):
            yield from self._json_string(self._sink)
        elif (yield from cursor.accept(quote)):
            self._sink('"')
            yield from cursor.until(
                (quote,), lambda text: self._sink(to_json(self._markers.shown(text))[1:-1]), to_end=False
            )
            yield from cursor.expect(quote)
            self._sink('"')
        else:
            return False
        return True
