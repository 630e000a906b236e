"""A server's log on stderr. A reader that stalls loses lines, and never holds up a request."""

import logging
import queue
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...engine.server.request_log import REQUEST_LOG

_MOST_WAITING_LINES = 1000


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: queue.Queue[str | None] = queue.Queue(_MOST_WAITING_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self.lines.put_nowait(f"{time.strftime('%H:%M:%S')} {self.format(record)}\n")

    def write_all(self) -> None:
        # Unbuffered, so that a write that blocks holds no lock that the exit needs.
        with suppress(OSError, ValueError), open(sys.stderr.fileno(), "wb", 0, closefd=False) as stderr:
            for line in iter(self.lines.get, None):
                stderr.write(line.encode(sys.stderr.encoding, "backslashreplace"))


@contextmanager
def logging_requests(*, enabled: bool) -> Iterator[None]:
    log, handler = logging.getLogger(REQUEST_LOG), _Lines()
    writer = threading.Thread(target=handler.write_all, name="snugllm-log", daemon=True)
    writer.start()
    # Every logger's lines go this way: once requests have filled a pipe, any direct write would block.
    logging.root.addHandler(handler)
    log.setLevel(logging.INFO if enabled else logging.WARNING)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        with suppress(queue.Full):
            handler.lines.put_nowait(None)
        writer.join(0.5)
