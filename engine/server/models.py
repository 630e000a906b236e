"""The models behind the routes, one or several, and how a request gets the use of one."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import NamedTuple

from ..errors import BadRequest, EngineFailure, Error, ModelNotFound, NotReady, brief
from ..models.tasks import DOES, Task
from ..planning.plan import Plan
from ..service.catalogue import Catalogue
from ..service.loaded import LoadedModel
from ..service.multiplexer import Entry
from .endpoint import Endpoint
from .failures import CannotLoad, WrongTask
from .plan_report import joint_report, memory_report
from .slot import LOADING, ModelSlot
from .wire import Json

Routes = Mapping[str, type[Endpoint]]
ReadName = Callable[[], Awaitable[str]]  # the body's `model`, which costs a parse

# For a body whose model is not loaded yet: the longest context that the planner chooses, and one for `auto`.
_USUAL_CONTEXT, _LONG_CONTEXT = 1 << 15, 1 << 18


class Served(NamedTuple):
    name: str
    plan: Plan | None  # None for a downloaded model that no request has named
    service: LoadedModel | None


class Models(ABC):
    default_name = ""  # for metrics, when a request has not got as far as naming one

    def __init__(self, routes: Routes) -> None:
        self._routes = routes

    @abstractmethod
    def check_ready(self) -> None: ...

    @property
    @abstractmethod
    def most_context_tokens(self) -> int:
        """Which bounds a body whose model is not known yet."""

    @property
    def may_see(self) -> bool:
        """Whether such a body may be for a model that takes pictures."""
        return any(each.plan and each.plan.capacity.pictures for each in self.planned())

    @abstractmethod
    def planned(self) -> list[Served]:
        """Each under its first name."""

    @abstractmethod
    def offered(self) -> list[Served]:
        """Under every name. It may read the disk."""

    @abstractmethod
    def describe(self, name: str) -> Served:
        """It may read the disk."""

    @abstractmethod
    def report(self) -> Json:
        """It may ask a GPU's driver."""

    @abstractmethod
    def using(
        self, kind: type[Endpoint], read_name: ReadName, on_name: Callable[[str], None]
    ) -> AbstractAsyncContextManager[LoadedModel]:
        """The model stays loaded inside. `on_name` hears its first name as soon as that is known."""

    @abstractmethod
    def answers_as(self, asked: str, first_name: str) -> str:
        """The name for the response."""

    def _wrong_task(self, name: str, task: Task, kind: type[Endpoint], suitable: Sequence[str]) -> WrongTask:
        found = f"{name} {DOES[task]}, but this route needs a model that {_does(kind)}."
        ways = [f"ask for {' or '.join(suitable)}"] * bool(suitable)
        ways += [
            f"send this model's requests to {path}" for path, its in self._routes.items() if task in its.tasks
        ]
        fix = ", or ".join(ways[: 1 + bool(suitable)]) or "serve such a model too"
        return WrongTask(found, f"{fix[0].upper()}{fix[1:]}.", "model")


def _does(kind: type[Endpoint]) -> str:
    return " or ".join(DOES[task] for task in kind.tasks)


class OneModel(Models):
    def __init__(self, routes: Routes, slot: ModelSlot, names: Sequence[str]) -> None:
        super().__init__(routes)
        self._slot, self._names = slot, names or (slot.plan.model,)
        self.default_name = self._names[0]

    def check_ready(self) -> None:
        self._slot.ready()

    @property
    def most_context_tokens(self) -> int:
        return self._slot.plan.max_model_len

    def planned(self) -> list[Served]:
        return self.offered()[:1]

    def offered(self) -> list[Served]:
        return [Served(name, self._slot.plan, self._slot.service) for name in self._names]

    def describe(self, name: str) -> Served:
        for known in self.offered():
            if not name or name.lower() == known.name.lower():
                return known
        fix = f"Ask for {' or '.join(self._names)}, or add the name to --served-model-name."
        raise ModelNotFound(f"The model {brief(name)} is not served here.", fix)

    def report(self) -> Json:
        return memory_report(self._slot.ready())

    @asynccontextmanager
    async def using(
        self, kind: type[Endpoint], read_name: ReadName, on_name: Callable[[str], None]
    ) -> AsyncIterator[LoadedModel]:
        service = self._slot.ready()
        on_name(self.default_name)
        if service.model.task not in kind.tasks:
            raise self._wrong_task(self.default_name, service.model.task, kind, ())
        yield service

    def answers_as(self, asked: str, first_name: str) -> str:
        return self.describe(asked).name


