"""Models that share a device take turns on it, a step each, in the order that they asked.

On the CPU each has a pool of threads for every core, and two pools at once would stall each other.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition()
_queues: dict[str, deque[object]] = {}


@contextmanager
def turn_on(device: str) -> Iterator[None]:
    """Unlike a lock, it cannot be taken straight back while another thread waits."""
    mine, queue = object(), _queues.setdefault(device, deque())
    try:
        with _changed:
            queue.append(mine)
            _changed.wait_for(lambda: queue[0] is mine)
        yield
    finally:
        with _changed:
            queue.remove(mine)
            _changed.notify_all()
