"""Runs every check of the machine, quickest first."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial

from ....kernels.child_process import ChildProcess
from ....kernels.interface import first_line
from ...errors import Error
from . import host, probes
from .c_compiler import compiler_checks
from .checks import Check
from .gpus import Gpus
from .packages import package_checks


def machine_checks() -> Iterator[Check]:
    """The probes run side by side, in other processes, which end if the iterator is closed."""
    gpus = Gpus()
    yield from _guarded("CPU", host.processor_checks)
    yield from _guarded("Limits", host.limit_checks)
    yield from _guarded("GPU", gpus.checks)  # before a probe takes any of a GPU's memory
    with ExitStack() as running:
        wanted = (probes.kernels(), probes.hub(), probes.triton(gpus), probes.torch(gpus))
        slow = [(probe.topic, _started(probe, running)) for probe in wanted if probe]
        yield from _guarded("Disk", host.disk_checks)
        yield from _guarded("Packages", partial(package_checks, with_triton=gpus.use_triton))
        if gpus.use_triton:
            yield from _guarded("Compiler", compiler_checks)
        for topic, checks in slow:
            yield from _guarded(topic, checks)


def _started(probe: probes.Probe, running: ExitStack) -> Callable[[], Iterable[Check]]:
    try:
        process = ChildProcess(*probe.command, most_seconds=probe.most_seconds)
    except OSError as error:
        failure = _unchecked(probe.topic, error)
        return lambda: [failure]
    running.callback(process.close)
    return lambda: probe.read(process.outcome())


def _guarded(topic: str, checks: Callable[[], Iterable[Check]]) -> Iterator[Check]:
    """Turns any exception into a warning, so that one check failing on an odd machine spares the rest."""
    try:
        yield from checks()
    except Exception as error:
        yield _unchecked(topic, error)


def _unchecked(topic: str, error: Exception) -> Check:
    if isinstance(error, Error):
        return Check("unchecked", topic, "warning", error.message, error.fix)
    return Check("unchecked", topic, "warning", f"Could not be checked ({first_line(error)}).")
