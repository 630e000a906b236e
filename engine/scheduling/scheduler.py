"""Continuous batching over a paged KV cache, with chunked prefill, prefix caching and preemption."""

from collections import OrderedDict, deque
from dataclasses import replace
from itertools import takewhile

from ...kernels.layouts import PAGE_TOKENS
from ..planning.plan import Capacity, pages_for
from .kv_cache.page_pool import PagePool
from .kv_cache.sliding_window import SlidingWindowPool
from .kv_cache.state_pool import StatePool
from .sequence import Chunk, Sequence

# Prompt logprobs take turns of one row for each sequence of the plan, and each turn reads lm_head.
_MOST_SCORING_TURNS = 8


class Scheduler:
    """First come, first served.

    When the KV cache is full, the newest sequence is preempted and later recomputed. The cache holds one
    whole context, so the oldest always finishes.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.pool = PagePool(capacity.pages)
        self.windows = SlidingWindowPool(capacity) if capacity.windows else None
        self.states = None if capacity.snapshots is None else StatePool(capacity)
        self._other_pools = [pool for pool in (self.windows, self.states) if pool]
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # a queue that any may leave
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self.prompt_tokens = self.cached_tokens = 0  # of all the sequences that have started
        # It found too few pages. Looking again takes as long as its prompt, so that waits for a change.
        self._stuck: Sequence | None = None

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
            self._stuck = None if sequence is self._stuck else self._stuck
        else:
            self._release(sequence)

    def next_batch(self) -> list[Chunk]:
        self._make_room_for_new_tokens()
        budget, scores, chunks = self._capacity.step_tokens, self._most_scores(), []
        # Decoding goes first, so that a long prompt never holds up a stream.
        queue = deque(sorted(self.running, key=lambda sequence: sequence.pending > 1))
        while budget and (sequence := queue.popleft() if queue else self._admit()):
            count = min(budget, sequence.pending)
            if len(sequence.unscored) > scores:
                count = min(count, sequence.unscored.start + scores - sequence.computed)
            if count and self.states:
                count = self.states.extend(sequence, count)
            if not count:
                continue
            if self.windows:
                count = self.windows.extend(sequence, count, self.running)
            chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
            budget, scores = budget - count, scores - len(chunks[-1].scored)
        return chunks

    def _most_scores(self) -> int:
        """A prompt token with a logprob costs more than others, so beside a stream a step takes fewer."""
        tokens = self._capacity.step_tokens
        if any(sequence.generated for sequence in self.running):
            return min(-(-tokens // 2), _MOST_SCORING_TURNS * self._capacity.sequences)
        return tokens

    def extend(self, chunk: Chunk, drafts: list[int]) -> Chunk:
        """A decoding chunk, with as many of these draft tokens as there are pages to spare for.

        Once it has been committed, and its sequence has its new tokens, it must be settled.
        """
        sequence, capacity, pool = chunk.sequence, self._capacity, self.pool
        room = (len(sequence.pages) + pool.free + pool.reusable) * PAGE_TOKENS
        # Past its short tokens, a sequence is computed again with LongRoPE's other frequencies.
        room = min(room, capacity.context_tokens, capacity.short_tokens if sequence.short else room)
        count = min(len(drafts), room - chunk.end)
        if self.windows:
            count = self.windows.extend(sequence, 1 + count, self.running) - 1
        while len(sequence.pages) < pages_for(chunk.end + count):
            sequence.pages.append(pool.take())
        return replace(chunk, drafts=tuple(drafts[:count]))

    def settle(self, chunk: Chunk) -> int:
        """Keeps the draft tokens that were accepted, and says how many. The rest leave no page."""
        sequence = chunk.sequence
        accepted = Chunk(sequence, chunk.end, max(chunk.end, len(sequence.tokens) - 1))
        self.commit([accepted])
        while len(sequence.pages) > pages_for(accepted.end):
            self.pool.release(sequence.pages.pop())
        if self.windows:
            self.windows.trim(sequence)
        return accepted.size

    def commit(self, chunks: list[Chunk]) -> None:
        """These tokens are now in the KV cache, not counting draft tokens."""
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.computed, sequence.unscored = chunk.end, sequence.unscored[len(chunk.scored) :]
            for index in chunk.filled_pages:
                self.pool.publish(sequence.pages[index], sequence.key(index))
                if self._stuck and self._stuck.has_page(index, sequence.key(index)):
                    self._stuck = None
            for pool in self._other_pools:
                pool.commit(chunk)

    def _make_room_for_new_tokens(self) -> None:
        for sequence in self.running[::-1]:
            if sequence.short and len(sequence.tokens) > self._capacity.short_tokens:
                self._preempt(sequence)
        while self.windows and not self.windows.have_room(self.running):
            self._preempt(self.running[-1])
        for sequence in self.running:  # only the end of the list is ever removed meanwhile
            if len(sequence.pages) < pages_for(len(sequence.tokens)):
                while sequence.pages and not self.pool.can_supply(1):
                    self._preempt(self.running[-1])
                if sequence.pages:
                    sequence.pages.append(self.pool.take())

    def _admit(self) -> Sequence | None:
        """Start the next in line, if there are pages for all of its tokens."""
        if not self.waiting or len(self.running) == self._capacity.sequences:
            return None
        sequence = next(iter(self.waiting))
        if sequence is self._stuck or (
            self.windows and not self.windows.have_room([*self.running, sequence])
        ):
            return None
        sequence.set_short(len(sequence.tokens) <= self._capacity.short_tokens)
        # A token whose logits are needed always runs: the last, and any that is yet to give a score.
        first_needed = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        most = first_needed // PAGE_TOKENS if self._capacity.prefix_caching else 0
        lookups = (self.pool.find(sequence.key(index)) for index in range(most))
        found = [page for page in takewhile(lambda page: page is not None, lookups) if page is not None]
        while (usable := self._reusable_pages(sequence, len(found))) < len(found):
            del found[usable:]
        fresh = pages_for(len(sequence.tokens)) - len(found)
        if not self.pool.can_supply(fresh, found):
            self._stuck = sequence
            return None
        for page in found:
            self.pool.share(page)
        sequence.pages.extend([*found, *(self.pool.take() for _ in range(fresh))])
        sequence.computed = len(found) * PAGE_TOKENS
        for pool in self._other_pools:
            pool.start(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.prompt_tokens += sequence.prompt_length
            self.cached_tokens += sequence.computed
        del self.waiting[sequence]
        self.running.append(sequence)
        return sequence

    def _reusable_pages(self, sequence: Sequence, most: int) -> int:
        """A cached prefix also needs its sliding window and its linear-attention state."""
        return min((pool.reusable_pages(sequence, most) for pool in self._other_pools), default=most)

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._stuck = None
        for pool in self._other_pools:
            pool.release(sequence)
        # Last page first, so that a prefix outlives its continuation.
        while sequence.pages:
            self.pool.release(sequence.pages.pop())
        sequence.computed = 0
