"""A reply's tokens, read one by one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from ..events import CallPiece, FinishReason
from .detokenizer import Detokenizer, StopStrings
from .parsers.reply_parser import Found, ReplyParser, Thought

if TYPE_CHECKING:
    from .structured.compiler import Matcher


@dataclass(frozen=True)
class Piece:
    """What one token lets us show. The fields are `Delta`'s."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[CallPiece, ...] = ()
    finish_reason: FinishReason | None = None
    stop_string: str | None = None


class OutputProcessor(Protocol):
    """Used on the engine's thread. An exception ends this reply alone."""

    def allowed(self) -> memoryview | None:
        """Which tokens may come next, or None for any: token t is bit t % 8 of byte t // 8.

        There are as many 32-bit words as the model's vocabulary needs.
        """

    def allowed_after(self, tokens: Sequence[int]) -> Iterable[memoryview | None]:
        """What `allowed` would say once each of these had been read, for as long as they could be."""

    def read(self, token: int, *, last: bool) -> Piece:
        """With `last` there is room for no more, and the piece has a finish reason."""


@dataclass(frozen=True)
class TextOutputProcessor:
    characters: Detokenizer
    stops: StopStrings
    bytes_of: Callable[[int], bytes]
    end_ids: frozenset[int]
    matcher: "Matcher | None" = None
    parser: ReplyParser | None = None
    marks: Mapping[int, str] = field(default_factory=dict)  # what the parser is given for these tokens

    def allowed(self) -> memoryview | None:
        return self.matcher.allowed() if self.matcher else None

    def allowed_after(self, tokens: Sequence[int]) -> Iterable[memoryview | None]:
        return self.matcher.allowed_after(tokens) if self.matcher else [None] * len(tokens)

    def read(self, token: int, *, last: bool) -> Piece:
        silent, mark = token in self.end_ids, self.marks.get(token, "")
        ended = silent or bool(self.matcher and self.matcher.advance(token))
        spelled = b"" if silent or mark else self.bytes_of(token)
        text = self.characters.feed(spelled, last=ended or last or bool(mark)) + mark
        if not self.parser:
            return self._piece([text], ended=ended, last=last)
        found = self.parser.feed(text)
        if (ended := ended or self.parser.done) or last:
            found += self.parser.end(cut_off=not ended)
        return self._piece(found, ended=ended, last=last)

    def _piece(self, found: Found, *, ended: bool, last: bool) -> Piece:
        """Stop strings end only the content: in a thought or a call they would leave nothing of use."""
        text, reasoning, calls = "", "", list[CallPiece]()
        for part in found:
            if isinstance(part, Thought):
                reasoning += part.text
            elif isinstance(part, CallPiece):
                text += self.stops.feed("", last=True)
                calls.append(part)
            else:
                text += self.stops.feed(part)
            if self.stops.found:
                break
        if ended or last:
            text += self.stops.feed("", last=True)
        reason: FinishReason | None = "length" if last else None
        if ended or self.stops.found:
            reason = "tool_calls" if self.parser and self.parser.called else "stop"
        return Piece(text, reasoning, tuple(calls), reason, self.stops.found)
