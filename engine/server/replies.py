"""Several replies to one HTTP request, run together."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from ..events import Delta
from ..service import Request, Service


def repeated(request: Request, count: int) -> list[Request]:
    """Each copy gets a seed of its own, or they would all be the same."""
    seed = request.sampling.seed
    return [
        replace(
            request, sampling=replace(request.sampling, seed=None if seed is None else (seed + i) % 2**64)
        )
        for i in range(count)
    ]


async def interleaved(
    service: Service, requests: Sequence[Request]
) -> AsyncGenerator[tuple[int, Delta], None]:
    """Deltas as they come, each with its request's index. Closing this cancels them all."""
    events: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue()

    async def forward(index: int, request: Request) -> None:
        try:
            async with aclosing(service.astream(request)) as deltas:
                async for delta in deltas:
                    events.put_nowait((index, delta))
        except Exception as error:
            events.put_nowait(error)

    tasks = [asyncio.create_task(forward(*numbered)) for numbered in enumerate(requests)]
    try:
        unfinished = len(tasks)
        while unfinished:
            event = await events.get()
            if isinstance(event, Exception):
                raise event
            unfinished -= bool(event[1].finish_reason)
            yield event
    finally:
        for task in tasks:
            task.cancel()


def joined(deltas: Sequence[Delta]) -> Delta:
    return replace(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        token_ids=tuple(token for delta in deltas for token in delta.token_ids),
        logprobs=tuple(logprob for delta in deltas for logprob in delta.logprobs),
        top_logprobs=tuple(top for delta in deltas for top in delta.top_logprobs),
    )
