"""What activation checkpointing offers no switch or question for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel


def stop_backward_at_frozen_layers(model: nn.Module) -> None:
    """Undo transformers' marking of the embeddings' output as needing a gradient, which only reentrant passes need."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.disable_input_require_grads()


def is_checkpointed() -> bool:
    """Whether the running code lies within activation checkpointing, or other hooks that take what it saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def offload_checkpoints(model: nn.Module) -> None:
    """Have the blocks that are recomputed keep their inputs on the host.

    transformers' own option waits for the GPU at each block, and leaves a CPU rank's count of its tensors as it was.
    """
    for module in model.modules():
        if (stock := vars(module).get("_gradient_checkpointing_func")) is not None:
            vars(module)["_gradient_checkpointing_func"] = partial(_checkpoint_on_host, **stock.keywords)


def _checkpoint_on_host(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(_to_host, _to_device):
        return checkpoint(function, *arguments, **options)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    # The copy is the host's, which no count of the device's tensors may see. Only the same stream reads it again.
    with _disable_current_modes():
        copy = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        return copy.copy_(tensor, non_blocking=True), tensor.device


def _to_device(packed: tuple[Tensor, torch.device]) -> Tensor:
    return packed[0].to(packed[1], non_blocking=True, copy=True)
