"""Keep a list of an unfinished run's launches in its output folder. The list is deleted when the run finishes."""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ds_toolkit.distributed.world import World
from ds_toolkit.utils.files import write_json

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
    agent_id = ""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        parents = psutil.Process().parents()
        agent = next((parent for parent in parents if parent.name() in ("pt_elastic", "torchrun")), parents[0])
        agent_id = f"{socket.gethostname()}/{agent.pid}/{agent.create_time():.0f}"
    return set(world.gather(agent_id)) - {""}
