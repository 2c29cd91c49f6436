"""Make the grouped matrix product of a mixture of experts follow autocast.

torch has no autocast rule for `grouped_mm`, and transformers casts the product's input to the weights' dtype. So
without this patch, experts with fp32 weights would compute in fp32 even under autocast.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from ds_toolkit.compat.patching import patch_for_good

_stock_grouped_mm = moe._grouped_mm


def autocast_grouped_products() -> None:
    """From now on in this process, cast the experts' weights under autocast, like a linear layer's weights."""
    patch_for_good(moe, "_grouped_mm", _grouped_mm)


def _grouped_mm(input: Tensor, weight: Tensor, offs: Tensor) -> Any:
    device = weight.device.type
    if weight.dtype != torch.float64 and not weight.is_meta and torch.is_autocast_enabled(device):
        # The cast is safe, because every implementation takes bf16 and fp16. On sm90 and sm100, torch runs a bf16
        # product as one kernel. In other cases on CUDA, torch runs one product per expert. On GPUs older than Ampere,
        # transformers runs that loop over the experts itself.
        weight = weight.to(torch.get_autocast_dtype(device))
    return _stock_grouped_mm(input, weight, offs)
