"""A reply's tokens as text, never splitting a character and never leaking the start of a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str] = (), *, drop_leading_space: bool = False) -> None:
        self._stops, self._drop_space = stops, drop_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def feed(self, piece: bytes, *, last: bool = False) -> str:
        """The text that is now safe to show."""
        if piece and self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        text = self._held + self._decoder.decode(piece, final=last)
        # The stop that ends first wins, so the result does not depend on where tokens were cut.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = (
            len(text)
            if last
            else min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        )
        self._held = text[safe:]
        return text[:safe]


def _possible_start(text: str, stop: str) -> int:
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
