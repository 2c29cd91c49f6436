"""Keeping activation checkpointing from running backward through layers that have nothing to learn."""

from torch import nn
from transformers import PreTrainedModel


def stop_backward_at_frozen_layers(model: nn.Module) -> None:
    """Undo transformers' marking of the embeddings' output as needing a gradient, which only reentrant passes need."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.disable_input_require_grads()
