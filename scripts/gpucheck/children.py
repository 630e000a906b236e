"""Calls in processes of their own: one fault ends one check, and each gives its memory back."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

_MARK, _END = "result: ", "no more results"


class Failed(Exception):
    pass


class Children:
    def __init__(self, most_seconds: float, logs: Path | None = None) -> None:
        """With a folder for `logs`, what each child writes to stderr is kept."""
        self._logs = logs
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
        [result] = self.stream(name, *arguments, environment=environment)
        return result

    def stream(
        self, name: str, *arguments: object, environment: dict[str, str] | None = None
    ) -> Iterator[Any]:
        """What a generator yields, as it comes, so that a crash loses nothing that came before."""
        encoded = json.dumps(arguments, default=lambda path: {"path": str(path)})
        with (
            tempfile.NamedTemporaryFile(
                "w+",
                prefix=f"{name}-",
                suffix=".log",
                dir=self._logs,
                delete=not self._logs,
                errors="replace",
            ) as log,
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, name, encoded],
                env=os.environ | (environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                errors="replace",
                process_group=0,
            ) as child,
        ):
            self._running.add(child.pid)
            (alarm := threading.Timer(max(0, self.seconds_left), _kill, [child.pid])).start()
            try:
                for line in child.stdout or ():
                    if line.startswith(_END):
                        return
                    if line.startswith(_MARK) and line.endswith("\n"):
                        yield json.loads(line.removeprefix(_MARK))
            finally:
                alarm.cancel()
                self._running.remove(child.pid)
                _kill(child.pid)
            if self.seconds_left <= 0:
                raise Failed("the time ran out")
            said = Path(log.name).read_text(errors="replace").strip()
            print(f"{name} failed:\n{said[-3000:]}", file=sys.stderr)
            raise Failed((said or f"exit code {child.wait()}").splitlines()[-1][:200])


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
    for each in result if isinstance(result, Iterator) else [result]:
        print(f"\n{_MARK}{json.dumps(each, default=str)}", flush=True)
    print(f"\n{_END}", flush=True)


if __name__ == "__main__":
    _answer(*sys.argv[1:])
