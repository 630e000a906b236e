"""Continuous batching over a paged cache."""

from collections import deque
from itertools import takewhile

from ...kernels.layouts import PAGE_TOKENS
from ..planning.plan import Capacity, pages_for
from .pages import PagePool
from .sequence import Chunk, Sequence
from .windows import Windows


class Scheduler:
    """First come, first served.

    When pages run out, the newest sequence is set aside and later recomputed. The cache holds one whole
    context, so the oldest always finishes.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.pool = PagePool(capacity.pages)
        self.windows = Windows(capacity) if capacity.windows else None
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.set_aside_count = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release(sequence)
        else:
            self.waiting.remove(sequence)

    def next_batch(self) -> list[Chunk]:
        self._make_room_for_new_tokens()
        budget, chunks = self._capacity.step_tokens, []
        # Decoding goes first, so that a long prompt never holds up a stream.
        queue = deque(sorted(self.running, key=lambda sequence: sequence.pending > 1))
        while budget and (sequence := queue.popleft() if queue else self._admit()):
            count = min(budget, sequence.pending)
            if self.windows:
                count = self.windows.extend(sequence, count, self.running)
            chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
            budget -= count
        return chunks

    def commit(self, chunks: list[Chunk]) -> None:
        """These tokens are now in the cache."""
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.computed = chunk.end
            for index in chunk.filled_pages:
                self.pool.publish(sequence.pages[index], sequence.key(index))
            if self.windows:
                self.windows.commit(chunk)

    def _make_room_for_new_tokens(self) -> None:
        for outgrown in [s for s in self.running if s.short and len(s.tokens) > self._capacity.short_tokens][
            ::-1
        ]:
            self._set_aside(outgrown)
        while self.windows and not self.windows.have_room(self.running):
            self._set_aside(self.running[-1])
        for sequence in self.running:  # only the end of the list is ever removed meanwhile
            if len(sequence.pages) < pages_for(len(sequence.tokens)):
                while sequence.pages and not self.pool.can_supply(1):
                    self._set_aside(self.running[-1])
                if sequence.pages:
                    sequence.pages.append(self.pool.take())

    def _admit(self) -> Sequence | None:
        """Start the next in line, if there are pages for all of its tokens."""
        if not self.waiting or len(self.running) == self._capacity.sequences:
            return None
        sequence = self.waiting[0]
        if self.windows and not self.windows.have_room([*self.running, sequence]):
            return None
        sequence.set_short(len(sequence.tokens) <= self._capacity.short_tokens)
        # The last token always runs, because its logits are needed.
        most = (len(sequence.tokens) - 1) // PAGE_TOKENS if self._capacity.reuses_pages else 0
        lookups = (self.pool.find(sequence.key(index)) for index in range(most))
        found = [page for page in takewhile(lambda page: page is not None, lookups) if page is not None]
        if self.windows:
            del found[self.windows.reusable_pages(sequence, len(found)) :]
        fresh = pages_for(len(sequence.tokens)) - len(found)
        if not self.pool.can_supply(fresh, found):
            return None
        for page in found:
            self.pool.share(page)
        sequence.pages.extend([*found, *(self.pool.take() for _ in range(fresh))])
        sequence.computed = len(found) * PAGE_TOKENS
        if self.windows:
            self.windows.start(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.running.append(self.waiting.popleft())
        return sequence

    def _set_aside(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.set_aside_count += 1

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if self.windows:
            self.windows.release(sequence)
        # Last page first, so that a prefix outlives its continuation.
        while sequence.pages:
            self.pool.release(sequence.pages.pop())
        sequence.computed = 0
