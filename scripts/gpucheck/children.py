"""Calls in processes of their own: one fault ends one check, and each gives its memory back."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

_MARK = "result: "


class Failed(Exception):
    pass


class Children:
    def __init__(self, most_seconds: float) -> None:
        self._deadline = time.monotonic() + most_seconds
        self._running: set[int] = set()

    def stop(self) -> None:
        """From any thread. Calls under way fail, and so do later ones."""
        self._deadline = 0
        for group in [*self._running]:
            _kill(group)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def call(self, name: str, *arguments: object, environment: dict[str, str] | None = None) -> Any:
        """`name` is module.function, in this package. Arguments and results are JSON, or paths."""
        encoded = json.dumps(arguments, default=lambda path: {"path": str(path)})
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, name, encoded],
            env=os.environ | (environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            process_group=0,
        ) as child:
            self._running.add(child.pid)
            try:
                output, log = child.communicate(timeout=max(0, self.seconds_left))
            except subprocess.TimeoutExpired:
                raise Failed("the time ran out") from None
            finally:
                self._running.remove(child.pid)
                _kill(child.pid)
        results = [line.removeprefix(_MARK) for line in output.splitlines() if line.startswith(_MARK)]
        if not results:
            if self.seconds_left > 0:
                print(f"{name} failed:\n{log[-3000:]}", file=sys.stderr)
            raise Failed((log.strip() or f"exit code {child.returncode}").splitlines()[-1][:200])
        return json.loads(results[-1])


def _kill(group: int) -> None:
    """A child, with any workers that it started."""
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _answer(name: str, encoded: str) -> None:
    module, function = name.split(".")
    arguments = json.loads(
        encoded, object_hook=lambda value: Path(value["path"]) if "path" in value else value
    )
    result = getattr(import_module(f"gpucheck.{module}"), function)(*arguments)
    print(
        f"\n{_MARK}{json.dumps([*result] if isinstance(result, Iterator) else result, default=str)}",
        flush=True,
    )


if __name__ == "__main__":
    _answer(*sys.argv[1:])
