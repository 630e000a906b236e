"""Text that is still arriving, for parsers written as generators: they yield to wait for more.

Nothing is read twice, so parsing is linear, and no decision depends on where the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from ..detokenizer import possible_start

T = TypeVar("T")
Waits = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Mismatch(Exception):
    """The text began like a tool call, but is not one."""


class Cursor:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._taken: list[str] = []
        self.ended = False
        self.cut_off = False  # it ended at the token limit

    def extend(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def taken(self) -> str:
        """Returns all that was read since the previous call of this method."""
        taken, self._taken = self._taken, []
        return "".join(taken)

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self._taken.append(text)
        return text

    def peek(self) -> Waits[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, literal: str) -> Waits[bool]:
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self.ended or not literal.startswith(ahead):
                return False
            yield
        return True

    def accept(self, literal: str) -> Waits[bool]:
        if seen := (yield from self.sees(literal)):
            self.take(len(literal))
        return seen

    def expect(self, literal: str) -> Waits[None]:
        if not (yield from self.accept(literal)):
            raise Mismatch

    def rest_begins(self, literal: str) -> bool:
        """Whether the text has ended, and what is left of it is a prefix of `literal`."""
        return self.ended and literal.startswith(self._text[self._at :])

    def run(self, pattern: re.Pattern[str], sink: Sink) -> Waits[None]:
        """Reads a run of characters into `sink`. `pattern` must have the form `[...]*`."""
        while (yield from self.peek()) and (found := pattern.match(self._text, self._at)) and found[0]:
            sink(self.take(len(found[0])))

    def space(self) -> Waits[str]:
        pieces: list[str] = []
        yield from self.run(_SPACE, pieces.append)
        return "".join(pieces)

    def until(self, literals: Sequence[str], sink: Sink, *, to_end: bool = True) -> Waits[str | None]:
        """Reads into `sink` up to the first of `literals`, and returns that, or None at the end of the text.

        Without `to_end`, what may be the start of a literal is left unread even at the end.
        """
        pattern = re.compile("|".join(map(re.escape, literals)) or "(?!)")
        while not (found := pattern.search(self._text, self._at)):
            safe = possible_start(self._text, () if self.ended and to_end else literals, self._at)
            sink(self.take(safe - self._at))
            if self.ended:
                return None
            yield
        sink(self.take(found.start() - self._at))
        return found[0]
