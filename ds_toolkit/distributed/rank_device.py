"""The device that a rank takes. GPUs that torch cannot use are an error, never a reason to train on the CPU."""

import os
import socket
import warnings
from dataclasses import replace

import torch

from ds_toolkit.config.groups import DeviceSettings
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.utils import hardware, torch_build


def gpu_fault(count: int | None = None) -> str | None:
    """Why torch cannot use this machine's first `count` GPUs, with the remedy. None if it can, or there are none."""
    if torch.version.hip:
        # What follows knows NVIDIA's architectures only.
        return None
    with warnings.catch_warnings(action="ignore"):
        # torch's own warnings say the same, less exactly.
        seen = tuple(torch.cuda.get_device_capability(gpu) for gpu in hardware.visible_gpus()[:count])
    architectures = torch.cuda.get_arch_list() if seen else []
    build = torch_build.Build(torch.__version__, torch.version.cuda, architectures)
    if torch_build.are_hidden() or (seen and all(torch_build.has_kernels(build, each) for each in seen)):
        return None
    if not (gpus := torch_build.machine_gpus()):
        return None
    if fault := torch_build.mismatch(build, replace(gpus, capabilities=seen)):
        return f"{fault}. {torch_build.remedy(replace(gpus, capabilities=seen or gpus.capabilities))}"
    if named := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return f"CUDA_VISIBLE_DEVICES={named!r} names no usable GPU. Correct or unset it"
    return f"The driver ({gpus.driver}) lists GPUs, but CUDA {build.cuda} does not start on them. Check `nvidia-smi`"


def require_usable_gpus(count: int | None = None) -> None:
    if fault := gpu_fault(count):
        raise UserError(f"{fault}, or add --use_cpu.")


def take_device(settings: DeviceSettings, local_rank: int, local_size: int) -> torch.device:
    """Choose this rank's device, and make it current.

    A rank that sees fewer GPUs than the machine has ranks may have been given its own, as by `srun`.
    """
    if not settings.use_cpu:
        require_usable_gpus(local_size)
    gpus = [] if settings.use_cpu else hardware.visible_gpus()
    if gpus:
        torch.cuda.set_device(device := gpus[local_rank % len(gpus)])
        return device
    if settings.ddp_backend == "nccl":
        raise UserError("NCCL needs GPUs, and these ranks run on the CPU. Drop --ddp_backend.")
    os.environ["DS_ACCELERATOR"] = "cpu"
    return hardware.CPU


def ranks_on_gpu(world: World, backend: str) -> int:
    """Count the ranks that share this GPU.

    All ranks call this before NCCL starts, which would fail on a shared one with a page of its own words.
    """
    own = (socket.gethostname(), str(torch.cuda.get_device_properties(world.device).uuid))
    taken = world.gather(own)
    if backend == "nccl" and len(set(taken)) < len(taken):
        raise UserError(
            f"{len(taken)} ranks were started, but between them they see {len(set(taken))} GPUs. Start one rank per "
            "GPU, or add --use_cpu."
        )
    return taken.count(own)
