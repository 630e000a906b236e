"""Reads a reply as fast as it comes, and has it drawn only now and then."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from itertools import count
from typing import TYPE_CHECKING

from . import background
from .conversation import Turn

if TYPE_CHECKING:
    from ..engine.service.service import Service

# While the engine's threads use every core, this thread's time is taken from decoding. So where frames
# would cost more than this share of a core, there are fewer.
_MOST_SHARE = 0.04
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.08, 0.25


async def stream(service: "Service", turn: Turn, stop: asyncio.Event, draw: Callable[[int], None]) -> None:
    """Until the reply has ended, one way or another, and is saved. `draw` gets each frame's number."""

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
