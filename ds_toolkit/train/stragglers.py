"""Name a rank whose device has become slow, such as a GPU that overheats or a CPU that another job uses.

The ranks wait for each other in every step, so their step times are equal and show nothing. Instead, every rank times
the same matrix products from time to time.
"""

import socket
import time
from collections import Counter
from statistics import median_low
from typing import Any

import torch

from ds_toolkit.distributed.world import World
from ds_toolkit.train.step.stopping import CollectiveCallback
from ds_toolkit.utils import hardware
from ds_toolkit.utils.notices import notify

PROBE_EVERY_SECONDS = 60.0
# A rank is named once it has been this many times as slow as the typical one, in so many probes in a row.
_SLOW_FACTOR, _PROBES_IN_A_ROW = 1.5, 3
# The side of the matrices, and the number of products. They take a few tens of milliseconds.
_SIZES = {"cuda": (2048, 64), "cpu": (512, 16)}


def probe_seconds(device: torch.device) -> float:
    side, products = _SIZES[device.type]
    matrix = torch.ones(side, side, device=device)
    hardware.synchronise([device])
    started = time.perf_counter()
    for _ in range(products):
        matrix.mm(matrix)
    hardware.synchronise([device])
    return time.perf_counter() - started


class Stragglers(CollectiveCallback):
    """A Trainer callback that compares the ranks' speed at a log line, at most once in `PROBE_EVERY_SECONDS`."""

    def __init__(self, world: World) -> None:
        self._world, self._probed_at = world, time.monotonic()
        self._slow_probes = Counter[int]()

    def on_log(self, *_: Any, **__: Any) -> None:
        world = self._world
        if world.size == 1 or not world.maximum(time.monotonic() - self._probed_at > PROBE_EVERY_SECONDS):
            return
        seconds, hosts = zip(*world.gather((probe_seconds(world.device), socket.gethostname())), strict=True)
        self._probed_at, typical = time.monotonic(), median_low(seconds)
        for rank, own in enumerate(seconds):
            self._slow_probes[rank] = self._slow_probes[rank] + 1 if own > _SLOW_FACTOR * typical else 0
            if self._slow_probes[rank] == _PROBES_IN_A_ROW:
                notify(
                    f"Rank {rank} on {hosts[rank]} is slow: it needs {own / typical:.1f} times as long as the typical "
                    "rank for the same products, and all ranks wait for it. Check that machine's temperature and load."
                )
