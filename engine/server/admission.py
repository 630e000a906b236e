"""Admission control: limits the requests in flight, and the memory that they hold."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..errors import BadRequest
from ..units import MIB, format_size
from .failures import Busy

# Part of the allowance in planning/overhead.py. The rest is for parsing one body, and for recorded steps.
ADMITTED_BYTES = 48 * MIB
# Replies under way may go on growing after new requests have begun to be refused.
HELD_BYTES = 56 * MIB
# A request's connection and tasks, and a short reply.
_BASE_BYTES = 32 << 10


class Admission:
    """Several event loops may share an app, so there is a lock."""

    def __init__(self, most_requests: Callable[[], int]) -> None:
        self._most_requests = most_requests  # the plan may change while the model loads
        self.requests = self.held_bytes = 0
        self.lock = threading.Lock()

    @contextmanager
    def ticket(self) -> Iterator["Ticket"]:
        with self.lock:
            if self.requests >= self._most_requests():
                raise Busy(
                    f"The queue is full: {self.requests} requests are running or waiting.",
                    "Try again shortly, or start the server with a larger --max-queue.",
                )
            self.requests += 1
        ticket = Ticket(self)
        try:
            ticket.admit(0)
            yield ticket
        finally:
            ticket.close()


class Ticket:
    """One request's place in the queue, and the memory that it holds."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._queued, self._request_bytes, self._held_bytes = True, 0, 0

    def admit(self, size_bytes: int) -> None:
        """Set the request's size: first that of its body, then that of what was made from the body."""
        self._request_bytes = _BASE_BYTES + size_bytes
        if self._request_bytes > ADMITTED_BYTES:
            raise BadRequest(
                f"This request would hold {format_size(size_bytes)} while it waits;"
                f" the limit is {format_size(ADMITTED_BYTES)}.",
                "Ask for fewer choices or prompts at once.",
                "n",
            )
        self._resize(self._request_bytes, ADMITTED_BYTES)

    def hold(self, reply_bytes: int) -> None:
        """Set the size of the output that has been generated and is still kept."""
        self._resize(self._request_bytes + max(0, reply_bytes - _BASE_BYTES // 4), HELD_BYTES)

    def leave_queue(self) -> None:
        """Once nothing more is to be generated, a slow reader takes nobody's place."""
        with self._admission.lock:
            self._admission.requests -= self._queued
            self._queued = False

    def close(self) -> None:
        self.leave_queue()
        self._resize(0, 0)

    def _resize(self, size_bytes: int, limit_bytes: int) -> None:
        growth = size_bytes - self._held_bytes
        with self._admission.lock:
            if growth > 0 and self._admission.held_bytes + growth > limit_bytes:
                raise Busy("The requests in flight fill the memory planned for them.", "Try again shortly.")
            self._admission.held_bytes += growth
        self._held_bytes = size_bytes


def parsed_bytes(value: object) -> int:
    """The memory of a parsed JSON value."""
    inside = (
        [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
    )
    return sys.getsizeof(value) + sum(map(parsed_bytes, inside))
