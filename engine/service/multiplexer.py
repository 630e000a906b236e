"""Several models in one budget: which are loaded, who is using them, and who waits for one.

One thread loads and unloads, for the waiting requests in the order that they came. Once it has chosen a busy
model to evict, new requests for that model queue too, so that its going idle is only a matter of time.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from ..errors import EngineFailure, Error, NotReady
from ..events import ignore
from ..planning.joint import Footprint, Sizes, combined
from ..planning.lineup import Member
from ..planning.plan import Plan
from .eviction import victims
from .loaded import LoadedModel

_log = logging.getLogger("snugllm")


@dataclass(eq=False)
class Entry:
    """A model that the multiplexer can serve, loaded or not."""

    member: Member
    plan: Plan
    footprint: Footprint
    service: LoadedModel | None = None
    holders: int = 0
    used_at: float = 0.0
    draining: bool = False  # it is to be evicted, and takes no new request

    @property
    def name(self) -> str:
        return self.member.names[0]


class Loader(Protocol):
    """Only the multiplexer's thread loads and unloads."""

    process: Footprint  # what stays when no model is loaded

    def fit(self, entry: Entry, loaded: Sequence[Entry]) -> Sizes:
        """The budgets as they are now. Raises if the entry would not fit in them even alone."""

    def load(self, entry: Entry, loaded: Sequence[Entry], budgets: Sizes) -> LoadedModel: ...

    def release(self) -> None:
        """Gives back to the system what the models that were closed have left."""


@dataclass(eq=False)
class Claim:
    """One request's use of a model, from `Multiplexer.claim` until `Multiplexer.release`."""

    entry: Entry
    granted: Future[None] = field(default_factory=Future)  # then `entry.service` is there until the release
    holds: bool = False


