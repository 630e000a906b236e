"""The pages of windowed layers, which a sequence lets go of as its window moves on."""

from collections.abc import Iterable

from ....kernels.layouts import PAGE_TOKENS
from ...planning.plan import WINDOW_MARGIN_TOKENS, Capacity, pages_for
from ..sequence import Chunk, Sequence
from .page_pool import PagePool


class SlidingWindowPool:
    """Each running sequence has a claim to the pages of one window, or of all its tokens if those are fewer.

    That is always enough to advance by a token. A longer chunk borrows what is unclaimed, for one step.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._tokens, self._most = capacity.window_tokens, capacity.pages_per_window
        self._claimable = capacity.windows * self._most
        self.pool = PagePool(capacity.window_pages)

    def _claim(self, sequence: Sequence) -> int:
        return min(self._most, pages_for(len(sequence.tokens)))

    def _spare(self, running: Iterable[Sequence]) -> int:
        held = ((len(s.window_pages) - s.window_start, self._claim(s)) for s in running)
        return self.pool.capacity - sum(map(max, held))

    def _first_seen(self, position: int) -> int:
        """The first page that the token at `position` attends to."""
        return max(0, position - self._tokens + 1) // PAGE_TOKENS

    def have_room(self, running: list[Sequence]) -> bool:
        return sum(map(self._claim, running)) <= self._claimable and self._spare(running) >= 0

    def reusable_pages(self, sequence: Sequence, most: int) -> int:
        """The longest prefix, of up to `most` pages, whose last window can be found."""
        longest = run_start = 0
        for index in range(most):
            if self.pool.find(sequence.key(index)) is None:
                run_start = index + 1
            elif run_start <= self._first_seen((index + 1) * PAGE_TOKENS):
                longest = index + 1
        return longest

    def start(self, sequence: Sequence) -> None:
        """Take up the window before the tokens that count as computed."""
        sequence.window_start = first = self._first_seen(sequence.computed)
        sequence.window_pages.extend([0] * first)
        for index in range(first, sequence.computed // PAGE_TOKENS):
            page = self.pool.find(sequence.key(index))
            assert page is not None
            self.pool.share(page)
            sequence.window_pages.append(page)

    def room(self, sequence: Sequence, count: int, running: list[Sequence]) -> int:
        """For how many of `count` more tokens there are pages."""
        most_pages = sequence.window_start + self._claim(sequence)
        if pages_for(sequence.computed + count) > most_pages:
            return min(count, (most_pages + self._spare(running)) * PAGE_TOKENS - sequence.computed)
        return count

    def extend(self, sequence: Sequence, count: int, running: list[Sequence]) -> int:
        """Pages for up to `count` more tokens. Says for how many."""
        count = self.room(sequence, count, running)
        while len(sequence.window_pages) < pages_for(sequence.computed + count):
            sequence.window_pages.append(self.pool.take())
        return count

    def commit(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        for index in chunk.filled_pages:
            self.pool.publish(sequence.window_pages[index], sequence.key(index))
        while sequence.window_start < self._first_seen(chunk.end - WINDOW_MARGIN_TOKENS):
            # A next turn continues the reply or else the prompt, which a reply's middle must not evict.
            in_prompt = sequence.window_start * PAGE_TOKENS < sequence.prompt_length
            self.pool.release(sequence.window_pages[sequence.window_start], keep=in_prompt)
            sequence.window_start += 1

    def trim(self, sequence: Sequence) -> None:
        """Let go of the pages that only rejected draft tokens reached."""
        while len(sequence.window_pages) > pages_for(sequence.computed):
            self.pool.release(sequence.window_pages.pop())

    def release(self, sequence: Sequence) -> None:
        for page in sequence.window_pages[sequence.window_start :]:
            self.pool.release(page)
        del sequence.window_pages[:]
        sequence.window_start = 0
