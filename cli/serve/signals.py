"""Graceful shutdown on SIGTERM or Ctrl-C, with a deadline that holds even if a thread is stuck."""

import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Thread

_EXIT_CODES = {signal.SIGTERM.value: 0, signal.SIGINT.value: 130}


class _Terminated(BaseException):
    """SIGTERM, which unlike Ctrl-C is an ordinary way for a server to end."""


@contextmanager
def ending_on_signals(deadline_seconds: float) -> Iterator[None]:
    """A signal unwinds the main thread. If that takes too long, the process ends anyway."""

    def terminate(*_: object) -> None:
        raise _Terminated

    # Python runs a handler only between the main thread's bytecodes, but writes to the wakeup fd at once.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    Thread(target=_enforce, args=(reader, deadline_seconds), name="snugllm-deadline", daemon=True).start()
    wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    with writer, suppress(_Terminated):
        handler = signal.signal(signal.SIGTERM, terminate)
        try:
            yield
        finally:
            signal.set_wakeup_fd(wakeup)
            signal.signal(signal.SIGTERM, handler)


def _enforce(reader: socket.socket, deadline_seconds: float) -> None:
    with reader:
        while received := reader.recv(1):
            if received[0] in _EXIT_CODES:
                time.sleep(deadline_seconds)
                with suppress(OSError):
                    os.write(2, b"Stopping now, without waiting for the work in hand.\n")
                os._exit(_EXIT_CODES[received[0]])