class Multiplexer:
    def __init__(
        self, loader: Loader, idle_seconds: float | None = None, on_change: Callable[[], None] = ignore
    ) -> None:
        """`on_change` is called on the multiplexer's thread, after each load and unload."""
        self._loader, self._idle_seconds, self._on_change = loader, idle_seconds, on_change
        self._changed = threading.Condition()
        self._loaded: list[Entry] = []
        self._waiting: list[Claim] = []
        self._ended: Error | None = None
        self._thread = threading.Thread(target=self._run, name="snugllm-multiplexer", daemon=True)
        self._thread.start()

    @property
    def loaded(self) -> list[Entry]:
        with self._changed:
            return list(self._loaded)

    @property
    def footprint(self) -> Footprint:
        return combined([self._loader.process, *(entry.footprint for entry in self.loaded)])

    def check_ready(self) -> None:
        """Raises `NotReady` if it has been closed, or if a model's engine has failed."""
        with self._changed:
            if self._ended:
                raise NotReady(self._ended.message, self._ended.fix)
            for service in filter(None, (entry.service for entry in self._loaded)):
                service.check_ready()

    def claim(self, entry: Entry) -> Claim:
        claim = Claim(entry)
        claim.granted.set_running_or_notify_cancel()  # only `release` withdraws it
        with self._changed:
            if self._ended:
                claim.granted.set_exception(NotReady(self._ended.message, self._ended.fix))
            elif entry.service and not entry.draining:
                _grant(claim)
            else:
                self._waiting.append(claim)
                self._changed.notify()
        return claim

    def release(self, claim: Claim) -> None:
        """Whether it was granted, was refused or still waits."""
        with self._changed:
            if claim.holds:
                claim.holds, claim.entry.used_at = False, time.monotonic()
                claim.entry.holders -= 1
            elif claim in self._waiting:
                self._waiting.remove(claim)
            self._changed.notify()

    def close(self) -> None:
        """Ends every request with an error. A load under way is not waited for; it closes when it ends."""
        self._end(NotReady("The engine has been shut down.", "Start it again."))

    def _end(self, reason: Error) -> None:
        with self._changed:
            self._ended = self._ended or reason
            waiting, self._waiting, loaded, self._loaded = self._waiting, [], self._loaded, []
            self._changed.notify()
        for claim in waiting:
            claim.granted.set_exception(NotReady(reason.message, reason.fix))
        for service in filter(None, (entry.service for entry in loaded)):
            service.close()

    def _run(self) -> None:
        reason: Error = NotReady("The engine has been shut down.", "Start it again.")
        try:
            while not self._ended:
                self._unload(self._wait_for_work())
                with self._changed:
                    wanted = self._waiting[0].entry if self._waiting else None
                if wanted:
                    self._serve(wanted)
        except BaseException as error:
            _log.exception("The model multiplexer stopped")
            reason = EngineFailure(
                f"The model multiplexer stopped: {error!r}.", "Start it again, and report this."
            )
        self._end(reason)

    def _wait_for_work(self) -> list[Entry]:
        """Returns the models that have been idle for too long, if any."""
        with self._changed:
            while True:
                now, seconds = time.monotonic(), self._idle_seconds
                idle = [] if seconds is None else [entry for entry in self._loaded if not entry.holders]
                left = {entry: entry.used_at + (seconds or 0) - now for entry in idle}
                expired = [entry for entry in idle if left[entry] <= 0]
                if expired or self._waiting or self._ended:
                    for entry in expired:
                        entry.draining = True
                    return expired
                self._changed.wait(min(left.values(), default=None))

    def _serve(self, entry: Entry) -> None:
        failure = None
        try:
            budgets = self._loader.fit(entry, self.loaded)
            if (evicted := self._wait_for_room(entry, budgets)) is not None:
                self._unload(evicted)
                self._admit(entry, self._loader.load(entry, self.loaded, budgets))
        except Error as error:  # without the traceback, whose frames keep the half-loaded model alive
            failure = error.with_traceback(None)
            failure.__context__ = failure.__cause__ = None
        except Exception as error:
            _log.exception("Loading %s failed", entry.name)
            failure = EngineFailure(f"Loading {entry.name} failed: {error!r}.", "Please report this.")
        if failure:
            self._loader.release()
        self._answer(entry, failure)

    def _wait_for_room(self, entry: Entry, budgets: Sizes) -> list[Entry] | None:
        """The models to evict, all idle. None if nobody wants the entry any more."""
        needed = combined([self._loader.process, entry.footprint])
        with self._changed:
            while any(claim.entry is entry for claim in self._waiting):
                chosen = victims(self._loaded, needed, budgets)
                are_idle = not any(each.holders for each in chosen)
                if are_idle or not any(each.draining for each in self._loaded):
                    for each in chosen:
                        each.draining = True
                if are_idle:
                    return chosen
                self._changed.wait()
        return None

    def _admit(self, entry: Entry, service: LoadedModel) -> None:
        with self._changed:
            entry.service, entry.draining, entry.used_at = service, False, time.monotonic()
            self._loaded.append(entry)
        self._on_change()

    def _answer(self, entry: Entry, failure: Error | None) -> None:
        """Grants every claim on a loaded model, so that one load serves all who waited for it."""
        with self._changed:
            for each in self._loaded:
                each.draining = False
            claims, self._waiting = self._waiting, []
            for claim in claims:
                if claim.entry.service:
                    _grant(claim)
                elif failure and claim.entry is entry:
                    claim.granted.set_exception(type(failure)(failure.message, failure.fix))
                else:
                    self._waiting.append(claim)

    def _unload(self, entries: Sequence[Entry]) -> None:
        """They are idle, and draining."""
        for entry in entries:
            with self._changed:
                service, entry.service = entry.service, None
                self._loaded = [each for each in self._loaded if each is not entry]
            if service:
                service.close()
            del service
        if entries:
            self._loader.release()
            self._on_change()


def _grant(claim: Claim) -> None:
    claim.holds, claim.entry.used_at = True, time.monotonic()
    claim.entry.holders += 1
    claim.granted.set_result(None)
