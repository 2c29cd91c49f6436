"""The two products that turn a chunk's gradient at the logits into gradients of the head's weight and of its input.

Both add to sums in fp32. cuBLAS writes a product of half-precision matrices straight into such a sum. Other devices
take a slab of the vocabulary at a time, so that no temporary has the head's size.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ds_toolkit.ops.loss import fused_loss

# The weights in a slab. Its product is still in a CPU's cache when it is added.
SLAB_ELEMENTS = 2**19


def has_mixed_product(device: torch.device) -> bool:
    """Whether `fused_loss.add_product` runs here. It takes fp16 on any NVIDIA GPU, and bf16 wherever we allow that."""
    return device.type == "cuda" and not torch.version.hip


def add_weight_gradient(total: Tensor, of_logits: Tensor, states: Tensor) -> None:
    """Add `of_logits.T @ states` to `total`, which is (vocabulary, width)."""
    if total.dtype == states.dtype:
        total.addmm_(of_logits.T, states)
    elif has_mixed_product(total.device):
        fused_loss.add_product(total, of_logits.T, states)
    elif states.dtype == torch.float16:
        # A product in fp16 could overflow.
        states = states.float()
        for slab in _slabs(total):
            total[slab].addmm_(of_logits[:, slab].T.float(), states)
    else:
        # Each product is rounded to bf16 once, which is an error that more chunks do not add to.
        for slab in _slabs(total):
            total[slab].add_(of_logits[:, slab].T @ states)


def add_states_gradient(total: Tensor, of_logits: Tensor, weight: Tensor) -> None:
    """Add `of_logits @ weight` to `total`, which is (position, width) and starts at zero."""
    if weight.dtype != torch.float16:
        total.add_(of_logits @ weight)
    elif has_mixed_product(total.device):
        fused_loss.add_product(total, of_logits, weight)
    else:
        for slab in _slabs(weight):
            total.addmm_(of_logits[:, slab].float(), weight[slab].float())


def _slabs(weight: Tensor) -> Iterator[slice]:
    rows = max(1, SLAB_ELEMENTS // weight.shape[1])
    return (slice(start, start + rows) for start in range(0, len(weight), rows))
