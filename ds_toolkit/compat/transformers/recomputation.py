"""Adjust and inspect activation checkpointing in ways for which transformers and torch have no public interface."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ds_toolkit.compat.patching import patch_for_good


def stop_backward_at_frozen_layers(model: nn.Module) -> None:
    """Stop the backward pass from running through a model's first layers when they are frozen.

    With activation checkpointing, transformers makes the embeddings' output require a gradient, so the backward pass
    would run through every layer. This function undoes that setting, which only reentrant checkpointing needs.
    """
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.disable_input_require_grads()


def is_checkpointed() -> bool:
    """Return whether the calling code runs under activation checkpointing, or under other saved-tensor hooks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def offload_checkpoints(model: Any) -> None:
    """Make checkpointed blocks keep their inputs in host memory until the backward pass.

    transformers' own option for this is not used, because it waits for the GPU at each block. On a CPU rank, that
    option also leaves the measured tensor memory unchanged.
    """
    for module in model.modules():
        if getattr(module, "gradient_checkpointing", False):
            options = module._gradient_checkpointing_func.keywords
            patch_for_good(module, "_gradient_checkpointing_func", partial(_checkpoint_on_host, **options))


def _checkpoint_on_host(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(_to_host, _to_device):
        return checkpoint(function, *arguments, **options)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    # The copy is host memory, so it is hidden from `TensorLedger`, which counts device memory.
    # A non-blocking copy is safe, because only the same CUDA stream reads it again.
    with _disable_current_modes():
        copy = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        return copy.copy_(tensor, non_blocking=True), tensor.device


def _to_device(packed: tuple[Tensor, torch.device]) -> Tensor:
    return packed[0].to(packed[1], non_blocking=True, copy=True)
