"""The memory of compiled grammars: what each is charged, and which are kept."""

import re
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...planning.overhead import GRAMMARS_BYTES
from ...units import MIB

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Ordinary grammars have a pool of their own, so that they never wait for large ones.
ORDINARY_POOL_BYTES = GRAMMARS_BYTES // 4
LARGE_POOL_BYTES = GRAMMARS_BYTES - ORDINARY_POOL_BYTES
LARGE_BYTES = 3 * MIB
_MOST_BYTES = LARGE_POOL_BYTES * 15 // 16  # which leaves room for a reply
_BASE_BYTES = 256 << 10
_REPLY_BYTES = 64 << 10
_IDLE_GRAMMARS = 4
# The lexer adds states as text is matched. A bounded string needs new ones for each character.
_BYTES_PER_COUNTED_CHARACTER = 4 << 10
_COUNTS = re.compile(r'(?:"m(?:in|ax)Length": |\{(?:\d*,)?)(\d{1,18})')


def charge_bytes(text: str, compiled_bytes: int) -> int:
    """An estimate of what a grammar grows to, since llguidance does not tell its size."""
    counted = sum(map(int, set(_COUNTS.findall(text))))
    return min(_MOST_BYTES, _BASE_BYTES + compiled_bytes + counted * _BYTES_PER_COUNTED_CHARACTER)


@dataclass(eq=False)
class Compiled:
    """One grammar. Its replies' matchers are copies of `start`, and share its rules and its lexer."""

    size_bytes: int
    start: "LLMatcher | None" = None
    replies: int = 0
    slow_for: int = 0  # how many quick calls must follow a slow one before it counts as quick again
    failed: bool = False  # a lexer that has reached its limit would fail the next reply too

    @property
    def reply_bytes(self) -> int:
        return _REPLY_BYTES + self.size_bytes // 32

    @property
    def held_bytes(self) -> int:
        return self.size_bytes + self.replies * self.reply_bytes


class GrammarPool:
    """By their text. A few that no reply uses are kept, until their memory is needed."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._grammars: OrderedDict[str, Compiled] = OrderedDict()  # the longest unused first
        self._lock = threading.Lock()

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return sum(each.held_bytes for each in self._grammars.values())

    def find(self, text: str, size_bytes: int) -> Compiled:
        """With no room for it, the pool does not keep it, and it lasts only while its matchers do."""
        with self._lock:
            return self._place(text, size_bytes, replies=0) or Compiled(size_bytes)

    def reserve(self, text: str, size_bytes: int) -> bool:
        """Memory for one reply, if there is any."""
        with self._lock:
            return self._place(text, size_bytes, replies=1) is not None

    def release(self, text: str) -> None:
        with self._lock:
            self._grammars[text].replies -= 1

    def _place(self, text: str, size_bytes: int, replies: int) -> Compiled | None:
        grammars = self._grammars
        found = grammars.get(text)
        if found is None or (found.failed and not found.replies):
            found = Compiled(size_bytes)
        others = {key: each for key, each in grammars.items() if key != text}
        room = self._capacity_bytes - found.held_bytes - replies * found.reply_bytes
        room -= sum(each.held_bytes for each in others.values() if each.replies)
        if room < 0:
            return None
        idle = [key for key in reversed(others) if not others[key].replies]
        for count, key in enumerate(idle, 1):
            room -= others[key].size_bytes
            if room < 0 or count >= _IDLE_GRAMMARS:
                del grammars[key]
        grammars[text] = found
        grammars.move_to_end(text)
        found.replies += replies
        return found
