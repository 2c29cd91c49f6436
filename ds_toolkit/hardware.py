"""What this rank runs on."""

import os
import platform
import resource
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pynvml
import torch


def usable_cores() -> int:
    """Physical cores that this process may run on."""
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def visible_gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def free_bytes(device: torch.device) -> int:
    """What other processes have left of the device."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().total)
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def has_fast_bf16(device: torch.device) -> bool:
    # `torch.cuda.is_bf16_supported` also counts emulation, which is slower than fp32.
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def memory_bytes(device: torch.device, local_ranks: int) -> int:
    """The memory that one rank may count on; CPU ranks share the host's."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total // local_ranks)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def describe(device: torch.device) -> dict[str, Any]:
    return {
        "device_type": device.type,
        "device_name": device_name(device),
        "device_memory_bytes": memory_bytes(device, local_ranks=1),
        "host_memory_bytes": psutil.virtual_memory().total,
        "cores": usable_cores(),
        "threads_per_rank": torch.get_num_threads(),
        "platform": platform.platform(),
    }


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def process_peak_bytes(device: torch.device) -> int:
    """The most memory that the process has taken on its device, allocator slack and CUDA context included."""
    if device.type != "cuda":
        return peak_resident_bytes()
    # NVML knows the present only; what it sees beyond torch's pool is the context, which does not shrink.
    outside_pool = max(0, _nvml_process_bytes(device) - torch.cuda.memory_reserved(device))
    return torch.cuda.max_memory_reserved(device) + outside_pool


def _nvml_process_bytes(device: torch.device) -> int:
    """Zero where NVML cannot tell: without a driver, or in a container, whose process ids it does not use."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            # By UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES.
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        finally:
            pynvml.nvmlShutdown()
        return sum(process.usedGpuMemory or 0 for process in processes if process.pid == os.getpid())
    return 0
