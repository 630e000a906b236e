"""The connection limits and read and write timeouts that uvicorn lacks. Generation has no timeout."""

import asyncio
import sys
from contextlib import suppress

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

PATIENCE_SECONDS = 60
_SLOWEST_BYTES_A_SECOND = 16 << 10
_OTHER_FILES = 128
_FULL = (
    b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
)


def room_for_connections(wanted: int) -> int:
    """Raises the limit on open files if it can, and returns how many connections that allows."""
    if sys.platform == "win32":
        return wanted
    import resource

    # Twice as many, because a whole backlog is accepted before any of it can be refused.
    needed, (soft, hard) = 2 * wanted + _OTHER_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    with suppress(ValueError, OSError):
        raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return max(8, (soft - _OTHER_FILES) // 2)


def bounded_protocol(most: int, patience_seconds: float = PATIENCE_SECONDS) -> type[asyncio.Protocol]:
    class Bounded(_BoundedProtocol):
        most_connections, patience = most, patience_seconds

    return Bounded


class _BoundedProtocol(H11Protocol):
    most_connections: int
    patience: float
    _request_begun: bool
    _request_due: float  # by the event loop's clock; each byte received extends it a little

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()
        self._unsent_bytes, self._sent_at = 0, self.loop.time()
        self._next_check = self.loop.call_later(self.patience / 8, self._check_timeouts)
        if len(self.connections) > self.most_connections:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._request_begun:
            self._expect_request()
        self._request_begun = True
        self._request_due += len(data) / _SLOWEST_BYTES_A_SECOND
        self._request_due = min(self._request_due, self.loop.time() + self.patience)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._expect_request()
        super().on_response_complete()

    def _expect_request(self) -> None:
        self._request_begun, self._request_due = False, self.loop.time() + self.patience

    def _owes_request(self) -> bool:
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and not self.flow.read_paused

    def _check_timeouts(self) -> None:
        now, unsent_bytes = self.loop.time(), self.transport.get_write_buffer_size()
        if not unsent_bytes or unsent_bytes != self._unsent_bytes:
            self._unsent_bytes, self._sent_at = unsent_bytes, now
        if unsent_bytes or not self._owes_request():
            self._request_due = now + self.patience
        if now > min(self._request_due, self._sent_at + self.patience):
            self.transport.abort()
        else:
            self._next_check = self.loop.call_later(self.patience / 8, self._check_timeouts)

    def _make_room(self) -> None:
        """Closes the longest-idle connection, so that idle ones cannot lock a client out."""
        idle = [
            other
            for other in self.connections
            if isinstance(other, _BoundedProtocol) and other is not self
            if other._owes_request() and not other.transport.get_write_buffer_size()
        ]
        leaving = min(idle, key=lambda other: other._request_due, default=self)
        if leaving is self:
            self.transport.write(_FULL)
        self.connections.discard(leaving)
        leaving.transport.close()
