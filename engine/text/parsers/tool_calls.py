"""The streaming tool call parser, for every format in `formats.py`."""

import json
import re
import secrets
import string
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ...events import ToolCallPiece
from ..chat.request import Tool
from ..json_values import to_json
from .cursor import Cursor, Mismatch, Sink, Waits
from .formats import ARGS, CALL, CALL_ID, KEY, KEY_END, VALUE, VALUE_END, Expected, ToolFormat
from .gemma_arguments import SCALAR, GemmaArguments
from .markers import MarkerTokens
from .python_arguments import NAME, PythonArguments
from .typed_arguments import kinds_of, typed_json

# A tool call is held back until it is complete, so that a malformed one can still be returned as content.
# Past this many characters of arguments the wait would be long, so it streams.
HELD_CHARACTERS = 256

FUNCTION = "<function="
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r"[\w\s.,:+-]*")
_CONTROLS = {code: to_json(chr(code))[1:-1] for code in range(32)}
_Emit = Callable[[ToolCallPiece], None]


class CallLimitReached(Exception):
    """Parallel tool calls are off, and the one that was allowed is complete."""


class _PendingCall:
    """The tool call that is being parsed."""

    def __init__(self, index: int, emit: _Emit) -> None:
        self._index, self._emit, self._size = index, emit, 0
        self.tool: Tool | None = None
        self.arguments: list[str] = []
        self.released = False

    def add(self, text: str) -> None:
        self.arguments.append(text)
        self._size += len(text)
        if self.released and text:
            self._emit(ToolCallPiece(self._index, text))
        elif self._size > HELD_CHARACTERS:
            self.release()

    def release(self) -> None:
        if self.tool and not self.released:
            self.released = True
            # Nine letters or digits, because Mistral's templates accept no other id.
            call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
            self._emit(ToolCallPiece(self._index, "".join(self.arguments), call_id, self.tool.name))


