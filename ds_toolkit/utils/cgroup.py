"""The limits that a container or a batch system has put on this process, which the host's own figures do not show."""

import math
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _folders(controller: str) -> Iterator[Path]:
    """This process's group and those around it, since any of them may limit it. Version 2 names no controllers."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_MOUNT / controllers / each for each in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[float]:
    """The numbers in those of the files that exist, with infinity for no limit."""
    words = (word for name in names if (folder / name).exists() for word in (folder / name).read_text().split())
    return [math.inf if word in ("max", "-1") else int(word) for word in words]


def memory_limit() -> float:
    """The limit on memory in bytes, or infinity."""
    limits = (_numbers(folder, "memory.max", "memory.limit_in_bytes") for folder in _folders("memory"))
    return min((limit for found in limits for limit in found), default=math.inf)


def cpu_limit() -> float:
    """The limit on CPU time in cores, or infinity."""
    quotas = (_numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for folder in _folders("cpu"))
    return min((quota[0] / quota[1] for quota in quotas if quota), default=math.inf)
