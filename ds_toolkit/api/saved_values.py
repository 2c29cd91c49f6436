"""The values that `Model.save` writes in place of the caller's tensors, where those have another type."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ds_toolkit.api.bundle import ModelBundle
from ds_toolkit.checkpoints.saved_dtypes import kept_in_fp32


def model_in(bundle: ModelBundle, dtype: torch.dtype) -> dict[Tensor, Tensor]:
    """A full model's tensors in `dtype`, but for those that it keeps in fp32. The copies are on the host."""
    kept, values = kept_in_fp32(bundle.network, dtype), dict[Tensor, Tensor]()
    for name, tensor in bundle.tensors().items():
        saved = torch.float32 if name in kept else dtype
        if tensor.is_floating_point() and tensor.dtype != saved and tensor not in values:
            values[tensor] = tensor.detach().to("cpu", saved)
    return values


def adapter_in_fp32(bundle: ModelBundle, masters: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
    """An adapter's tensors in fp32: their masters from the last `fit`, unless the caller has changed them since."""
    values = {}
    for name, tensor in bundle.tensors().items():
        if tensor.requires_grad and tensor.dtype != torch.float32:
            own, master = tensor.detach().cpu(), masters.get(name)
            values[tensor] = master if master is not None and torch.equal(master.to(own.dtype), own) else own.float()
    return values
