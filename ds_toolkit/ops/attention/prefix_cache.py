"""A training cache for the keys and values of the prefixes that several of a rank's micro-batches share.

A step that uses the cache has three parts:

1. A forward pass without gradients runs on the prefixes, and each attention layer stores their keys and values.
2. The micro-batches run on the rest of their rows, and attend to those keys and values. The backward passes sum the
   gradients of the stored tensors in fp32.
3. The prefixes run forward and backward as the step's last micro-batch, which has no loss of its own. Each attention
   layer adds the summed gradients to those of its keys and values.

By the chain rule, the weights get the same gradient as without the cache. The first part's activations are not kept for
the third part. That costs one forward pass over the prefixes. In return, only one micro-batch is in memory at a time,
and DDP and ZeRO see each forward pass followed by its own backward pass, as their hooks require.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

# What a forward pass does with the cache, in the three parts of a step.
CacheUse = Literal["fill", "read", "backpropagate"]
# The attribute in which an attention layer has its keys and values, and later their gradients. It is on the layer, so
# that `torch.compile` treats the tensors as inputs of a graph that all blocks share.
_STATES = "cached_prefix_states"


class _AddGradient(torch.autograd.Function):
    """Returns its first argument, and adds its second argument to that tensor's gradient."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, extra: Tensor) -> Tensor:
        ctx.save_for_backward(extra)
        return states.view_as(states)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient + ctx.saved_tensors[0], None


def through_cache(layer: nn.Module, use: CacheUse, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys and values that an attention layer attends to. Each tensor is (1, head, token, width).

    In a pass that reads the cache, the cached tokens come after the pass's own tokens.
    """
    if use == "fill":
        vars(layer)[_STATES] = _collecting_gradient(key), _collecting_gradient(value)
        return key, value
    for_key, for_value = getattr(layer, _STATES)
    if use == "read":
        return torch.cat([key, for_key], dim=2), torch.cat([value, for_value], dim=2)
    return _AddGradient.apply(key, for_key), _AddGradient.apply(value, for_value)  # type: ignore[no-untyped-call]


def _collecting_gradient(states: Tensor) -> Tensor:
    # Copy the tensor, because it may be a view of a larger one that also holds the queries.
    stored = states.detach().clone(memory_format=torch.contiguous_format).requires_grad_()
    stored.grad_dtype = torch.float32
    return stored


def swap_in_gradients(model: nn.Module) -> None:
    """Replace the cached keys and values with their summed gradients. Call this before the step's third part."""
    for layer in model.modules():
        if stored := vars(layer).get(_STATES):
            vars(layer)[_STATES] = tuple(map(_take_gradient, stored))


def _take_gradient(states: Tensor) -> Tensor:
    gradient = torch.zeros_like(states) if states.grad is None else states.grad.to(states.dtype)
    # Free the memory now, because the graph behind the previous micro-batch's loss still refers to `states`.
    states.grad, states.data = None, states.new_empty(0)
    return gradient


@contextmanager
def temporary_prefix_cache(model: nn.Module) -> Iterator[None]:
    """Free the model's prefix cache when the `with` block ends."""
    try:
        yield
    finally:
        for layer in model.modules():
            vars(layer).pop(_STATES, None)
