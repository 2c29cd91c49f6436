"""Sum gradients in fp32 under ZeRO, and let fp16 run on CPUs.

ZeRO holds weights in half precision, and autograd would sum their gradients in that type. With 8 bits, a sum of a few
hundred micro-batches no longer grows. DeepSpeed's "grad_accum_dtype" covers only what has been reduced: not coalesced
micro-batches, and not the weights that stages share. So here autograd itself keeps each `.grad` in fp32.
"""

from functools import partial
from typing import Any

import torch
from torch import nn


def sum_gradients_in_fp32(engine: Any) -> None:
    """Make a new ZeRO engine in half precision keep every gradient in fp32, from autograd to the optimizer."""
    for parameter in engine.parameters():
        if parameter.requires_grad:
            parameter.grad_dtype = torch.float32
    zero = engine.optimizer
    if engine.zero_optimization_partition_weights():
        # ZeRO-3 has its buckets' and partitions' type from the config.
        for module, parameters in zero.leaf_parameters.items():
            module.register_full_backward_hook(partial(_fill_missing_gradients, parameters), prepend=True)
    else:
        _widen_zero12(zero)


def fill_missing_gradient(parameter: Any) -> None:
    """Give a parameter without a gradient one of zeros, in the type that its gradients have."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)


def _fill_missing_gradients(parameters: list[nn.Parameter], *_: Any) -> None:
    """Run before ZeRO-3's hook on a leaf module, which would make these zeros in the weights' type."""
    for parameter in parameters:
        fill_missing_gradient(parameter)


def _widen_zero12(zero: Any) -> None:
    """Set up ZeRO-1 or ZeRO-2. Given the type in its config, ZeRO-1 would become another optimizer altogether."""
    zero.gradient_accumulation_dtype = torch.float32
    _replace(zero, "_gradient_reduction_buffer_dtype", lambda: torch.float32)
    if zero.cpu_offload:
        # DeepSpeed would keep the rank's whole partition of the sum on the device, which offloading is there to avoid.
        _replace(zero, "_use_compact_grad_partition_buffer", lambda _group: False)
        # The sum lies where the optimizer will read it, and not in a second buffer on the host.
        _replace(zero, "accumulated_grads_in_cpu", [master.grad for master in zero.single_partition_of_fp32_groups])
        zero.temp_grad_buffer_for_gpu_offload = zero.temp_grad_buffer_for_gpu_offload.float()


def _replace(owner: Any, name: str, value: Any) -> None:
    """Set an attribute that must exist, so that DeepSpeed cannot rename it unnoticed."""
    getattr(owner, name)
    setattr(owner, name, value)


def allow_fp16_on_cpu(accelerator: Any) -> None:
    """Turn on accelerate's autocast, which it leaves off for fp16 on CPUs: the run would be in fp32."""
    accelerator.native_amp = True


def allow_deepspeed_fp16_on_cpu() -> None:
    """Lift DeepSpeed's refusal of fp16 on CPUs without instructions for it. torch computes it on any."""
    import deepspeed

    _replace(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True)