class ToolCallParser:
    def __init__(
        self, cursor: Cursor, markers: MarkerTokens, form: ToolFormat, expected: Expected, emit: _Emit
    ) -> None:
        self._cursor, self._markers, self.format, self._emit = cursor, markers, form, emit
        self._tools, self._parallel = {tool.name: tool for tool in expected.tools}, expected.parallel
        self._pending = _PendingCall(0, emit)
        self.count = 0  # of the tool calls that were emitted
        self.broken = False  # whether one of them is incomplete

    def read(self) -> Waits[None]:
        """Parses from an opener to the end of its tool calls. On `Mismatch`, the text taken is not a call."""
        cursor, syntax = self._cursor, self.format.syntax
        opened = yield from cursor.accept(self._markers[self.format.opener])
        yield from cursor.space()
        first = yield from cursor.peek()
        if syntax == "python":
            yield from self._python_calls()
        elif first == "[":
            yield from self._list()
        elif first == "{":
            yield from self._objects(opened)
        elif syntax == "xml":
            yield from self._functions()
        elif syntax == "named":
            yield from self._named()
        elif syntax == "braces":
            yield from self._braces()
        elif syntax == "pairs":
            yield from self._pairs()
        else:
            raise Mismatch
        yield from self.close()

    def read_arguments(self, name: str, *, empty: bool) -> Waits[None]:
        """Parses a call whose name is already known. If it is `empty`, there is nothing to read."""
        self._name(name)
        if not empty:
            yield from self._arguments()
        self._finish()

    def close(self) -> Waits[None]:
        yield from self._optional(self._markers[self.format.closer])

    def abandon(self, *, cut_off: bool) -> bool:
        """Gives up after a `Mismatch`. Returns whether the text was emitted as a tool call all the same."""
        if cut_off:
            self._pending.release()
        if released := self._pending.released:
            self.broken = True
            self._next()
        self._pending = _PendingCall(self.count, self._emit)
        return released

    def _finish(self) -> None:
        if not self._pending.arguments:
            self._pending.add("{}")
        if not self._pending.tool or not isinstance(_parsed("".join(self._pending.arguments)), dict):
            raise Mismatch
        self._pending.release()
        self._next()

    def _next(self) -> None:
        self._cursor.taken()
        self.count += 1
        self._pending = _PendingCall(self.count, self._emit)
        if not self._parallel:
            raise CallLimitReached

    def _name(self, name: object) -> None:
        if self._pending.tool or not isinstance(name, str) or name not in self._tools:
            raise Mismatch
        self._pending.tool = self._tools[name]

    def _optional(self, literal: str) -> Waits[bool]:
        """Accepts `literal` if it comes. Models often end their turn without closing what they opened."""
        yield from self._cursor.space()
        found = yield from self._cursor.accept(literal)
        if not found and self._cursor.rest_begins(literal):
            self._cursor.take(len(literal))
        yield from self._cursor.space()
        return found

    def _list(self) -> Waits[None]:
        yield from self._optional("[")
        yield from self._object(opened=True)
        while (yield from self._optional(",")) and (yield from self._cursor.sees("{")):
            yield from self._object(opened=True)
        yield from self._optional("]")

    def _python_calls(self) -> Waits[None]:
        """A list of calls. Each may be JSON instead, since that is what a schema is enforced on."""
        cursor, more = self._cursor, True
        yield from self._optional("[")
        while more:
            if (yield from cursor.sees("{")):
                yield from self._object(opened=True)
            else:
                name: list[str] = []
                yield from cursor.run(NAME, name.append)
                if cursor.cut_off and cursor.rest_begins("("):
                    raise Mismatch  # it may be the start of another name
                self._name("".join(name))
                yield from PythonArguments(cursor, self._markers, self._pending.add).read()
                self._finish()
            more = (yield from self._optional(",")) and (yield from cursor.peek()) not in ("]", "")
        yield from self._optional("]")

    def _objects(self, opened: bool) -> Waits[None]:
        while (yield from self._cursor.sees("{")):
            yield from self._object(opened=opened)
            if not (yield from self._optional(";")):
                yield from self._optional(",")

    def _object(self, *, opened: bool) -> Waits[None]:
        cursor, more = self._cursor, True
        yield from cursor.expect("{")
        while more:
            key = yield from self._value()
            yield from cursor.expect(":")
            if key == "name":
                self._name((yield from self._value()))
            elif key in ("arguments", "parameters") and not self._pending.arguments:
                yield from self._arguments()
            elif key not in ("id", "type") or not isinstance((yield from self._value()), str):
                raise Mismatch
            yield from cursor.space()
            more = yield from cursor.accept(",")
        yield from cursor.expect("}")
        if not opened and not self._pending.arguments:  # an answer in JSON may well have a name
            raise Mismatch
        self._finish()

    def _arguments(self) -> Waits[None]:
        yield from self._cursor.space()
        if (yield from self._cursor.sees("{")):
            yield from self._json(self._pending.add)
            return
        value = yield from self._value()  # some models write the object as a string
        if not isinstance(value, str | None) or (value and not isinstance(_parsed(value), dict)):
            raise Mismatch
        self._pending.add((value or "{}").encode(errors="backslashreplace").decode())

    def _named(self) -> Waits[None]:
        name: list[str] = []
        args, call_id, opener = (self._markers[marker] for marker in (ARGS, CALL_ID, self.format.opener))
        end = yield from self._cursor.until((args, call_id, "{", opener), name.append)
        self._name("".join(name).strip())
        if end == call_id:
            yield from self._cursor.until((args, "{", opener), len)
        yield from self._cursor.accept(args)
        yield from self._arguments()
        self._finish()

    def _braces(self) -> Waits[None]:
        name: list[str] = []
        yield from self._cursor.expect(CALL)
        yield from self._cursor.until(("{", self._markers[self.format.closer]), name.append)
        self._name("".join(name).strip())
        if not (yield from self._cursor.sees("{")):
            raise Mismatch
        yield from GemmaArguments(self._cursor, self._markers, self._string, self._pending.add).value()
        self._finish()

    def _functions(self) -> Waits[None]:
        cursor = self._cursor
        yield from cursor.expect(FUNCTION)
        while True:
            self._name((yield from self._tag_name()))
            self._pending.add("{")
            separator = ""
            yield from cursor.space()
            while (yield from cursor.accept("<parameter=")):
                key = yield from self._tag_name()
                self._pending.add(f"{separator}{to_json(key)}: ")
                separator = ", "
                yield from self._parameter(key, self._xml_text)
            yield from cursor.expect("</function>")
            self._pending.add("}")
            self._finish()
            yield from cursor.space()
            if not (yield from cursor.accept(FUNCTION)):
                return

    def _pairs(self) -> Waits[None]:
        cursor, markers, separator = self._cursor, self._markers, ""
        key_opener, closer = markers[KEY], markers[self.format.closer]
        name = yield from self._word_before(key_opener, closer, "\n", markers[self.format.opener])
        self._name(name)
        self._pending.add("{")
        yield from cursor.space()
        while (yield from cursor.accept(key_opener)):
            key = yield from self._word_before(markers[KEY_END], closer)
            yield from cursor.expect(markers[KEY_END])
            yield from cursor.space()
            yield from cursor.expect(markers[VALUE])
            self._pending.add(f"{separator}{to_json(key)}: ")
            separator = ", "
            yield from self._parameter(key, self._pair_text)
        if not (yield from cursor.sees(closer)) and (cursor.cut_off or not cursor.rest_begins(closer)):
            raise Mismatch
        self._pending.add("}")
        self._finish()

    def _word_before(self, *ends: str) -> Waits[str]:
        word: list[str] = []
        if not (yield from self._cursor.until(ends, word.append, to_end=False)) and self._cursor.cut_off:
            raise Mismatch  # it may be the start of another word
        return self._markers.shown("".join(word)).strip()

    def _pair_text(self, sink: Sink) -> Waits[None]:
        following = (self._markers[KEY], self._markers[self.format.closer])
        yield from self._bare_text((self._markers[VALUE_END],), following, sink)

    def _xml_text(self, sink: Sink) -> Waits[None]:
        yield from self._cursor.accept("\n")
        yield from self._bare_text(("\n</parameter>", "</parameter>"), ("<parameter=", "</function>"), sink)

    def _tag_name(self) -> Waits[str]:
        name: list[str] = []
        yield from self._cursor.until((">", "\n"), name.append)
        yield from self._cursor.expect(">")
        return self._markers.shown("".join(name)).strip()

    def _parameter(self, key: str, read: Callable[[Sink], Waits[None]]) -> Waits[None]:
        pending = self._pending
        kinds = kinds_of(pending.tool.parameters, key) if pending.tool else set()
        if kinds == {"string"}:
            pending.add('"')
            yield from read(lambda text: pending.add(to_json(self._markers.shown(text))[1:-1]))
            pending.add('"')
        else:
            pieces: list[str] = []
            yield from read(pieces.append)
            pending.add(typed_json(self._markers.shown("".join(pieces)), kinds))

    def _bare_text(self, ends: Sequence[str], following: tuple[str, str], sink: Sink) -> Waits[None]:
        """Bare text has no escapes, so its closing tag counts only if the call goes on after it."""
        cursor = self._cursor
        while end := (yield from cursor.until(ends, sink, to_end=False)):
            passed = cursor.take(len(end)) + (yield from cursor.space())
            goes_on = (yield from cursor.sees(following[0])) or (yield from cursor.sees(following[1]))
            if goes_on or any(map(cursor.rest_begins, following)):
                return
            if passed.endswith("\n") and ends[0][0] == "\n" and (yield from cursor.sees(ends[0][1:])):
                passed = passed[:-1]
            sink(passed)
        raise Mismatch

    def _value(self) -> Waits[Any]:
        pieces: list[str] = []
        yield from self._cursor.space()
        yield from self._json(pieces.append)
        value = _parsed("".join(pieces))
        yield from self._cursor.space()
        return value

    def _json(self, sink: Sink) -> Waits[None]:
        """Reads one JSON value into `sink`. It is validated later, once it is complete."""
        cursor, depth = self._cursor, 0
        while True:
            yield from cursor.run(_BETWEEN_STRINGS if depth else SCALAR, sink)
            character = yield from cursor.peek()
            if character == '"':
                yield from self._string(sink)
            elif character in ("{", "[") or (depth and character in ("}", "]")):
                depth += 1 if character in "{[" else -1
                sink(cursor.take(1))
            elif depth:
                raise Mismatch
            if not depth:
                return

    def _string(self, sink: Sink) -> Waits[None]:
        cursor = self._cursor

        def mended(text: str) -> None:
            sink(self._markers.shown(text).translate(_CONTROLS))  # models often leave a new line unescaped

        sink(cursor.take(1))
        while True:
            yield from cursor.run(_IN_STRING, mended)
            if not (character := (yield from cursor.peek())):
                raise Mismatch
            sink(cursor.take(1))
            if character == '"':
                return
            yield from cursor.peek()
            mended(cursor.take(1))


def _parsed(text: str) -> Any:
    def refuse(_: str) -> None:
        raise ValueError

    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=refuse)
    raise Mismatch
