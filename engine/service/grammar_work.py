"""Keeps grammars' slow work off the engine's thread, so that a costly schema delays only its own replies."""

from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

from ..scheduling.sequence import Sequence
from ..scheduling.waiting_queue import WaitingQueue

if TYPE_CHECKING:
    from ..text.structured.compiler import Grammar

# A slow grammar's masks are often quick, and a reply whose mask comes within this time misses no step.
_GRACE_SECONDS = 0.005

# It runs on another thread and raises nothing. What it returns is then called on the engine's thread.
Task = Callable[[], Callable[[], None]]


class GrammarWork:
    """For the engine's thread. `wake` is called on another, when there is something to collect."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        # Both are by whether the grammar is large. A thread starts only when it first has work.
        self._lines = {large: WaitingQueue() for large in (False, True)}
        self._starters = {large: ThreadPoolExecutor(1, "snugllm-matchers") for large in (False, True)}
        self._masker = ThreadPoolExecutor(1, "snugllm-masks")
        self._waiting: dict[Sequence, tuple[Grammar, Task]] = {}
        self._reserved: dict[Sequence, Grammar] = {}
        self._busy: dict[Sequence, Future[None]] = {}
        self._dropped = set[Sequence]()  # of the busy, whose memory is in use until their task ends
        self._fresh: list[Future[None]] = []
        self.done = deque[tuple[Sequence, Callable[[], None]]]()

    def start(self, sequence: Sequence, grammar: "Grammar", task: Task) -> None:
        """Runs the task once there is memory for the grammar, which is held until the sequence is dropped."""
        self._waiting[sequence] = grammar, task
        self._lines[grammar.large].add(sequence, 0)

    def compute_mask(self, sequence: Sequence, task: Task) -> None:
        self._submit(self._masker, sequence, task)

    def drop(self, sequence: Sequence) -> None:
        if waiting := self._waiting.pop(sequence, None):
            self._lines[waiting[0].large].remove(sequence)
        elif sequence in self._busy and not self._busy[sequence].cancel():
            self._dropped.add(sequence)
        elif grammar := self._reserved.pop(sequence, None):
            self._busy.pop(sequence, None)
            grammar.release()

    def collect(self) -> None:
        if self._fresh:
            wait(self._fresh, _GRACE_SECONDS)
            self._fresh.clear()
        while self.done:
            sequence, then = self.done.popleft()
            del self._busy[sequence]
            if sequence in self._dropped:
                self._dropped.remove(sequence)
                self.drop(sequence)
            else:
                then()
        for large, line in self._lines.items():
            while line:  # requests take turns, as they do in the scheduler
                sequence = line.head(Counter(each.group for each in self._reserved))
                if not self._waiting[sequence][0].reserve():
                    break
                line.remove(sequence, had_turn=True)
                self._reserved[sequence], task = self._waiting.pop(sequence)
                self._submit(self._starters[large], sequence, task)

    def close(self) -> None:
        for executor in (*self._starters.values(), self._masker):
            executor.shutdown(wait=False, cancel_futures=True)
        for grammar in self._reserved.values():
            grammar.release()
        for held in (self._lines, self._waiting, self._reserved, self._busy, self._dropped, self.done):
            held.clear()

    def _submit(self, executor: ThreadPoolExecutor, sequence: Sequence, task: Task) -> None:
        def run() -> None:
            self.done.append((sequence, task()))
            self._wake()

        self._busy[sequence] = executor.submit(run)
        self._fresh.append(self._busy[sequence])
