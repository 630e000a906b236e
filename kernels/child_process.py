"""Runs code that could crash or hang in a child process, with a deadline, and collects what it reports."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from .interface import first_line

_MARK = "found: "  # begins a line of facts, since libraries print to stdout too


@dataclass(frozen=True)
class Outcome:
    facts: dict[str, Any]  # all that the child passed to `tell`, even if it then failed
    failure: str  # the reason to give if a fact is missing, such as "crashed (Segmentation fault)"


class ChildProcess:
    """Starts `module` at once, with this process's import path. The module calls `tell`."""

    def __init__(self, module: str, *arguments: str, most_seconds: float) -> None:
        self._most_seconds, self._deadline = most_seconds, time.monotonic() + most_seconds
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def outcome(self) -> Outcome:
        ended = self._process.poll() is not None  # then its output counts, however late we come for it
        seconds = max(self._deadline - time.monotonic(), 1 if ended else 0.01)
        try:
            told, errors = self._process.communicate(timeout=seconds)
            failure = f"crashed ({_last_words(self._process.returncode, errors)})"
        except subprocess.TimeoutExpired as late:
            told, failure = late.stdout or b"", f"had not ended after {self._most_seconds:g} seconds"
        finally:
            self.close()
        return Outcome(_facts(told), failure)

    def follow(self, on_facts: Callable[[dict[str, Any]], None]) -> Outcome:
        """As `outcome`, and meanwhile passes on all that the child has told so far."""
        with closing(self):
            while time.monotonic() < self._deadline:
                try:
                    self._process.communicate(timeout=0.2)
                    break
                except subprocess.TimeoutExpired as early:
                    on_facts(_facts(early.stdout or b""))
            return self.outcome()

    def close(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot be killed
            self._process.wait(1)
        for pipe in filter(None, (self._process.stdout, self._process.stderr)):
            pipe.close()


def _facts(told: bytes) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for line in told.decode(errors="replace").splitlines():
        if line.startswith(_MARK):
            with suppress(ValueError):  # cut short
                facts |= json.loads(line.removeprefix(_MARK))
    return facts


def _last_words(status: int, errors: bytes) -> str:
    if status < 0:
        return signal.strsignal(-status) or f"signal {-status}"
    return first_line(Exception((errors.decode(errors="replace").strip() or "no message").splitlines()[-1]))


def tell(**facts: object) -> None:
    """Called in the child, to send facts to its parent."""
    print(f"\n{_MARK}{json.dumps(facts)}", flush=True)
