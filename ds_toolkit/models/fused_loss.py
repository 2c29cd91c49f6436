"""What a GPU does in one kernel for a chunk of logits: the loss with its gradient, and a product summed in fp32."""

import os
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


@cache
def fusing_obstacle(device: torch.device) -> str | None:
    """Why `cross_entropy` cannot run on this device, if it cannot."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernel needs an Ampere GPU or a later one"
    if not find_spec("triton"):
        return "Triton is not installed"
    # Triton compiles a launcher for each kernel.
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "Triton needs a C compiler; install gcc"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "Triton needs Python's headers; install python3-dev"
    return None


def cross_entropy(
    logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float, gradient: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return each row's weighted loss and its likeliest token, and fill in `gradient` if there is one."""
    losses, likeliest = logits.new_empty(len(logits), dtype=torch.float32), torch.empty_like(targets)
    weights = None if weights is None else weights.to(logits.device).contiguous()
    launch(logits.contiguous(), targets.contiguous(), weights, losses, likeliest, gradient, smoothing=smoothing)
    return losses, likeliest


def launch(logits: Tensor, *others: Any, smoothing: float) -> None:
    from ds_toolkit.models.loss_kernel import BLOCK, WARPS, cross_entropy_rows

    rows, width = logits.shape
    # Triton launches on the current GPU, and a device map may have put the head on another.
    with torch.cuda.device_of(logits):
        cross_entropy_rows[(rows,)](logits, *others, width, float(smoothing), BLOCK, num_warps=WARPS)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a product in half precision to a sum in fp32, without a temporary of that size."""
    torch.addmm(total, left, right, torch.float32, out=total)
