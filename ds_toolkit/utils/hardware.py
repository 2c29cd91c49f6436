"""What this rank runs on."""

import os
import platform
import resource
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

import ds_toolkit
from ds_toolkit.errors import UserError
from ds_toolkit.utils import cgroup, nvml
from ds_toolkit.utils.waiting import waiting

CPU = torch.device("cpu")
_LIBRARIES = ("torch", "deepspeed", "transformers", "accelerate", "peft", "datasets")


def usable_cores() -> int:
    """Physical cores that this process may run on."""
    allowed = len(os.sched_getaffinity(0))
    return max(1, int(min(allowed, psutil.cpu_count(logical=False) or allowed, cgroup.cpu_limit())))


def host_bytes() -> int:
    """The host's memory, or the part of it that a container or batch job may use."""
    return int(min(psutil.virtual_memory().total, cgroup.memory_limit()))


def visible_gpus() -> list[torch.device]:
    # The count alone comes from NVML, which also sees cards on a driver that torch cannot use.
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]


def free_bytes(device: torch.device) -> int:
    """What other processes have left of the device."""
    if device.type != "cuda":
        return host_bytes()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def has_fast_bf16(device: torch.device) -> bool:
    # `torch.cuda.is_bf16_supported` also counts emulation, which is slower than fp32.
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def require_precision(precision: str, device: torch.device) -> None:
    if precision == "bf16" and device.type == "cuda" and not has_fast_bf16(device):
        raise UserError(f"A {device_name(device)} has no bf16. Drop --bf16 (or the DeepSpeed file's), or use --fp16.")


def memory_bytes(device: torch.device, local_ranks: int) -> int:
    """The memory that one rank may count on; CPU ranks share the host's."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return host_bytes() // local_ranks


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return _cpu_fact("model name") or platform.machine()


def _cpu_fact(name: str) -> str | None:
    facts = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return next((value.strip() for key, _, value in facts if key.strip() == name), None)


def _device_model(device: torch.device) -> str:
    """The processor's family and model. Virtual machines give several generations of processor one name."""
    if device.type == "cuda":
        return "compute capability {}.{}".format(*torch.cuda.get_device_capability(device))
    return f"family {_cpu_fact('cpu family')}, model {_cpu_fact('model')}" if _cpu_fact("model") else platform.machine()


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
    return {"python": platform.python_version(), "ds_toolkit": ds_toolkit.__version__} | {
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
    """The most memory that the process has taken on its device, allocator slack and CUDA context included."""
    if device.type != "cuda":
        return peak_resident_bytes()
    # NVML knows the present only; what it sees beyond torch's pool is the context, which does not shrink.
    outside_pool = max(0, (nvml.process_bytes(device) or 0) - torch.cuda.memory_reserved(device))
    return torch.cuda.max_memory_reserved(device) + outside_pool
