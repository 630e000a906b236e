"""Continuous batching over a paged KV cache, with chunked prefill, prefix caching and preemption."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile

from ...kernels.layouts import PAGE_TOKENS
from ..planning.plan import Capacity, pages_for
from .kv_cache.page_pool import PagePool
from .kv_cache.sliding_window import SlidingWindowPool
from .kv_cache.state_pool import StatePool
from .sequence import Chunk, Sequence
from .waiting_queue import WaitingQueue

# Prompt logprobs take turns of one row for each sequence of the plan, and each turn reads lm_head.
_MOST_SCORING_TURNS = 8


class Scheduler:
    """Requests share the sequences equally, and short prompts pass long ones without starving them.

    When the KV cache is full, the newest sequence of the request that has most is preempted and later
    recomputed. The cache holds one whole context, so the oldest always finishes.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.pool = PagePool(capacity.pages)
        self.windows = SlidingWindowPool(capacity) if capacity.windows else None
        self.states = None if capacity.snapshots is None else StatePool(capacity)
        self._other_pools = [pool for pool in (self.windows, self.states) if pool]
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self.prompt_tokens = self.cached_tokens = 0  # of all the sequences that have started
        # They found too few pages. Looking again takes as long as a prompt, so that waits for a change.
        self._stuck = set[Sequence]()
        self._arrivals = 0

    def add(self, sequence: Sequence) -> None:
        sequence.arrival, self._arrivals = self._arrivals, self._arrivals + 1
        self.waiting.add(sequence, self._uncached(sequence))

    def remove(self, sequence: Sequence) -> None:
        """Harmless if it was never added."""
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            self._stuck.discard(sequence)
        elif sequence in self.running:
            self._release(sequence)

    def next_batch(self) -> list[Chunk]:
        """It is empty only if every sequence that could run is paused, or waits for a picture."""
        self._make_room_for_new_tokens()
        while self.waiting and self._admit():
            pass
        budget, scores, chunks = self._capacity.step_tokens, self._most_scores(), []
        ready = [sequence for sequence in self.running if sequence.pending > sequence.paused]
        prompts = [sequence for sequence in ready if sequence.pending > 1]
        others = sorted(prompts[1:], key=lambda sequence: sequence.pending)
        # Decoding goes first, so that a long prompt never holds up a stream.
        for sequence in (*(each for each in ready if each.pending == 1), *prompts[:1], *others):
            count, most_scores = min(budget, sequence.pending - sequence.paused), scores
            if others and sequence is prompts[0]:  # the oldest leaves up to half to those that end sooner
                shorter = [other for other in others if other.pending < sequence.pending]
                count = min(count, budget - min(budget // 2, sum(other.pending for other in shorter)))
                most_scores -= min(scores // 2, sum(len(other.unscored) for other in shorter))
            if len(sequence.unscored) > most_scores:
                count = min(count, sequence.unscored.start + most_scores - sequence.computed)
            if sequence.pictures:
                count = self._around_pictures(sequence, count, budget)
            if count and self.states:
                count = self.states.extend(sequence, count)
            if not count:
                continue
            if self.windows:
                count = self.windows.extend(sequence, count, self.running)
            chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
            budget, scores = budget - count, scores - len(chunks[-1].scored)
        return chunks

    def _around_pictures(self, sequence: Sequence, count: int, budget: int) -> int:
        """A chunk stops before a picture that is not encoded yet, and may have to take a tile whole."""
        start, end = sequence.computed, sequence.computed + count
        for picture in (each for each in sequence.pictures if each.end > start):
            first = max(start, picture.starts[0])
            if first >= end:
                break
            if picture.digest not in sequence.picture_rows:
                return first - start
            if self._capacity.whole_tiles:
                needed = max(end, picture.end) - start
                if self.windows:
                    budget = self.windows.room(sequence, budget, self.running)
                if picture.end - start > budget:
                    return first - start
                end = start + min(needed, budget)
        return end - start

    @contextmanager
    def batch_ahead(self) -> Iterator[list[Chunk]]:
        """The next batch, while every running sequence waits for a token. Meanwhile a 0 stands for each.

        It is empty if a sequence might have to start or be preempted, which takes its real tokens.
        """
        running = [*self.running]
        for sequence in running:
            sequence.tokens.append(0)
        try:
            new_pages = sum(len(each.pages) < pages_for(len(each.tokens)) for each in running)
            has_room = self.pool.can_supply(new_pages) and (
                not self.windows or self.windows.have_room(running)
            )
            outgrown = any(each.short and len(each.tokens) > self._capacity.short_tokens for each in running)
            yield self.next_batch() if has_room and not (self.waiting or outgrown) else []
        finally:
            for sequence in running:
                sequence.tokens.pop()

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
        count = self._borrow(chunk.sequence, chunk.end, len(drafts))
        return replace(chunk, drafts=tuple(drafts[:count]))

    @contextmanager
    def looking_ahead(self, sequence: Sequence, count: int) -> Iterator[int]:
        """Lends a drafter pages for up to so many tokens after the sequence's last. It gives how many."""
        held = len(sequence.pages), len(sequence.window_pages)
        try:
            yield self._borrow(sequence, len(sequence.tokens), count)
        finally:
            while len(sequence.pages) > held[0]:
                self.pool.release(sequence.pages.pop())
            while self.windows and len(sequence.window_pages) > held[1]:
                self.windows.pool.release(sequence.window_pages.pop())

    def _borrow(self, sequence: Sequence, end: int, count: int) -> int:
        capacity, pool = self._capacity, self.pool
        room = (len(sequence.pages) + pool.free + pool.reusable) * PAGE_TOKENS
        # Past its short tokens, a sequence is computed again with LongRoPE's other frequencies.
        room = min(room, capacity.context_tokens, capacity.short_tokens if sequence.short else room)
        count, pending = min(count, room - end), end - sequence.computed
        if self.windows:
            count = self.windows.extend(sequence, pending + count, self.running) - pending
        while len(sequence.pages) < pages_for(end + count):
            sequence.pages.append(pool.take())
        return count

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
                self._stuck -= {each for each in self._stuck if each.has_page(index, sequence.key(index))}
            for pool in self._other_pools:
                pool.commit(chunk)

    def _make_room_for_new_tokens(self) -> None:
        for sequence in self.running[::-1]:
            if sequence.short and len(sequence.tokens) > self._capacity.short_tokens:
                self._preempt(sequence)
        while self.windows and not self.windows.have_room(self.running):
            self._preempt(_victim(self.running))
        for sequence in [*self.running]:
            while 0 < len(sequence.pages) < pages_for(len(sequence.tokens)):
                while sequence.pages and not self.pool.can_supply(1):
                    self._preempt(_victim(self.running))
                if sequence.pages:
                    sequence.pages.append(self.pool.take())

    def _admit(self) -> bool:
        """Starts the head of the queue, or else the shortest prompt if that takes no room from the head."""
        shares, step_tokens = _shares(self.running), self._capacity.step_tokens
        head = self.waiting.head(shares)
        if len(self.running) == self._capacity.sequences and max(shares.values()) < shares[head.group] + 2:
            return False
        # A prompt that would get no tokens yet would only keep a place and pages from a short one.
        prompts = [sequence for sequence in self.running if sequence.pending > 1]
        due = self._backlog([each for each in prompts if each.arrival < head.arrival]) < step_tokens
        if due and self._start(head):
            return True
        shortest = self.waiting.shortest(shares)
        sooner = [each for each in prompts if each.pending <= self.waiting.uncached[shortest]]
        if 2 * self._backlog(sooner) >= step_tokens:
            return False
        return (not due if shortest is head else self._leaves_room(shortest, head)) and self._start(shortest)

    def _backlog(self, prompts: list[Sequence]) -> int:
        """How many tokens of a step these could use."""
        scored = sum(each.pending for each in prompts if each.unscored)
        return sum(each.pending for each in prompts) - max(0, scored - self._most_scores())

    def _leaves_room(self, passer: Sequence, head: Sequence) -> bool:
        """Whether the head could start beside all who passed it, once those who came before it have ended."""
        together = [*(each for each in self.running if each.arrival > head.arrival), passer, head]
        if sum(pages_for(len(each.tokens)) for each in together) > self.pool.capacity:
            return False
        return not self.windows or self.windows.have_room(together)

    def _most_cached_pages(self, sequence: Sequence) -> int:
        """A token whose logits are needed always runs: the last, and any that is yet to give a score."""
        first_needed = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        return first_needed // PAGE_TOKENS if self._capacity.prefix_caching else 0

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        sequence.set_short(len(sequence.tokens) <= self._capacity.short_tokens)
        lookups = (self.pool.find(sequence.key(index)) for index in range(self._most_cached_pages(sequence)))
        return [page for page in takewhile(lambda page: page is not None, lookups) if page is not None]

    def _uncached(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - len(self._cached_pages(sequence)) * PAGE_TOKENS

    def _can_share_soon(self, sequence: Sequence, page: int) -> bool:
        """Whether a running prompt is yet to compute this page. A short prompt waits only for its own kin."""
        if page == self._most_cached_pages(sequence):
            return False
        short = 2 * (len(sequence.tokens) - page * PAGE_TOKENS) <= self._capacity.step_tokens
        return any(
            other.computed // PAGE_TOKENS <= page and other.has_page(page, sequence.key(page))
            for other in self.running
            if other.pending > 1 and (other.group is sequence.group or not short)
        )

    def _make_room(self, sequence: Sequence, found: list[int]) -> bool:
        """For a place and all of its pages, it may preempt requests that run two more than its own does."""
        staying, victims = [*self.running], list[Sequence]()
        fresh = pages_for(len(sequence.tokens)) - len(found)
        has_pages = self.pool.can_supply(fresh, found)
        while not (
            has_pages
            and len(staying) < self._capacity.sequences
            and (not self.windows or self.windows.have_room([*staying, sequence]))
        ):
            shares = _shares(staying)
            if max(shares.values(), default=0) < shares[sequence.group] + 2:
                if not has_pages:
                    self._stuck.add(sequence)
                return False
            victims.append(_victim(staying))
            staying.remove(victims[-1])
            if not has_pages:
                has_pages = (
                    len(set(found).union(*(each.pages for each in staying))) + fresh <= self.pool.capacity
                )
        for victim in victims:
            self._preempt(victim)
        return True

    def _start(self, sequence: Sequence) -> bool:
        """If there are pages for all of its tokens."""
        if sequence in self._stuck:
            return False
        if self.windows and not self.windows.have_room([*_one_of_each(self.running), sequence]):
            return False
        found = self._cached_pages(sequence)
        if self._can_share_soon(sequence, len(found)):
            return False
        while (usable := self._reusable_pages(sequence, len(found))) < len(found):
            del found[usable:]
        if not self._make_room(sequence, found):
            return False
        fresh = pages_for(len(sequence.tokens)) - len(found)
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
        self.waiting.remove(sequence, had_turn=True)
        self.running.append(sequence)
        return True

    def _reusable_pages(self, sequence: Sequence, most: int) -> int:
        """A cached prefix also needs its sliding window and its linear-attention state."""
        return min((pool.reusable_pages(sequence, most) for pool in self._other_pools), default=most)

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.add(sequence, self._uncached(sequence), first=True)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.waiting.reconsider()
        self._stuck.clear()
        for pool in self._other_pools:
            pool.release(sequence)
        # Last page first, so that a prefix outlives its continuation.
        while sequence.pages:
            self.pool.release(sequence.pages.pop())
        sequence.computed = 0


def _shares(running: list[Sequence]) -> Counter[object]:
    return Counter(sequence.group for sequence in running)


def _victim(running: list[Sequence]) -> Sequence:
    """The newest of the request that runs most. It is never the oldest of all, unless that runs alone."""
    shares = _shares(running)
    return max(reversed(running), key=lambda sequence: shares[sequence.group])


def _one_of_each(running: list[Sequence]) -> list[Sequence]:
    """Each request's oldest, which is never preempted to let another start."""
    return [*{sequence.group: sequence for sequence in reversed(running)}.values()]
