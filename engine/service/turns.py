"""Models that share a device take turns on it, a step each, in the order that they asked.

On the CPU each has a pool of threads for every core, and two pools at once would stall each other.
"""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..planning.plan import Plan

_changed = threading.Condition()
_queues: dict[tuple[int, str], deque[object]] = {}  # by process too, since a fork copies the waiting


@contextmanager
def turn_on(device: str) -> Iterator[None]:
    """Unlike a lock, it cannot be taken straight back while another thread waits."""
    mine, queue = object(), _queues.setdefault((os.getpid(), device), deque())
    try:
        with _changed:
            queue.append(mine)
            _changed.wait_for(lambda: queue[0] is mine)
        yield
    finally:
        with _changed:
            queue.remove(mine)
            _changed.notify_all()


@contextmanager
def turn_for(plan: Plan) -> Iterator[None]:
    """On every device that computes for the plan. They are taken in one order, so no two plans deadlock."""
    with ExitStack() as turns:
        for device in sorted({part.device for part in plan.parts if part.backend}):
            turns.enter_context(turn_on(device))
        yield
