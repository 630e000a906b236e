"""N-gram speculation (prompt lookup): drafts what followed the same last tokens earlier in the sequence."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping

from ..scheduling.sequence import Sequence
from .drafter import Drafter, Guess, Rounds, Wish

_INDEXED_A_STEP = 2048  # a long prompt is caught up with over its reply's first steps
_CANDIDATES = 8
# Matches are classed by length, from each of these on. The longest class is not searched for a better one.
_LENGTHS = (2, 3, 4, 6, 10, 20)
# How often the token after such a match is right, until the sequence has a record of its own.
_USUAL_CHANCES = (0.25, 0.45, 0.6, 0.75, 0.85, 0.95)
_LEARNING_RATES = (0.08, 0.12, 0.15, 0.15, 0.08, 0.04)


class NgramIndex:
    """Positions are chained by the hash of the two tokens before them, newest first, as in deflate.

    Every draft is compared with what came, whether or not it was verified. So learning costs no row.
    """

    def __init__(self, most_tokens: int) -> None:
        self._newest = array("i", [0]) * (most_tokens | 1)  # by hash; no position below 2 is indexed
        self._older = array("i", [0]) * most_tokens  # by position
        self._indexed, self._seen = 2, 0
        # The `_length` tokens before position `_source` equal the last that were seen.
        self._source = self._length = 0
        self._chances = list(_USUAL_CHANCES)

    def drafts(self, tokens: "array[int]", most: int) -> Iterator[tuple[int, float]]:
        """Each comes with the chance that it is right, if those before it are. `tokens` may only grow."""
        self._learn(tokens)
        self._index(tokens)
        if self._length < _LENGTHS[-1]:
            self._search(tokens)
        period = len(tokens) - self._source  # a match that runs into the end repeats itself
        return (
            (tokens[self._source + ahead % period], self._chances[_class_of(self._length + ahead)])
            for ahead in range(most if self._length else 0)
        )

    def _learn(self, tokens: "array[int]") -> None:
        while self._length and self._seen < len(tokens):
            hit, kind = tokens[self._source] == tokens[self._seen], _class_of(self._length)
            self._chances[kind] += _LEARNING_RATES[kind] * (hit - self._chances[kind])
            self._source, self._seen = self._source + 1, self._seen + 1
            self._length = self._length + 1 if hit else 0
        self._seen = len(tokens)

    def _slot(self, tokens: "array[int]", position: int) -> int:
        return (tokens[position - 2] * 1_000_003 + tokens[position - 1]) % len(self._newest)

    def _index(self, tokens: "array[int]") -> None:
        newest, older = self._newest, self._older
        for position in range(self._indexed, min(len(tokens), self._indexed + _INDEXED_A_STEP)):
            slot = self._slot(tokens, position)
            older[position], newest[slot], self._indexed = newest[slot], position, position + 1

    def _search(self, tokens: "array[int]") -> None:
        source = self._newest[self._slot(tokens, len(tokens))] if len(tokens) > 2 else 0
        for _ in range(_CANDIDATES):
            if not source:
                return
            length, most = 0, min(source, _LENGTHS[-1])
            while length < most and tokens[source - 1 - length] == tokens[-1 - length]:
                length += 1
            if length >= _LENGTHS[0] and length > self._length:
                self._source, self._length = source, length
            source = self._older[source]


def _class_of(length: int) -> int:
    return bisect_right(_LENGTHS, length) - 1


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        self._indexes: dict[Sequence, NgramIndex] = {}

    def rounds(self, wishes: Mapping[Sequence, Wish], most: int) -> Rounds:
        kept, self._indexes = {each: self._indexes.get(each) for each in wishes}, {}
        self._indexes = {each: index or NgramIndex(wishes[each].most_tokens) for each, index in kept.items()}
        drafts = {each: [*index.drafts(each.tokens, most)] for each, index in self._indexes.items()}
        for ahead in range(max(map(len, drafts.values()), default=0)):
            yield {each: Guess(*found[ahead]) for each, found in drafts.items() if found}

    def forget(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)