class SeveralModels(Models):
    def __init__(self, routes: Routes, catalogue: Catalogue) -> None:
        super().__init__(routes)
        self._catalogue, self._multiplexer = catalogue, catalogue.multiplexer

    def check_ready(self) -> None:
        self._multiplexer.check_ready()
        if not self._catalogue.is_open:
            raise NotReady(*LOADING)

    @property
    def most_context_tokens(self) -> int:
        contexts = [entry.plan.max_model_len for entry in self._catalogue.entries]
        if self._catalogue.on_demand:
            asked = self._catalogue.settings.max_model_len or _USUAL_CONTEXT
            contexts.append(asked if isinstance(asked, int) else _LONG_CONTEXT)
        return max(contexts)

    @property
    def may_see(self) -> bool:
        catalogue = self._catalogue
        return super().may_see or (catalogue.on_demand and not catalogue.settings.language_model_only)

    def planned(self) -> list[Served]:
        return [Served(entry.name, entry.plan, entry.service) for entry in self._catalogue.entries]

    def offered(self) -> list[Served]:
        entries = self._catalogue.entries
        known = {
            name: Served(name, each.plan, each.service) for each in entries for name in each.member.names
        }
        others = (Served(name, None, None) for name in self._catalogue.downloaded() if name not in known)
        return [*known.values(), *others]

    def describe(self, name: str) -> Served:
        entry = self._find(name)
        return Served(self.answers_as(name, entry.name), entry.plan, entry.service)

    def report(self) -> Json:
        self.check_ready()
        return joint_report(self._catalogue)

    @asynccontextmanager
    async def using(
        self, kind: type[Endpoint], read_name: ReadName, on_name: Callable[[str], None]
    ) -> AsyncIterator[LoadedModel]:
        asked, catalogue = await read_name(), self._catalogue
        suitable = catalogue.suited(kind.tasks)
        if not (asked or suitable):
            found = f"The request names no model, and none that {_does(kind)} is served by default."
            raise WrongTask(found, "Name one. GET /v1/models lists them.", "model")
        entry = catalogue.at_hand(asked) if asked else suitable[0]
        entry = entry or await asyncio.to_thread(self._find, asked, kind.tasks)
        on_name(entry.name)
        if (task := entry.member.model.task) not in kind.tasks:
            raise self._wrong_task(entry.name, task, kind, [each.name for each in suitable])
        claim = self._multiplexer.claim(entry)
        try:
            try:
                await asyncio.wrap_future(claim.granted)
            except Error as error:
                raise _as_refusal(error) from None
            assert entry.service
            yield entry.service
        finally:
            self._multiplexer.release(claim)

    def answers_as(self, asked: str, first_name: str) -> str:
        names = entry.member.names if (entry := self._catalogue.at_hand(asked)) else ()
        return next((name for name in names if name.lower() == asked.lower()), first_name)

    def _find(self, name: str, tasks: Sequence[Task] = ()) -> Entry:
        try:
            return self._catalogue.find(name, tasks)
        except Error as error:
            raise _as_refusal(error) from None


def _as_refusal(error: Error) -> Error:
    """A model that cannot load is the request's choice, and asking again would not help: so a 4xx."""
    if isinstance(error, ModelNotFound | NotReady | EngineFailure | BadRequest):
        return error
    refusal = CannotLoad(error.message, error.fix, "model")
    refusal.code = error.code
    return refusal
