"""Runs blocking work in daemon threads. Unlike Textual's thread workers, they never delay the exit."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")
_NAME = "snugllm-background"


async def run(work: Callable[[], _Result]) -> _Result:
    future: Future[_Result] = Future()

    def settle() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()  # so that a caller who gives up does not cancel it
    threading.Thread(target=settle, name=_NAME, daemon=True).start()
    return await asyncio.wrap_future(future)


def all_done(within_seconds: float) -> bool:
    deadline = time.monotonic() + within_seconds
    threads = [thread for thread in threading.enumerate() if thread.name == _NAME]
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)
