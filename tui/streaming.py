"""Reads a reply at full speed, and redraws it at a limited frame rate."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from itertools import count
from typing import TYPE_CHECKING

from . import background
from .conversation import ReplyRecorder

if TYPE_CHECKING:
    from ..engine.service.remote import ChatService

# While the engine's threads use every core, drawing slows decoding. So the frame rate drops when drawing
# would take more than this fraction of a core.
_MOST_SHARE = 0.04
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.08, 0.25


async def stream(
    service: "ChatService", turn: ReplyRecorder, stop: asyncio.Event, draw: Callable[[int], None]
) -> None:
    """Returns once the reply has ended and is saved. `draw` is called with each frame's number."""

    async def read() -> None:
        async with aclosing(service.astream(turn.request)) as deltas:
            async for delta in deltas:
                turn.add(delta)

    reader, stopper = asyncio.create_task(read()), asyncio.create_task(stop.wait())
    pause = _SHORTEST_PAUSE_SECONDS
    try:
        for frame in count():
            began = time.thread_time()
            draw(frame)
            done, _ = await asyncio.wait((reader, stopper), timeout=pause, return_when="FIRST_COMPLETED")
            if done:
                break
            affordable = (pause + (time.thread_time() - began) / _MOST_SHARE) / 2
            pause = min(max(affordable, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        if reader.done():
            reader.result()
    finally:
        turn.end("failed" if reader.done() else "stopped")
        reader.cancel()
        stopper.cancel()
        await background.run(turn.wait_until_saved)
