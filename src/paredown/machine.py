"""What this process may use of its machine. In a container or a cluster's job, that is less than the machine has."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_GROUPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def ram() -> int:
    """Bytes. A process that exceeds its control group's limit is killed without a word."""
    limits = (
        _numbers(folder / name) for folder in _groups("memory") for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min([psutil.virtual_memory().total, *(limit for each in limits for limit in each)])


def free_ram() -> int:
    return min(psutil.virtual_memory().available, max(0, ram() - psutil.Process().memory_info().rss))


def core_quota() -> int | None:
    """Threads beyond it only wait for each other."""
    names = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    found = ([n for name in files for n in _numbers(folder / name)] for folder in _groups("cpu") for files in names)
    return min((math.ceil(each[0] / each[1]) for each in found if len(each) == 2), default=None)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in either version of Linux's interface."""
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in _GROUPS.read_text().splitlines()):
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (_MOUNT / (controllers and controller) / group for group in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """No limit is written as max or as -1."""
    with suppress(OSError):
        return [int(word) for word in file.read_text().split() if word.isdecimal()]
    return []
