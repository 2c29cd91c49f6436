"""Check that the machine has what training needs. The checks change nothing."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from ds_toolkit.compat.deepspeed import native_ops
from ds_toolkit.distributed.rank_device import unusable_gpu_reason
from ds_toolkit.errors import first_line
from ds_toolkit.utils import hardware, nvml, torch_build, words
from ds_toolkit.utils.triton_trial import triton_disabled_reason

# Docker's default is 64 MiB, which is too little for NCCL and dataloader workers.
_MIN_SHARED_MEMORY = 2**30


@dataclass(frozen=True)
class Check:
    """The result of one check of the installation, such as whether there is a C++ compiler."""

    name: str
    # "warning" means that a feature is unavailable or slow. "failed" means that training cannot start.
    status: Literal["ok", "warning", "failed"]
    detail: str


def check_installation(device: torch.device) -> list[Check]:
    versions = ", ".join(f"{name} {version}" for name, version in hardware.versions().items())
    return [
        Check("versions", "ok", versions),
        *_devices(),
        _compiler(),
        *([_triton(device)] if device.type == "cuda" else []),
        *_deepspeed(),
        _shared_memory(),
        _locks(),
    ]


def _devices() -> Iterator[Check]:
    driver, gpus = nvml.driver_version(), hardware.visible_gpus()
    cpu = f"no GPU; {words.counted(hardware.usable_cores(), 'core')} of {hardware.device_name(hardware.CPU)}"
    yield Check("devices", "ok", ", ".join(f"{gpu.index}: {hardware.device_name(gpu)}" for gpu in gpus) or cpu)
    if reason := unusable_gpu_reason():
        yield Check("driver", "warning", f"{reason}. Until then, only --use_cpu trains.")
    elif gpus:
        yield Check("driver", "ok", f"{driver or 'not known to NVML'}, with torch for CUDA {torch.version.cuda}")
    elif driver and torch_build.are_hidden():
        yield Check("driver", "warning", f"{driver}, but CUDA_VISIBLE_DEVICES hides every GPU. Unset it to use them.")
    else:
        yield Check("driver", "ok", "no NVIDIA GPU, so ranks run on the CPU")


def _compiler() -> Check:
    if compiler := native_ops.compiler():
        return Check("compiler", "ok", compiler)
    return Check("compiler", "warning", "Offloading and --torch_compile need a C++ compiler. Install g++.")


def _triton(gpu: torch.device) -> Check:
    if reason := triton_disabled_reason(gpu):
        return Check("triton", "warning", f"The fused loss, --torch_compile and Liger cannot run: {reason}.")
    return Check("triton", "ok", "a trial kernel ran")


def _deepspeed() -> Iterator[Check]:
    try:
        import deepspeed  # noqa: F401 (the import itself is the check)
    except Exception as error:
        yield Check("deepspeed", "failed", f"It does not import ({first_line(error)}). Run `make install` again.")
        return
    states = {op: "built" if native_ops.is_built(op) else "compiled on first use" for op in ("cpu_adam", "async_io")}
    yield Check("ops", "ok", ", ".join(f"{op} {state}" for op, state in states.items()))
    if native_ops.has_libaio():
        yield Check("libaio", "ok", "found")
    else:
        yield Check("libaio", "warning", "zero3-nvme needs libaio's headers, which are missing. Install libaio-dev.")


def _shared_memory(folder: Path = Path("/dev/shm")) -> Check:
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0
    if free >= _MIN_SHARED_MEMORY:
        return Check("shm", "ok", f"{words.size(free)} free in {folder}")
    return Check(
        "shm",
        "warning",
        f"Only {words.size(free)} is free in {folder}, through which NCCL and loader workers pass data. Start the "
        "container with --shm-size=8g.",
    )


def _locks() -> Check:
    if stale := ", ".join(map(str, native_ops.stale_locks())):
        return Check(
            "locks", "warning", f"A killed build left {stale}, on which other programs wait for ever. Delete it."
        )
    return Check("locks", "ok", "no stale build lock")
