"""The public API: a thin face on the service, kept small because it is kept for good."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Self, cast

from .errors import BadRequest, BadSetting, brief
from .events import Delta, log_notice
from .models.model import open_model
from .models.tasks import DOES, Task
from .planning.advice.verdict import fitting_plan
from .planning.plan import Plan
from .planning.quantisations import pose_best
from .sampling import Sampling
from .server.policy import Policy
from .settings import Settings
from .text.chat.request import Chat

if TYPE_CHECKING:
    from .service.frontend import Request
    from .service.loaded import LoadedModel
    from .service.pooling import PoolingService
    from .service.service import Service
    from .text.chat.messages import Messages
    from .text.pooling_inputs import Limit

_DEFAULTS = Sampling()


def _checked(settings: Settings) -> Settings:
    if not isinstance(settings, Settings):
        raise BadSetting(f"settings is {brief(settings)}.", "Give Settings(model=...).")
    return settings


def plan(settings: Settings) -> Plan:
    """What `Engine(settings)` would allocate, without torch or weights. Raises if it does not fit."""
    problem = pose_best(open_model(_checked(settings)), settings, "serve")
    for notice in problem.notices:
        log_notice(notice)
    return fitting_plan(problem)


class Engine:
    """A loaded model. Any thread or event loop may use it, and replies are batched together.

    A reply starts when its iterator is first read, and is cancelled when the iterator is closed or dropped.
    """

    def __init__(self, settings: Settings) -> None:
        from .service.startup import prepare_any

        self._loaded = prepare_any(open_model(_checked(settings)), settings, "serve").load()

    @classmethod
    async def aopen(cls, settings: Settings) -> Self:
        """Load without blocking the event loop."""
        return await asyncio.to_thread(cls, settings)

    @property
    def plan(self) -> Plan:
        return self._loaded.plan

    @property
    def _service(self) -> "Service":
        return cast("Service", self._for("generate"))

    def _for(self, *tasks: Task) -> "LoadedModel":
        if (task := self._loaded.model.task) not in tasks:
            fix = f"Open an Engine on a model that {DOES[tasks[0]]}."
            raise BadRequest(f"{self.plan.model} {DOES[task]}.", fix, "model")
        return self._loaded

    def chat(self, messages: "Messages", sampling: Sampling = _DEFAULTS) -> Generator[Delta, None, None]:
        return self._service.stream(self._service.chat_request(Chat(messages), sampling))

    def complete(
        self, prompt: str | Sequence[int], sampling: Sampling = _DEFAULTS
    ) -> Generator[Delta, None, None]:
        return self._service.stream(self._service.completion_request(prompt, sampling))

    def achat(self, messages: "Messages", sampling: Sampling = _DEFAULTS) -> AsyncGenerator[Delta, None]:
        return self._astream(lambda: self._service.chat_request(Chat(messages), sampling))

    def acomplete(
        self, prompt: str | Sequence[int], sampling: Sampling = _DEFAULTS
    ) -> AsyncGenerator[Delta, None]:
        return self._astream(lambda: self._service.completion_request(prompt, sampling))

    async def _astream(self, make_request: Callable[[], "Request"]) -> AsyncGenerator[Delta, None]:
        async with aclosing(self._service.astream(await asyncio.to_thread(make_request))) as deltas:
            async for delta in deltas:
                yield delta

    def embed(
        self, texts: Sequence[str | Sequence[int]], *, dimensions: int | None = None, truncate: bool = False
    ) -> list[list[float]]:
        """A vector for each text, or for each list of token ids."""
        service = cast("PoolingService", self._for("embed"))
        request = service.embedding_request(texts, self._limit(truncate), "texts", dimensions=dimensions)
        return cast(list[list[float]], service.run(request).tolist())

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> list[float]:
        """A score for each document, in their order. Higher is more relevant."""
        service = cast("PoolingService", self._for("score", "embed"))
        request = service.scoring_request([query], documents, self._limit(truncate), ("query", "documents"))
        return cast(list[float], service.run(request).tolist())

    def _limit(self, truncate: bool) -> "Limit":
        from .text.pooling_inputs import Limit

        return Limit(self.plan.max_model_len, truncate, "pass truncate=True to cut it")

    def close(self) -> None:
        """End any replies under way with an error, and give the memory back."""
        self._loaded.close()

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def create_app(
    engine: Engine,
    *,
    served_model_names: Sequence[str] = (),
    api_key: Sequence[str] | None = None,
    allowed_hosts: Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
    max_queue: int = Policy.max_queue,
    keep_alive: float = Policy.keep_alive_seconds,
) -> Callable[[Any, Any, Any], Awaitable[None]]:
    """The routes of `llm serve`, as an ASGI app. The engine stays the caller's to close."""
    from .server.app import build_app
    from .server.slot import ModelSlot

    if not isinstance(engine, Engine):
        raise BadSetting(f"engine is {brief(engine)}.", "Give Engine(settings).")
    keys = () if api_key is None else api_key
    policy = Policy(served_model_names, keys, allowed_hosts, allowed_origins, max_queue, keep_alive)
    return build_app(ModelSlot(engine.plan, engine._loaded), policy)
