"""The output processor: it turns each sampled token into content, reasoning and tool call deltas."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from ..events import FinishReason, ToolCallPiece
from .detokenizer import Detokenizer, StopStrings
from .parsers.reply_parser import Found, ReasoningPiece, ReplyParser
from .structured.digits import DigitLimit

if TYPE_CHECKING:
    from .structured.compiler import GrammarMatcher


@dataclass(frozen=True)
class OutputPiece:
    """The output that one token releases. The fields are those of `Delta`."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCallPiece, ...] = ()
    finish_reason: FinishReason | None = None
    stop_string: str | None = None


class OutputProcessor(Protocol):
    """One for each request, used on the engine's thread. An exception ends only that request."""

    @property
    def matcher(self) -> "GrammarMatcher | None":
        """The engine asks only if the request has a grammar."""

    def allowed(self) -> memoryview | None:
        """The structured output bitmask, or None to allow every token.

        Token t is bit t % 8 of byte t // 8. There are as many 32-bit words as the vocabulary needs.
        """

    def allowed_after(self, tokens: Sequence[int]) -> Iterable[memoryview | None]:
        """The bitmask after each of these draft tokens, up to the first that the grammar rejects."""

    def read(self, token: int, *, last: bool) -> OutputPiece:
        """Takes the next token. At the length limit (`last`), the piece always has a finish reason."""


@dataclass(frozen=True)
class TextOutputProcessor:
    detokenizer: Detokenizer
    stops: StopStrings
    bytes_of: Callable[[int], bytes]
    eos_ids: frozenset[int]
    matcher: "GrammarMatcher | None" = None
    parser: ReplyParser | None = None
    markers: Mapping[int, str] = field(default_factory=dict)  # marker token id -> its placeholder

    @cached_property
    def _digits(self) -> DigitLimit:
        return DigitLimit(self.bytes_of, self.eos_ids)

    def allowed(self) -> memoryview | None:
        return self._digits.narrowed(self.matcher.allowed()) if self.matcher else None

    def allowed_after(self, tokens: Sequence[int]) -> Iterable[memoryview | None]:
        if not self.matcher:
            return [None] * len(tokens)
        return self._narrowed(tokens, self.matcher.allowed_after(tokens))

    def _narrowed(self, tokens: Sequence[int], masks: Iterable[memoryview]) -> Iterator[memoryview]:
        digits = replace(self._digits)
        for token, mask in zip(tokens, masks, strict=False):
            digits.advance(self.bytes_of(token))
            yield digits.narrowed(mask)

    def read(self, token: int, *, last: bool) -> OutputPiece:
        is_eos, marker = token in self.eos_ids, self.markers.get(token, "")
        ended = is_eos or bool(self.matcher and self.matcher.advance(token))
        spelled = b"" if is_eos or marker else self.bytes_of(token)
        if self.matcher:
            self._digits.advance(spelled)
        text = self.detokenizer.feed(spelled, last=ended or last or bool(marker)) + marker
        if not self.parser:
            return self._piece([text], ended=ended, last=last)
        found = self.parser.feed(text)
        if (ended := ended or self.parser.done) or last:
            found += self.parser.end(cut_off=not ended)
        return self._piece(found, ended=ended, last=last)

    def _piece(self, found: Found, *, ended: bool, last: bool) -> OutputPiece:
        """Stop strings apply only to content: in reasoning or a tool call they would leave nothing of use."""
        text, reasoning, calls = "", "", list[ToolCallPiece]()
        for part in found:
            if isinstance(part, ReasoningPiece):
                reasoning += part.text
            elif isinstance(part, ToolCallPiece):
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
        return OutputPiece(text, reasoning, tuple(calls), reason, self.stops.found)
