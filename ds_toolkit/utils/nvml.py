"""Query a GPU through NVIDIA's management library, NVML. A query returns None if NVML reports an error."""

import os
import statistics
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import pynvml
import torch

T = TypeVar("T")
# NVML averages utilisation over at least a sixth of a second.
_SAMPLE_SECONDS = 0.1
# Bytes per second over one NVLink, from Volta to Hopper. Later GPUs have faster links.
_NVLINK_BYTES = 25e9


def _nvml_query(query: Callable[..., T]) -> Callable[..., T | None]:
    """Decorate a function so that NVML is initialised while it runs, and so that it returns None on an NVML error.

    Decorated functions may call each other or run at the same time, because NVML counts its initialisations.
    """

    @wraps(query)
    def guarded(*arguments: Any) -> T | None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            try:
                return query(*arguments)
            finally:
                pynvml.nvmlShutdown()
        return None

    return guarded


def _handle(device: torch.device) -> Any:
    """Return NVML's handle for a CUDA device.

    The device is looked up by UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER.
    """
    uuid = torch.cuda.get_device_properties(device).uuid
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError_NotFound:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


@_nvml_query
def driver_version() -> str:
    return str(pynvml.nvmlSystemGetDriverVersion())


@_nvml_query
def is_virtual(device: torch.device) -> bool:
    """Return whether the GPU is a vGPU: a share of a card that a hypervisor divides among its guests."""
    return bool(pynvml.nvmlDeviceGetVirtualizationMode(_handle(device)) == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU)


@_nvml_query
def process_bytes(device: torch.device) -> int | None:
    """Return the GPU memory that this process holds now. The process must already be using the GPU."""
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(_handle(device))
    # In a container, NVML reports the host's process ids, so none matches. If only one process uses the GPU, it is this
    # one.
    candidates = [process for process in processes if process.pid == os.getpid()] or processes
    return candidates[0].usedGpuMemory if len(candidates) == 1 else None


class Links(NamedTuple):
    """A GPU's PCIe and NVLink bandwidth, in bytes per second in one direction."""

    pcie: float
    nvlink: float
    # Whether all the GPU's NVLinks lead to the same other GPU, as with a bridge between two PCIe cards.
    is_bridged: bool


@_nvml_query
def links(device: torch.device) -> Links:
    handle = _handle(device)
    # A PCIe 3 lane carries 1 GB/s, and each later generation doubles that.
    lane = 1e9 * 2.0 ** (pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle) - 3)
    # NVML returns an error for a link that the GPU does not have.
    possible = range(pynvml.NVML_NVLINK_MAX_LINKS)
    active = [link for link in possible if _nvml_query(pynvml.nvmlDeviceGetNvLinkState)(handle, link)]
    ends = {_gpu_at_end(handle, link) for link in active}
    return Links(
        pcie=lane * pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle),
        nvlink=len(active) * _NVLINK_BYTES,
        is_bridged=len(ends) == 1 and None not in ends,
    )


@_nvml_query
def _gpu_at_end(handle: Any, link: int) -> str | None:
    """Return the PCI address of the GPU at the other end of an NVLink, or None if that end is not a GPU."""
    if pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link) != pynvml.NVML_NVLINK_DEVICE_TYPE_GPU:
        return None
    return str(pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link).busId)


@_nvml_query
def top_clock(device: torch.device) -> float:
    """Return the highest clock rate of a GPU's streaming multiprocessors, in hertz."""
    return float(1e6 * pynvml.nvmlDeviceGetMaxClockInfo(_handle(device), pynvml.NVML_CLOCK_SM))


@_nvml_query
def memory_bandwidth(device: torch.device) -> float:
    """Return a GPU's memory bandwidth in bytes per second, assuming two transfers per clock cycle."""
    cycles = 1e6 * pynvml.nvmlDeviceGetMaxClockInfo(_handle(device), pynvml.NVML_CLOCK_MEM)
    return float(2 * cycles * pynvml.nvmlDeviceGetMemoryBusWidth(_handle(device)) / 8)


class Utilisation:
    """Measures GPU utilisation between `start` and `stop`: the fraction of the time in which a kernel was running.

    The result is averaged over the GPUs.
    """

    def __init__(self, devices: list[torch.device]) -> None:
        self.gpus = [device for device in devices if device.type == "cuda"]
        self.samples: list[int] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=_nvml_query(self._sample), daemon=True)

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
