"""Make the grouped product of a mixture's experts follow autocast.

torch has no autocast rule for `grouped_mm`, and transformers casts its input to the weights' type. With fp32 weights,
the experts would compute in fp32. Every path of that product takes bf16 and fp16: on CUDA it is one kernel in bf16 on
sm90 and sm100, and otherwise one product for each expert. Before Ampere, transformers runs that loop itself.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

_stock_grouped_mm = moe._grouped_mm


def autocast_grouped_products() -> None:
    """From now on in this process, cast experts' weights under autocast as those of a linear layer are."""
    moe._grouped_mm = _grouped_mm


def _grouped_mm(input: Tensor, weight: Tensor, offs: Tensor) -> Any:
    device = weight.device.type
    if weight.dtype != torch.float64 and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        weight = weight.to(torch.get_autocast_dtype(device))
    return _stock_grouped_mm(input, weight, offs)
