"""What activation checkpointing offers no switch or question for."""

import torch
from torch import nn
from transformers import PreTrainedModel


def stop_backward_at_frozen_layers(model: nn.Module) -> None:
    """Undo transformers' marking of the embeddings' output as needing a gradient, which only reentrant passes need."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.disable_input_require_grads()


def is_checkpointed() -> bool:
    """Whether the running code lies within activation checkpointing, or other hooks that take what it saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
