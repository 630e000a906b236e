"""RAM that engines have planned for and not yet touched, which the system still reports as available.

Each engine keeps a note in the cache folder. A note that outlives its process is known by the start time.
"""

import os
import uuid
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from ..home import cache_folder, recall, remember

_MOST_WAIT_SECONDS = 10


class Reservation:
    """One engine's. It lasts until it is released or collected."""

    def __init__(self, *, owns_process: bool) -> None:
        process = psutil.Process()
        self._path = _folder() / f"{process.pid}-{uuid.uuid4().hex}.json"
        # What a host program holds is no part of the plan.
        host_bytes = 0 if owns_process else process.memory_info().rss
        self._note = {"process_id": process.pid, "started": started_at(process), "host_bytes": host_bytes}
        weakref.finalize(self, _remove, self._path)

    def resize(self, planned_bytes: int) -> None:
        if planned_bytes:
            remember(self._path, self._note | {"planned_bytes": planned_bytes})
        else:
            self.release()

    def release(self) -> None:
        _remove(self._path)


@contextmanager
def reserving(*, owns_process: bool) -> Iterator[Reservation]:
    """Engines that start together take turns here, so that none plans with what another is about to take."""
    from filelock import FileLock  # only a start needs it

    with ExitStack() as stack:
        with suppress(OSError):  # a read-only folder, or a process that is stopped in its turn
            _folder().mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(_folder() / "lock", timeout=_MOST_WAIT_SECONDS))
        yield Reservation(owns_process=owns_process)


def untouched_bytes() -> dict[int, int]:
    """By process id, without this process."""
    notes = defaultdict[int, list[tuple[int, int]]](list)
    with suppress(OSError):
        for path in _folder().glob("*.json"):
            match recall(path):
                case {
                    "process_id": int(process_id),
                    "started": float(started),
                    "host_bytes": int(host_bytes),
                    "planned_bytes": int(planned_bytes),
                } if is_running(process_id, started):
                    notes[process_id].append((host_bytes, planned_bytes))
                case _:
                    _remove(path)
    untouched = {}
    for process_id in notes.keys() - {os.getpid()}:
        hosts, plans = zip(*notes[process_id], strict=True)
        with suppress(psutil.Error):
            resident_bytes = psutil.Process(process_id).memory_info().rss
            untouched[process_id] = max(0, sum(plans) - max(0, resident_bytes - min(hosts)))
    return untouched


def is_running(process_id: int, started: float) -> bool:
    with suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(process_id)
        return abs(started_at(process) - started) < 1 and process.status() != psutil.STATUS_ZOMBIE
    return False


def started_at(process: psutil.Process) -> float:
    """Since the boot, because the time of day may be set meanwhile."""
    return process.create_time() - psutil.boot_time()


def _folder() -> Path:
    return cache_folder() / "reservations"


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
