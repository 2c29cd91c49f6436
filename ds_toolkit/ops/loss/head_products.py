"""Turn the gradient of a chunk's logits into the gradients of the head's weight and of the head's input.

Both matrix products are accumulated in fp32. cuBLAS adds a half-precision product directly to an fp32 tensor. Other
devices process one slab (slice of the vocabulary) at a time, so that no temporary is as large as the head.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ds_toolkit.ops.loss import fused_loss

# The number of weights in a slab. It is small enough that the product is still in the CPU's cache when it is added.
SLAB_ELEMENTS = 2**19


def has_mixed_product(device: torch.device) -> bool:
    """Whether this device can add a half-precision matrix product directly to an fp32 tensor.

    `fused_loss.add_product` needs this. Every NVIDIA GPU can do so for fp16, and also for bf16 if the toolkit allows
    bf16 on that GPU.
    """
    return device.type == "cuda" and not torch.version.hip


def add_weight_gradient(total: Tensor, logits_grad: Tensor, states: Tensor) -> None:
    """Add `logits_grad.T @ states` to `total`, which is (vocabulary, width)."""
    if total.dtype == states.dtype:
        total.addmm_(logits_grad.T, states)
    elif has_mixed_product(total.device):
        fused_loss.add_product(total, logits_grad.T, states)
    elif states.dtype == torch.float16:
        # Multiply in fp32, because a product in fp16 could overflow.
        states = states.float()
        for slab in _slabs(total):
            total[slab].addmm_(logits_grad[:, slab].T.float(), states)
    else:
        # Each product is rounded to bf16 only once, so the error does not grow with the number of chunks.
        for slab in _slabs(total):
            total[slab].add_(logits_grad[:, slab].T @ states)


def add_states_gradient(total: Tensor, logits_grad: Tensor, weight: Tensor) -> None:
    """Add `logits_grad @ weight` to `total`, which is (position, width) and starts at zero."""
    if weight.dtype != torch.float16:
        total.add_(logits_grad @ weight)
    elif has_mixed_product(total.device):
        fused_loss.add_product(total, logits_grad, weight)
    else:
        for slab in _slabs(weight):
            total.addmm_(logits_grad[:, slab].float(), weight[slab].float())


def _slabs(weight: Tensor) -> Iterator[slice]:
    rows = max(1, SLAB_ELEMENTS // weight.shape[1])
    return (slice(start, start + rows) for start in range(0, len(weight), rows))
