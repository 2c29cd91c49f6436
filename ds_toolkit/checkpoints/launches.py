"""Keep a list of an unfinished run's launches in its output folder. The list is deleted when the run finishes."""

import json
import os
import re
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ds_toolkit.distributed.world import World
from ds_toolkit.utils.files import write_json
from ds_toolkit.utils.notices import notify

LAUNCHES = ".launches"


class Launch(NamedTuple):
    """One start of a run's ranks that got as far as training."""

    # When rank 0's process started, in seconds since 1970.
    started: float
    # The ids of the torchrun agents that started the ranks.
    agents: list[str]
    global_batch_size: int


def launches_in(folder: Path) -> list[Launch]:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return [Launch(**entry) for entry in json.loads((folder / LAUNCHES).read_bytes())]
    return []


def add_launch(folder: Path, agents: set[str], global_batch_size: int) -> list[Launch]:
    """Add this process's launch to the folder's list, and return the list."""
    # `create_time` alone is up to a second early, because Linux gives the time of booting in whole seconds.
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - (psutil.Process().create_time() - psutil.boot_time())
    launches = [*launches_in(folder), Launch(time.time() - age, sorted(agents), global_batch_size)]
    write_json(folder / LAUNCHES, [launch._asdict() for launch in launches])
    return launches


def launches_by(folder: Path, agents: set[str]) -> list[Launch]:
    """Return the folder's launches by any of these torchrun agents. If there is one, torchrun has restarted the run."""
    return [launch for launch in launches_in(folder) if agents.intersection(launch.agents)]


def torchrun_agents(world: World) -> set[str]:
    """Return an id of each torchrun agent process that started one of the ranks. All ranks call this.

    torchrun's own restart count cannot show a restart, because it misses those caused by a machine joining or leaving.
    """
    agent = _agent()
    return set(world.gather(f"{socket.gethostname()}/{agent.pid}/{agent.create_time():.0f}" if agent else "")) - {""}


def warn_if_torchrun_would_hang(world: World) -> None:
    """Warn of a torchrun with a range of machines that would hang when they change. All ranks call this.

    By default, each agent remembers where the first round's rank 0 had its store, and sends later ranks there too.
    """
    agent = _agent()
    command = " ".join([*agent.cmdline(), "nnodes", os.environ.get("PET_NNODES", "")]) if agent else ""
    is_elastic = re.search(r"nnodes[ =]\d+:\d+", command)
    if world.maximum(bool(is_elastic) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"):
        notify(
            "torchrun will hang when a machine joins. To prevent that, start it with "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 on every machine."
        )


def _agent() -> psutil.Process | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    parents = psutil.Process().parents()
    return next((parent for parent in parents if parent.name() in ("pt_elastic", "torchrun")), parents[0])
