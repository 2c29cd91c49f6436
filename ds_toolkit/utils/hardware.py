"""Query this machine's cores, memory and GPUs, and the installed library versions."""

import os
import platform
import resource
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from ds_toolkit.errors import UserError
from ds_toolkit.utils import cgroup, nvml
from ds_toolkit.utils.version import __version__
from ds_toolkit.utils.waiting import waiting

CPU = torch.device("cpu")
_LIBRARIES = ("torch", "deepspeed", "transformers", "accelerate", "peft", "datasets")


def usable_cores() -> int:
    """Return the number of physical cores that this process may use."""
    allowed = len(os.sched_getaffinity(0))
    return max(1, int(min(allowed, psutil.cpu_count(logical=False) or allowed, cgroup.cpu_limit())))


def host_bytes() -> int:
    """Return the host's memory, or the smaller limit that a container or a job scheduler sets."""
    return int(min(psutil.virtual_memory().total, cgroup.memory_limit()))


def free_host_bytes() -> int:
    """Return the host memory that can still be taken without swapping, or reaching a container's limit."""
    return int(min(psutil.virtual_memory().available, cgroup.free_memory()))


def visible_gpus() -> list[torch.device]:
    # `device_count` alone is not enough: it asks NVML, which also counts GPUs whose driver torch cannot use.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cuda", index) for index in range(count)]


def free_bytes(device: torch.device) -> int:
    """Return the GPU memory that other processes have not taken. For the CPU, return the host's memory."""
    if device.type != "cuda":
        return host_bytes()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether the device is a GPU with native bf16 support."""
    # `torch.cuda.is_bf16_supported` also counts emulation, which is slower than fp32.
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def cpu_has_bf16() -> bool:
    """Return whether the CPU has instructions for matrix products in bf16."""
    return bool({"avx512_bf16", "amx_bf16"} & set((_cpuinfo_field("flags") or "").split()))


def require_precision(precision: str, device: torch.device) -> None:
    if precision == "bf16" and device.type == "cuda" and not has_fast_bf16(device):
        raise UserError(f"A {device_name(device)} has no bf16. Drop --bf16 (or the DeepSpeed file's), or use --fp16.")


def memory_bytes(device: torch.device, local_ranks: int) -> int:
    """Return the memory available to one rank: its GPU's total memory, or an equal share of the host's memory."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return host_bytes() // local_ranks


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return _cpuinfo_field("model name") or platform.machine()


def _cpuinfo_field(name: str) -> str | None:
    fields = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return next((value.strip() for key, _, value in fields if key.strip() == name), None)


def _device_model(device: torch.device) -> str:
    """Return a GPU's compute capability, or a CPU's family and model number.

    A CPU's name alone does not identify the CPU, because virtual machines give several CPU generations the same name.
    """
    if device.type == "cuda":
        return "compute capability {}.{}".format(*torch.cuda.get_device_capability(device))
    return (
        f"family {_cpuinfo_field('cpu family')}, model {_cpuinfo_field('model')}"
        if _cpuinfo_field("model")
        else platform.machine()
    )


def describe(device: torch.device) -> dict[str, Any]:
    return {
        "device_type": device.type,
        "device_name": device_name(device),
        "device_model": _device_model(device),
        "device_memory_bytes": memory_bytes(device, local_ranks=1),
        "host_memory_bytes": host_bytes(),
        "cores": usable_cores(),
        "threads_per_rank": torch.get_num_threads(),
        "platform": platform.platform(),
    }


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), "ds_toolkit": __version__} | {
        library: version(library) for library in _LIBRARIES
    }


@waiting()
def synchronise(devices: list[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def process_peak_bytes(device: torch.device) -> int:
    """Return this process's peak memory on `device`.

    On a GPU, the result includes the allocator's cache and the CUDA context. On a CPU, it is the peak resident memory.
    """
    if device.type != "cuda":
        return peak_resident_bytes()
    # NVML reports only current usage. The part outside torch's pool is the CUDA context, which never shrinks, so its
    # current size is also its peak.
    outside_pool = max(0, (nvml.process_bytes(device) or 0) - torch.cuda.memory_reserved(device))
    return torch.cuda.max_memory_reserved(device) + outside_pool
