"""Read the memory and CPU limits that a container or a job scheduler sets. The host's totals do not show them."""

import math
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, since any of them may set a limit.

    A line of /proc/self/cgroup counts if it lists `controller`, or if it lists no controllers, as under cgroup v2.
    """
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_MOUNT / controllers / level for level in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[float]:
    """Return the numbers in the named files, skipping files that do not exist. "No limit" becomes infinity."""
    words = (word for name in names if (folder / name).exists() for word in (folder / name).read_text().split())
    return [math.inf if word in ("max", "-1") else int(word) for word in words]


def memory_limit() -> float:
    """Return the memory limit in bytes, or infinity if there is none."""
    limits = (_numbers(folder, "memory.max", "memory.limit_in_bytes") for folder in _folders("memory"))
    return min((limit for found in limits for limit in found), default=math.inf)


def cpu_limit() -> float:
    """Return the CPU quota in cores, or infinity if there is none."""
    quotas = (_numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for folder in _folders("cpu"))
    return min((quota[0] / quota[1] for quota in quotas if quota), default=math.inf)
