"""The limits that Linux control groups put on this process, in either version, from it up to the root."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from .reservations import untouched_bytes

_FILE_PAGES = ("active_file", "inactive_file")
_MEMORY_FILES = (
    ("memory.max", "memory.current"),
    ("memory.high", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except (OSError, ValueError):
        return []


def _numbers(*paths: Path) -> list[int]:
    """Leaves out `max` and `-1`, which mean no limit."""
    return [int(word) for path in paths for word in _words(path) if word.isdigit()]


def _folders(controller: str, root: Path, process: int | str = "self") -> Iterator[Path]:
    for line in _words(root / f"proc/{process}/cgroup"):
        _, controllers, group = (*line.split(":", 2), "", "")[:3]
        if controllers and controller not in controllers.split(","):
            continue
        # In a container the group's own folder is often mounted as the root, which the walk also reaches.
        inside = PurePosixPath(group.lstrip("/"))
        for level in (inside, *inside.parents):
            yield root / "sys/fs/cgroup" / (controller if controllers else "") / level


def memory_limits(root: Path = Path("/")) -> Iterator[tuple[int, int]]:
    """Each limit, and how much of it is free. Cached file pages are free: the kernel drops them.

    What another engine has reserved counts as used in that process's own groups.
    """
    others = [(set(_folders("memory", root, process)), size) for process, size in untouched_bytes().items()]
    for folder in _folders("memory", root):
        reserved_bytes = sum(size for folders, size in others if folder in folders)
        for limit_file, usage_file in _MEMORY_FILES:
            for limit in _numbers(folder / limit_file):
                words = _words(folder / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=False))
                files = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in _FILE_PAGES)
                yield (
                    limit,
                    max(0, limit - reserved_bytes - max(0, sum(_numbers(folder / usage_file)) - files)),
                )


def core_quotas(root: Path = Path("/")) -> Iterator[float]:
    for folder in _folders("cpu", root):
        match _numbers(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            case [quota, period] if period:
                yield quota / period
