"""Run each block's MLP on one slice of the tokens at a time, so that its wide activations never exist for all tokens.

Each slice runs under activation checkpointing. A weight's gradients must be summed over the slices before the ranks
reduce them. Here autograd does that, so the slicing works with both DDP and ZeRO. DeepSpeed's `TiledMLP` is not used,
because it does so only under ZeRO.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ds_toolkit.compat.patching import all_entered, patched
from ds_toolkit.models.inspect.blocks import blocks_of
from ds_toolkit.ops.selective_checkpointing import keeping_nothing

# The number of slices. An MLP's activations are about six tensors of up to four times the hidden size, and an eighth of
# that is less than attention's activations.
SLICES = 8
_NAMES = ("mlp", "feed_forward", "ffn", "DenseReluDense")


def mlps_of(model: nn.Module) -> list[nn.Module]:
    """Return the MLP modules of the model's transformer blocks, which may be mixtures of experts.

    An MLP is recognised by its attribute name, such as `mlp` or `feed_forward`.
    """

    def within(module: nn.Module) -> list[nn.Module]:
        children = module.named_children()
        return [mlp for name, child in children for mlp in ([child] if name in _NAMES else within(child))]

    return [mlp for block in blocks_of(model) for mlp in within(block)]


def tiled_mlps(mlps: list[nn.Module]) -> AbstractContextManager[None]:
    """Make these MLPs process one slice of the tokens at a time inside the `with` block.

    Run the backward pass inside the `with` block too, because activation checkpointing may run an MLP again.
    """
    return all_entered(patched(mlp, "forward", partial(_in_slices, mlp.forward)) for mlp in mlps)


class UntileableError(Exception):
    """An MLP cannot run on slices of the tokens, because its input or its output is not a single tensor."""


def _in_slices(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Tensor:
    if options or len(arguments) != 1:
        raise UntileableError
    run = partial(checkpoint, forward, use_reentrant=False) if torch.is_grad_enabled() else forward
    with keeping_nothing():
        outputs = [run(part.contiguous()) for part in arguments[0].chunk(SLICES, dim=-2)]
    if not isinstance(outputs[0], Tensor):
        raise UntileableError
    return torch.cat(outputs, dim=-2)
