"""What NVIDIA's management library knows of a GPU. Every answer is None where it cannot tell."""

import os
import statistics
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import pynvml
import torch

T = TypeVar("T")
# NVML averages utilisation over at least a sixth of a second.
_SAMPLE_SECONDS = 0.1
# A second, over one link from Volta to Hopper. Later ones are faster.
_NVLINK_BYTES = 25e9


def _ask(question: Callable[[], T]) -> T | None:
    """Ask NVML one question. NVML counts its initialisations, so these calls may overlap."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return question()
        finally:
            pynvml.nvmlShutdown()
    return None


def _handle(device: torch.device) -> Any:
    """Find a GPU by its CUDA UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER."""
    uuid = torch.cuda.get_device_properties(device).uuid
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError_NotFound:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


def driver_version() -> str | None:
    return _ask(lambda: str(pynvml.nvmlSystemGetDriverVersion()))


def is_virtual(device: torch.device) -> bool | None:
    """Whether the GPU is a vGPU: a share of a card that a hypervisor divides among its guests."""
    return _ask(
        lambda: pynvml.nvmlDeviceGetVirtualizationMode(_handle(device)) == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU
    )


def process_bytes(device: torch.device) -> int | None:
    """What this process, which must be using the device, holds on it now."""
    processes = _ask(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(_handle(device))) or []
    # In a container NVML reports the host's process ids. A lone process can then only be this one.
    own = [process for process in processes if process.pid == os.getpid()] or processes
    return own[0].usedGpuMemory if len(own) == 1 else None


class Links(NamedTuple):
    """A GPU's connections, in bytes a second one way."""

    pcie: float
    nvlink: float
    # Whether all its NVLinks end at one other GPU, as those of a bridge between two PCIe cards do.
    is_bridged: bool


def links(device: torch.device) -> Links | None:
    return _ask(lambda: _links(_handle(device)))


def _links(handle: Any) -> Links:
    # A lane carries 1 GB/s in the third generation, and twice as much in each next one.
    lane = 1e9 * 2.0 ** (pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle) - 3)
    # A card answers with an error for a link that it does not have.
    possible = range(pynvml.NVML_NVLINK_MAX_LINKS)
    active = [link for link in possible if _ask(partial(pynvml.nvmlDeviceGetNvLinkState, handle, link))]
    ends = {_ask(partial(_gpu_at_end, handle, link)) for link in active}
    pcie = lane * pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle)
    return Links(pcie, len(active) * _NVLINK_BYTES, is_bridged=len(ends) == 1 and None not in ends)


def _gpu_at_end(handle: Any, link: int) -> str | None:
    if pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link) != pynvml.NVML_NVLINK_DEVICE_TYPE_GPU:
        return None
    return str(pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link).busId)


def top_clock(device: torch.device) -> float | None:
    """The highest clock of a GPU's multiprocessors, in hertz."""
    return _ask(lambda: 1e6 * pynvml.nvmlDeviceGetMaxClockInfo(_handle(device), pynvml.NVML_CLOCK_SM))


def memory_bandwidth(device: torch.device) -> float | None:
    """A GPU's memory bandwidth in bytes a second, from two transfers a cycle."""

    def bandwidth(handle: Any) -> float:
        cycles = 1e6 * pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM)
        return float(2 * cycles * pynvml.nvmlDeviceGetMemoryBusWidth(handle) / 8)

    return _ask(lambda: bandwidth(_handle(device)))


class Utilisation:
    """The share of the time between `start` and `stop` in which a kernel ran, on average over some GPUs."""

    def __init__(self, devices: list[torch.device]) -> None:
        self.gpus = [device for device in devices if device.type == "cuda"]
        self.samples: list[int] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=_ask, args=[self._sample], daemon=True)

    def _sample(self) -> None:
        handles = [_handle(gpu) for gpu in self.gpus]
        while not self._stopped.wait(_SAMPLE_SECONDS):
            self.samples += [pynvml.nvmlDeviceGetUtilizationRates(handle).gpu for handle in handles]

    def start(self) -> None:
        if self.gpus:
            self._thread.start()

    def stop(self) -> float | None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()
        return statistics.fmean(self.samples) / 100 if self.samples else None
