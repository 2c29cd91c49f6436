"""Sum gradients in fp32 under ZeRO, and let fp16 run on CPUs.

ZeRO keeps the weights in half precision, and autograd would accumulate their gradients in that dtype. bf16 has 8 bits
of precision, so a sum stops growing after a few hundred micro-batches. This module therefore makes autograd keep each
`.grad` in fp32.

DeepSpeed's "grad_accum_dtype" is not enough, because it applies only after gradients are reduced across ranks. It does
not apply while a rank sums its own micro-batches, nor to weights that pipeline stages share.
"""

from collections.abc import Iterable
from typing import Any

import torch

from ds_toolkit.compat.patching import patch_for_good


def sum_gradients_in_fp32(engine: Any) -> None:
    """Make a new bf16 or fp16 ZeRO engine keep every gradient in fp32, from autograd to the optimizer."""
    for parameter in engine.parameters():
        if parameter.requires_grad:
            patch_for_good(parameter, "grad_dtype", torch.float32)
    zero = engine.optimizer

    def fill_leaf(module: Any, *_: Any) -> None:
        """Fill each missing gradient of a ZeRO-3 leaf module with fp32 zeros.

        This hook runs before DeepSpeed's own hook, which would create the zeros in half precision.
        """
        fill_missing_gradients(zero.leaf_parameters[module])

    if engine.zero_optimization_partition_weights():
        # ZeRO-3 takes the dtype of its gradient buckets and partitions from the config, so those need no patch.
        for module in zero.leaf_parameters:
            module.register_full_backward_hook(fill_leaf, prepend=True)
    else:
        _widen_zero12(zero)


def fill_missing_gradients(parameters: Iterable[Any]) -> None:
    """Give each parameter that has no gradient a gradient of zeros, in the parameter's `grad_dtype`."""
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)


def _widen_zero12(zero: Any) -> None:
    """Switch a ZeRO-1 or ZeRO-2 optimizer to fp32 gradients, by patching its attributes.

    The config cannot ask for this, because DeepSpeed would then replace ZeRO-1 with `BF16_Optimizer`.
    """
    patch_for_good(zero, "gradient_accumulation_dtype", torch.float32)
    patch_for_good(zero, "_gradient_reduction_buffer_dtype", lambda: torch.float32)
    if zero.cpu_offload:
        # Otherwise DeepSpeed would keep the rank's whole gradient partition on the device, which defeats offloading.
        patch_for_good(zero, "_use_compact_grad_partition_buffer", lambda _group: False)
        # Accumulate directly in the master weights' gradients, which the optimizer reads, and save a host buffer.
        master_gradients = [master.grad for master in zero.single_partition_of_fp32_groups]
        patch_for_good(zero, "accumulated_grads_in_cpu", master_gradients)
        zero.temp_grad_buffer_for_gpu_offload = zero.temp_grad_buffer_for_gpu_offload.float()


def allow_fp16_on_cpu(accelerator: Any) -> None:
    """Turn on accelerate's autocast for fp16 on a CPU.

    accelerate leaves autocast off in that case, so without this call the run would compute in fp32.
    """
    patch_for_good(accelerator, "native_amp", True)


def allow_deepspeed_fp16_on_cpu() -> None:
    """Stop DeepSpeed from refusing fp16 on a CPU without fp16 instructions, because torch computes fp16 on any CPU."""
    import deepspeed

    patch_for_good(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True)
