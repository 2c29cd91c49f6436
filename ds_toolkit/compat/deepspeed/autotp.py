"""Make AutoTP shard LoRA layers, and add its ranks' partial results up in fp32."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from peft.tuners import lora
from torch import Tensor


def looking_inside_adapters() -> AbstractContextManager[Any]:
    """Let AutoTP find the layers within a LoRA layer, which it would take for one layer since that shows a `weight`."""
    return patch.object(lora.Linear, "weight", None)


def sum_partial_results_in_fp32() -> None:
    """From now on in this process, have AutoTP all-reduce half-precision tensors in fp32. It has no option for that."""
    from deepspeed.module_inject import auto_tp, layers

    for module in (auto_tp, layers):
        if not isinstance(module.dist, _Fp32Sums):
            module.dist = _Fp32Sums(module.dist)


class _Fp32Sums:
    """Stands in for `deepspeed.comm` in AutoTP's modules."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    def all_reduce(self, tensor: Tensor, group: Any = None) -> None:
        self._reduce(self._comm.all_reduce, tensor, group)

    def inference_all_reduce(self, tensor: Tensor, group: Any = None) -> None:
        self._reduce(self._comm.inference_all_reduce, tensor, group)

    def _reduce(self, reduce: Any, tensor: Tensor, group: Any) -> None:
        # A sum of two terms is rounded once in any type, so fp32 would double the traffic for nothing.
        if tensor.dtype not in (torch.bfloat16, torch.float16) or self._comm.get_world_size(group) <= 2:
            reduce(tensor, group=group)
            return
        total = tensor.detach().float()
        reduce(total, group=group)
        # As after a collective, autograd does not see the change.
        tensor.data.copy_(total)
