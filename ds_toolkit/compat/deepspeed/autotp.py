"""Make AutoTP shard LoRA layers, and sum the ranks' partial results in fp32."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

from ds_toolkit.compat.patching import patch_for_good, patched


def looking_inside_adapters() -> AbstractContextManager[Any]:
    """Make AutoTP shard the linear layers inside a LoRA layer.

    The patch hides the LoRA layer's `weight` attribute, because AutoTP does not look inside a module that has a
    `weight`.
    """
    return patched(lora.Linear, "weight", None)


def sum_partial_results_in_fp32() -> None:
    """From now on in this process, make AutoTP all-reduce bf16 and fp16 tensors in fp32. AutoTP has no such option."""
    from deepspeed.module_inject import auto_tp, layers

    for module in (auto_tp, layers):
        if not isinstance(module.dist, _Fp32Sums):
            patch_for_good(module, "dist", _Fp32Sums(module.dist))


class _Fp32Sums:
    """A wrapper of `deepspeed.comm` that makes AutoTP all-reduce half-precision tensors in fp32.

    In a group of one or two ranks, tensors keep their dtype, because fp32 would not change the sum.
    """

    def __init__(self, comm: Any) -> None:
        self._comm = comm

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    def all_reduce(self, tensor: Tensor, group: Any = None) -> None:
        self._reduce(self._comm.all_reduce, tensor, group)

    def inference_all_reduce(self, tensor: Tensor, group: Any = None) -> None:
        self._reduce(self._comm.inference_all_reduce, tensor, group)

    def _reduce(self, reduce: Any, tensor: Tensor, group: Any) -> None:
        # Skip fp32 for two ranks: a sum of two terms is rounded once in any dtype, so fp32 would double the traffic for
        # nothing.
        if tensor.dtype not in (torch.bfloat16, torch.float16) or self._comm.get_world_size(group) <= 2:
            reduce(tensor, group=group)
        else:
            total = tensor.detach().float()
            reduce(total, group=group)
            # Writing to `.data` hides the change from autograd, as a collective does.
            tensor.data.copy_(total)
