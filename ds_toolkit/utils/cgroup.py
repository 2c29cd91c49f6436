"""Read the memory and CPU limits that a container or a job scheduler sets through Linux's cgroups.

The machine's total memory and core count do not reflect these limits.
"""

import math
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its ancestors, because any of them may set a limit.

    `controller` is "memory" or "cpu". Under cgroup v1, only that controller's folders are yielded. Under cgroup v2, all
    controllers share the same folders.
    """
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_MOUNT / controllers / level for level in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[float]:
    """Return the numbers in these files of a cgroup's folder, skipping files that do not exist.

    The values "max" and "-1" mean that there is no limit, and are returned as infinity.
    """
    words = (word for name in names if (folder / name).exists() for word in (folder / name).read_text().split())
    return [math.inf if word in ("max", "-1") else int(word) for word in words]


def memory_limit() -> float:
    """Return the cgroup's memory limit for this process in bytes, or infinity if there is no limit."""
    limits = (_numbers(folder, "memory.max", "memory.limit_in_bytes") for folder in _folders("memory"))
    return min((limit for found in limits for limit in found), default=math.inf)


def free_memory() -> float:
    """Return the bytes left below the cgroup's memory limit, or infinity. Cached files count as free."""
    free = math.inf
    for folder in _folders("memory"):
        limits, statistics = _numbers(folder, "memory.max", "memory.limit_in_bytes"), folder / "memory.stat"
        if limits and statistics.exists():
            sizes = dict(map(str.split, statistics.read_text().splitlines()))
            # The first two names are those of cgroup v2.
            used = sum(int(sizes.get(name, 0)) for name in ("anon", "shmem", "total_rss", "total_shmem"))
            free = min(free, limits[0] - used)
    return free


def cpu_limit() -> float:
    """Return the cgroup's CPU quota for this process in cores, or infinity if there is no quota."""
    quotas = (_numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for folder in _folders("cpu"))
    return min((quota[0] / quota[1] for quota in quotas if quota), default=math.inf)
