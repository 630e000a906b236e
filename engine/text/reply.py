"""A reply's tokens, read one by one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..events import CallPiece, FinishReason
from .stream import TextStream


@dataclass(frozen=True)
class Piece:
    """What one token lets us show. The fields are `Delta`'s."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[CallPiece, ...] = ()
    finish_reason: FinishReason | None = None
    stop_string: str | None = None


class Reply(Protocol):
    """Used on the engine's thread. An exception ends this reply alone."""

    def allowed(self) -> memoryview | None:
        """Which tokens may come next, or None for any: token t is bit t % 8 of byte t // 8.

        There are as many 32-bit words as the model's vocabulary needs.
        """

    def read(self, token: int, *, last: bool) -> Piece:
        """With `last` there is room for no more, and the piece has a finish reason."""


@dataclass(frozen=True)
class PlainReply:
    text: TextStream
    bytes_of: Callable[[int], bytes]
    end_ids: frozenset[int]

    def allowed(self) -> None:
        return None

    def read(self, token: int, *, last: bool) -> Piece:
        ended = token in self.end_ids
        text = self.text.feed(b"" if ended else self.bytes_of(token), last=ended or last)
        return Piece(text, finish_reason="stop" if ended or self.text.stopped else "length" if last else None)
