"""Measure each device's matmul speed, and the all-reduce bandwidth and latency between the devices."""

import timeit
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ds_toolkit.distributed.world import World
from ds_toolkit.models.load.build import DTYPES
from ds_toolkit.utils import hardware

# These sizes are large enough to reach the device's full speed.
_MATRIX_SIDE = {"cpu": 1024, "cuda": 4096}
_MESSAGE_BYTES = {"cpu": 2**25, "cuda": 2**27}
_TRIES = 10


def survey(world: World, precisions: list[str]) -> dict[str, Any]:
    """Measure each device's matmul speed and memory, and the all-reduce bandwidth and latency between the devices.

    All ranks call this together, so that each device is measured while the other devices are busy, as in training.
    """
    device_facts = {
        "name": hardware.device_name(world.device),
        "memory_bytes": hardware.memory_bytes(world.device, world.local_size),
        "free_bytes": hardware.free_bytes(world.device) if world.device.type == "cuda" else None,
        "matmul_flops": {precision: _matmul_flops(world, precision) for precision in precisions},
    }
    return {"devices": world.gather(device_facts), "interconnect": _interconnect(world) if world.size > 1 else None}


def _best_seconds(world: World, work: Callable[[], object]) -> float:
    """Return the shortest of several timings of `work`, including the GPU work that it queues."""

    def work_and_wait() -> None:
        work()
        hardware.synchronise([world.device])

    world.barrier()
    hardware.synchronise([world.device])
    return min(timeit.repeat(work_and_wait, number=1, repeat=_TRIES))


def _matmul_flops(world: World, precision: str) -> float:
    side = _MATRIX_SIDE[world.device.type]
    matrix = torch.randn(side, side, device=world.device, dtype=DTYPES[precision])
    # Time several products together on a GPU, where a single one is too short to hide the launch overhead.
    count = 8 if world.device.type == "cuda" else 1
    seconds = _best_seconds(world, lambda: [torch.nn.functional.linear(matrix, matrix) for _ in range(count)])
    return count * 2 * side**3 / seconds


def _interconnect(world: World) -> dict[str, float]:
    message = torch.zeros(_MESSAGE_BYTES[world.device.type] // 4, device=world.device)
    # Take the largest of the ranks' best times, since the last rank to arrive sees only part of a small message's
    # latency.
    large, small = (
        max(world.gather(_best_seconds(world, lambda part=part: dist.all_reduce(part))))  # type: ignore[misc]
        for part in (message, message[:1])
    )
    # The bytes that a ring all-reduce sends over each link. This gives NCCL's "bus bandwidth", which is comparable
    # between numbers of ranks.
    moved = 2 * message.nbytes * (world.size - 1) / world.size
    return {"bytes_per_second": moved / large, "latency_seconds": small}
