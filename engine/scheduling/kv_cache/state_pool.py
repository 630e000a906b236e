"""The slots that hold linear-attention states, and the snapshots that prefix caching resumes from."""

from array import array
from typing import NamedTuple

from ....kernels.layouts import PAGE_TOKENS
from ...planning.plan import Capacity
from ..sequence import Chunk, Sequence
from .page_pool import PagePool

# A snapshot costs its prompt one more step, so it must stand to save this many tokens.
_LEAST_SAVED_TOKENS = 128


def snapshot_positions(sequence: Sequence) -> list[int]:
    """Where other prompts are likely to part from this one, rounded down to whole pages.

    The next turn shares all up to the end of the last message, though its template may rewrite what follows.
    Another conversation may share the first message, which is often a long system prompt.
    """
    ends = [at + 1 for at in range(sequence.prompt_length - 1) if sequence.tokens[at] in sequence.turn_ends]
    positions = ends[-1:]
    if not ends or sequence.prompt_length - ends[-1] > _LEAST_SAVED_TOKENS:
        positions.append(sequence.prompt_length - 1)
    if ends and _LEAST_SAVED_TOKENS <= ends[0] < ends[-1]:
        positions.insert(0, ends[0])
    return [position - position % PAGE_TOKENS for position in positions]


class _Origin(NamedTuple):
    """Of a prompt's last snapshot."""

    rest: "array[int]"  # of that prompt, but for its last token, which may merge with what follows
    turn_start: int


class StatePool:
    """A step reads a sequence's state from one slot and writes it to another, which is usually the same.

    So nothing is ever copied: a snapshot is a slot that was given the key of the page that ends there, and
    that its sequence then left behind.

    The prompts of a loop of tool calls each extend the last, and are one turn. When the user next speaks, a
    template may rewrite all of them, so the snapshot at which their turn started must outlive theirs.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._keeps = bool(capacity.snapshots)
        self.pool = PagePool(capacity.states)
        self._origins: dict[int, _Origin] = {}  # by slot

    def reusable_pages(self, sequence: Sequence, most: int) -> int:
        """The longest prefix, of up to `most` pages, that has a snapshot."""
        found = (pages for pages in range(most, 0, -1) if self.pool.find(sequence.key(pages - 1)) is not None)
        return next(found, 0)

    def start(self, sequence: Sequence) -> None:
        sequence.snapshots = snapshot_positions(sequence) if self._keeps else []
        sequence.turn_start = max(sequence.snapshots, default=0)
        if sequence.computed:
            slot = self.pool.find(sequence.key(sequence.computed // PAGE_TOKENS - 1))
            assert slot is not None
            self.pool.share(slot)
            sequence.slots = (slot, slot)
            origin, at = self._origins.get(slot), sequence.computed
            if origin and sequence.tokens[at : at + len(origin.rest)] == origin.rest:
                sequence.turn_start = origin.turn_start

    def extend(self, sequence: Sequence, count: int) -> int:
        """A slot to write to, and how many of `count` tokens come before the next snapshot.

        With no slot to spare it is none, and the sequence waits for this step to give some back. The first
        to ask always finds one, since there are more slots than sequences.
        """
        slot = sequence.slots[0]
        if slot < 0 or self.pool.can_be_found(slot):
            if not self.pool.can_supply(1):
                return 0
            sequence.slots = (slot, self.pool.take())
        return min([count, *(at - sequence.computed for at in sequence.snapshots if at > sequence.computed)])

    def commit(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        read, written = sequence.slots
        if 0 <= read != written:
            self.pool.release(read)
        sequence.slots = (written, written)
        if chunk.end in sequence.snapshots:
            self._keep(sequence, written, chunk.end)

    def _keep(self, sequence: Sequence, slot: int, position: int) -> None:
        self.pool.publish(slot, sequence.key(position // PAGE_TOKENS - 1))
        self._origins.pop(slot, None)
        if position == sequence.snapshots[-1]:
            rest = sequence.tokens[position : sequence.prompt_length - 1]
            self._origins[slot] = _Origin(rest, sequence.turn_start)
        for at in (*sequence.snapshots, sequence.turn_start):
            earlier = self.pool.find(sequence.key(at // PAGE_TOKENS - 1)) if 0 < at < position else None
            if earlier is not None:
                self.pool.share(earlier)  # which makes it the last to be forgotten
                self.pool.release(earlier)

    def release(self, sequence: Sequence) -> None:
        for slot in set(sequence.slots) - {-1}:
            self.pool.release(slot)
        sequence.slots = (-1, -1)
