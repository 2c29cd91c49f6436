"""What the devices and the links between them can do, measured."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ds_toolkit.distributed.world import World
from ds_toolkit.models.load.build import DTYPES
from ds_toolkit.utils import hardware

# Large enough to run at the device's full rate.
_MATRIX_SIDE = {"cpu": 1024, "cuda": 4096}
_MESSAGE_BYTES = {"cpu": 2**25, "cuda": 2**27}
_TRIES = 10


def survey(world: World, precisions: list[str]) -> dict[str, Any]:
    """Measure the devices and the links between them.

    Every rank calls this, so the devices are measured while all are busy, as they are in training.
    """
    own = {
        "name": hardware.device_name(world.device),
        "memory_bytes": hardware.memory_bytes(world.device, world.local_size),
        "free_bytes": hardware.free_bytes(world.device) if world.device.type == "cuda" else None,
        "matmul_flops": {precision: _matmul_flops(world, precision) for precision in precisions},
    }
    return {"devices": world.gather(own), "interconnect": _interconnect(world) if world.size > 1 else None}


def _best_seconds(world: World, work: Callable[[], object]) -> float:
    world.barrier()
    times = []
    for _ in range(_TRIES):
        hardware.synchronise([world.device])
        started = time.perf_counter()
        work()
        hardware.synchronise([world.device])
        times.append(time.perf_counter() - started)
    return min(times)


def _matmul_flops(world: World, precision: str) -> float:
    side = _MATRIX_SIDE[world.device.type]
    matrix = torch.randn(side, side, device=world.device, dtype=DTYPES[precision])
    # Several in a row on a GPU, where one is over before the next could be launched.
    count = 8 if world.device.type == "cuda" else 1
    seconds = _best_seconds(world, lambda: [torch.nn.functional.linear(matrix, matrix) for _ in range(count)])
    return count * 2 * side**3 / seconds


def _interconnect(world: World) -> dict[str, float]:
    message = torch.zeros(_MESSAGE_BYTES[world.device.type] // 4, device=world.device)
    # The slowest rank's best, since a rank that arrives last sees little of a small message's way.
    large, small = (
        max(world.gather(_best_seconds(world, lambda part=part: dist.all_reduce(part))))  # type: ignore[misc]
        for part in (message, message[:1])
    )
    # What a ring moves over each link, which is comparable between numbers of ranks (NCCL's "bus bandwidth").
    moved = 2 * message.nbytes * (world.size - 1) / world.size
    return {"bytes_per_second": moved / large, "latency_seconds": small}
