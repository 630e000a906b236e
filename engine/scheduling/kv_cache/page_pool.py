"""The KV cache's pages (vLLM's blocks): who holds each, and which prefix caching can find again."""

import heapq
from collections import OrderedDict


class PagePool:
    """A page is held, or reusable (unheld, but findable by its key), or free.

    Free pages go out lowest first, so that memory is touched only as far as it is needed. Bookkeeping
    likewise exists only for pages that have been used.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._never_used = 0  # this page and all above it
        self._returned: list[int] = []
        self._holders: dict[int, int] = {}
        self._reusable: OrderedDict[int, None] = OrderedDict()  # the longest unheld first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.capacity - self._never_used + len(self._returned)

    @property
    def reusable(self) -> int:
        return len(self._reusable)

    @property
    def held(self) -> int:
        return len(self._holders)

    def can_supply(self, fresh: int, found: list[int] | None = None) -> bool:
        revived = sum(page in self._reusable for page in found or ())
        return fresh + revived <= self.free + self.reusable

    def take(self) -> int:
        if self._returned:
            page = heapq.heappop(self._returned)
        elif self._never_used < self.capacity:
            page, self._never_used = self._never_used, self._never_used + 1
        else:
            page, _ = self._reusable.popitem(last=False)
            del self._page_by_key[self._key_by_page.pop(page)]
        self._holders[page] = 1
        return page

    def find(self, key: bytes) -> int | None:
        return self._page_by_key.get(key)

    def can_be_found(self, page: int) -> bool:
        return page in self._key_by_page

    def share(self, page: int) -> None:
        self._reusable.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def publish(self, page: int, key: bytes) -> None:
        """Make a full page findable, unless a twin that is in use already is."""
        twin = self._page_by_key.get(key, page)
        if twin in self._reusable:  # it would be evicted sooner than this one
            self.share(twin)
            self.release(twin, keep=False)
        if self._page_by_key.setdefault(key, page) == page:
            self._key_by_page[page] = key

    def release(self, page: int, *, keep: bool = True) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page in self._key_by_page and keep:
            self._reusable[page] = None
            return
        if page in self._key_by_page:
            del self._page_by_key[self._key_by_page.pop(page)]
        heapq.heappush(self._returned, page)
