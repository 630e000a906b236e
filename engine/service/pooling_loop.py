"""The thread of a model that embeds or scores: it packs the waiting texts into steps, and runs them."""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field

import numpy as np

from ..errors import EngineFailure, Error, NotReady
from ..planning.plan import Plan
from ..runtime.pooling_runner import EncodedText, PoolingRunner, Rows
from ..scheduling.packing import Packer
from .turns import turn_on

_CPU_STEP_TOKENS = 512  # a larger step's activations would leave the CPU's caches
_TURN_SECONDS = 0.03  # after which another model may have the device, at the next layer
_log = logging.getLogger("snugllm")


@dataclass(eq=False)
class _Job:
    texts: Sequence[EncodedText]
    results: Rows
    left: int
    future: Future[Rows] = field(default_factory=Future)

    def settle(self, error: Error | None = None) -> None:
        with suppress(InvalidStateError):  # it has been cancelled
            self.future.set_exception(copy(error)) if error else self.future.set_result(self.results)


class PoolingLoop:
    """Owns the runner."""

    def __init__(self, runner: PoolingRunner, plan: Plan, width: int) -> None:
        self.runner, self._device, self._width = runner, plan.device, width
        self.ended: Error | None = None
        tokens = min(plan.max_num_batched_tokens, _CPU_STEP_TOKENS if plan.device == "cpu" else 1 << 30)
        self._packer, self._jobs = Packer[_Job](tokens, plan.max_num_seqs), set[_Job]()
        self._mail = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="snugllm-pooling", daemon=True)
        self._thread.start()

    def submit(self, texts: Sequence[EncodedText]) -> Future[Rows]:
        """A row for each text. Cancelling it drops those that have not run."""
        job = _Job(texts, np.empty((len(texts), self._width), np.float32), len(texts))
        with self._mail:
            if self.ended:
                raise copy(self.ended)
            self._jobs.add(job)
            self._packer.add(job, [len(text.ids) for text in texts])
            self._mail.notify()
        job.future.add_done_callback(lambda _: self._forget(job))
        return job.future

    def close(self) -> None:
        with self._mail:
            self.ended = self.ended or NotReady("The engine has been shut down.", "Start it again.")
            self._mail.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _forget(self, job: _Job) -> None:
        with self._mail:
            self._jobs.discard(job)
            self._packer.remove(job)
        job.future = Future()  # or it and its callback would keep the results until a collection

    def _run(self) -> None:
        try:
            while self._step():
                pass
        except BaseException as error:
            with self._mail:
                self.ended = EngineFailure(
                    f"The engine stopped: {error!r}.", "Start it again, and report this."
                )
            _log.exception("The engine stopped")
        finally:
            for job in [*self._jobs]:
                job.settle(self.ended)
            self.runner.close()

    def _step(self) -> bool:
        with self._mail:
            self._mail.wait_for(lambda: self.ended or len(self._packer))
            if self.ended:
                return False
            step = self._packer.next_step()
        pieces = [*self.runner.start([job.texts[index] for job, index in step])][::-1]
        while pieces:
            if self.ended:
                return False
            with turn_on(self._device):
                deadline = time.monotonic() + _TURN_SECONDS
                while pieces and time.monotonic() < deadline:
                    pieces.pop()()
        for (job, index), row in zip(step, self.runner.results(len(step)), strict=True):
            job.results[index], job.left = row, job.left - 1
            if not job.left:
                job.settle()
        return True
