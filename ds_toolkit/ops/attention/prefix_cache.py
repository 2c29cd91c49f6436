"""A training cache for the keys and values of the prefixes that several of a rank's micro-batches share.

A step that uses the cache has three parts:

1. A forward pass without gradients runs on the prefixes, and each attention layer stores their keys and values.
2. The micro-batches run on the rest of their rows, and attend to those keys and values. The backward passes sum the
   gradients of the stored tensors in fp32.
3. The prefixes run forward and backward as the step's last micro-batch, which has no loss of its own. Each attention
   layer adds the summed gradients to those of its keys and values.

A hybrid's other layers store what they need to continue after each prefix in the same way: a convolution stores its
last few inputs, and a scan stores its state.

By the chain rule, the weights get the same gradient as without the cache. The first part's activations are not kept for
the third part. That costs one forward pass over the prefixes. In return, only one micro-batch is in memory at a time,
and DDP and ZeRO see each forward pass followed by its own backward pass, as their hooks require.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

# What a forward pass does with the cache, in the three parts of a step.
CacheUse = Literal["fill", "read", "backpropagate"]
# The attribute in which an attention layer has its keys and values, and later their gradients. It is on the layer, so
# that `torch.compile` treats the tensors as inputs of a graph that all blocks share.
_STATES = "cached_prefix_states"
# The attribute in which a convolution or a scan lists the tokens whose states it has.
_TOKENS = "cached_prefix_tokens"


class _AddGradient(torch.autograd.Function):
    """Returns its first argument, and adds its second argument to that tensor's gradient."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, extra: Tensor) -> Tensor:
        ctx.save_for_backward(extra)
        return states.view_as(states)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient + ctx.saved_tensors[0], None


class _GiveGradient(torch.autograd.Function):
    """Returns its first argument. Its backward pass gives the second argument the third as its gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, _states: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.saved_tensors[0], None


def keeping_states(
    layer: nn.Module, use: CacheUse | None, tokens: Sequence[int], states: Tensor, output: Tensor
) -> Tensor:
    """In a pass over the prefixes, store a convolution's or a scan's `states` at `tokens`, or apply their gradients.

    Return the layer's `output`. The gradients are attached to it, because nothing else in the pass reads the states.
    """
    if use == "fill":
        vars(layer).update({_STATES: (_collecting_gradient(states),), _TOKENS: tokens})
        return output
    return _GiveGradient.apply(output, states, *getattr(layer, _STATES))  # type: ignore[no-untyped-call,no-any-return]


def cached_states(layer: nn.Module) -> dict[int, Tensor]:
    """Return what `keeping_states` has stored, by each token's index in the cache."""
    (states,) = getattr(layer, _STATES)
    return dict(zip(getattr(layer, _TOKENS), states.unbind(), strict=True))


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
            vars(layer).pop(_TOKENS, None)
