"""Select a rank's device. If the machine has GPUs that torch cannot use, fail instead of training on the CPU."""

import os
import socket
import warnings

import torch

from ds_toolkit.config.groups import DeviceSettings
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.utils import hardware, torch_build


def unusable_gpu_reason(count: int | None = None) -> str | None:
    """Return a message that says why torch cannot use this machine's first `count` GPUs, and how to fix that.

    Return None if torch can use them, or if the machine has no GPUs.
    """
    if torch.version.hip:
        # The checks below cover NVIDIA GPUs only.
        return None
    with warnings.catch_warnings(action="ignore"):
        # torch warns of the same problems, but less precisely.
        visible = tuple(torch.cuda.get_device_capability(gpu) for gpu in hardware.visible_gpus()[:count])
    build = torch_build.Build(torch.__version__, torch.version.cuda, torch.cuda.get_arch_list() if visible else [])
    are_usable = visible and all(torch_build.has_kernels(build, capability) for capability in visible)
    if are_usable or torch_build.are_hidden() or not (gpus := torch_build.machine_gpus()):
        return None
    if reason := torch_build.mismatch(build, gpus._replace(capabilities=visible)):
        return f"{reason}. {torch_build.remedy(gpus._replace(capabilities=visible or gpus.capabilities))}"
    if named := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return f"CUDA_VISIBLE_DEVICES={named!r} names no usable GPU. Correct or unset it"
    return f"The driver ({gpus.driver}) lists GPUs, but CUDA {build.cuda} does not start on them. Check `nvidia-smi`"


def require_usable_gpus(count: int | None = None) -> None:
    if reason := unusable_gpu_reason(count):
        raise UserError(f"{reason}, or add --use_cpu.")


def take_device(settings: DeviceSettings, local_rank: int, local_size: int) -> torch.device:
    """Choose this rank's device, and make it the current device.

    The rank takes the GPU whose index is its local rank, modulo the number of visible GPUs. The modulo is needed
    because a launcher such as `srun` can make just one GPU visible to each rank.
    """
    if not settings.use_cpu:
        require_usable_gpus(local_size)
        if gpus := hardware.visible_gpus():
            torch.cuda.set_device(device := gpus[local_rank % len(gpus)])
            return device
    if settings.ddp_backend == "nccl":
        raise UserError("NCCL needs GPUs, and these ranks run on the CPU. Drop --ddp_backend.")
    os.environ["DS_ACCELERATOR"] = "cpu"
    return hardware.CPU


def ranks_on_gpu(world: World, backend: str) -> int:
    """Count the ranks that use this rank's GPU. Under NCCL, raise a `UserError` if any ranks share a GPU.

    All ranks call this before NCCL starts, because NCCL would fail on a shared GPU with a page of error output.
    """
    gpu_id = (socket.gethostname(), str(torch.cuda.get_device_properties(world.device).uuid))
    gpu_ids = world.gather(gpu_id)
    if backend == "nccl" and len(set(gpu_ids)) < len(gpu_ids):
        raise UserError(
            f"{len(gpu_ids)} ranks were started, but between them they see {len(set(gpu_ids))} GPUs. Start one rank "
            "per GPU, or add --use_cpu."
        )
    return gpu_ids.count(gpu_id)
