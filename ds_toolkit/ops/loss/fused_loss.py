"""Fused GPU operations on a chunk of logits: cross-entropy with its gradient, and a product accumulated in fp32."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ds_toolkit.utils.triton_trial import triton_disabled_reason


@cache
def fusion_disabled_reason(device: torch.device) -> str | None:
    """Return why `cross_entropy` cannot run on this device, or None if it can."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernel needs an Ampere GPU or a later one"
    return triton_disabled_reason(device)


def cross_entropy(
    logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float, gradient: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Compute the cross-entropy of each row of `logits` with a Triton kernel.

    Return each row's loss, multiplied by its entry of `weights`, and each row's most likely token. If `gradient` is
    given, the gradient with respect to the logits is written into it.
    """
    losses, likeliest = logits.new_empty(len(logits), dtype=torch.float32), torch.empty_like(targets)
    weights = None if weights is None else weights.to(logits.device).contiguous()
    launch(logits.contiguous(), targets.contiguous(), weights, losses, likeliest, gradient, smoothing=smoothing)
    return losses, likeliest


def launch(logits: Tensor, *others: Any, smoothing: float) -> None:
    from ds_toolkit.ops.loss.loss_kernel import BLOCK, WARPS, cross_entropy_rows

    rows, width = logits.shape
    # Triton launches on the current GPU, and a device map may have put the head on another.
    with torch.cuda.device_of(logits):
        cross_entropy_rows[(rows,)](logits, *others, width, float(smoothing), BLOCK, num_warps=WARPS)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right`, a product of half-precision matrices, to the fp32 tensor `total` without a temporary copy."""
    torch.addmm(total, left, right, torch.float32, out=total)
