"""SIGTERM and Ctrl-C for a server: an orderly end, with a deadline that holds whatever is stuck."""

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

    # Python runs a handler only between bytecodes of the main thread, but writes here at once.
    heard, told = socket.socketpair()
    told.setblocking(False)
    Thread(target=_enforce, args=(heard, deadline_seconds), name="snugllm-deadline", daemon=True).start()
    wakeup = signal.set_wakeup_fd(told.fileno(), warn_on_full_buffer=False)
    with told, suppress(_Terminated):
        handler = signal.signal(signal.SIGTERM, terminate)
        try:
            yield
        finally:
            signal.set_wakeup_fd(wakeup)
            signal.signal(signal.SIGTERM, handler)


def _enforce(heard: socket.socket, deadline_seconds: float) -> None:
    with heard:
        while received := heard.recv(1):
            if received[0] in _EXIT_CODES:
                time.sleep(deadline_seconds)
                with suppress(OSError):
                    os.write(2, b"Stopping now, without waiting for the work in hand.\n")
                os._exit(_EXIT_CODES[received[0]])
