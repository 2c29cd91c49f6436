"""Run each block's MLP on one slice of the tokens at a time, so that its wide activations never exist for all tokens.

Each slice is checkpointed. Autograd sums the slices' gradients before it passes a weight's gradient to DDP or ZeRO.
DeepSpeed's `TiledMLP` does that only for ZeRO.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ds_toolkit.compat.patching import patched
from ds_toolkit.models.inspect.blocks import blocks_of

# The number of slices. An MLP's activations are about six tensors of up to four times the hidden size, and an eighth of
# that is less than attention's activations.
SLICES = 8
_NAMES = ("mlp", "feed_forward", "ffn", "DenseReluDense")


def mlps_of(model: nn.Module) -> list[nn.Module]:
    """Return the outermost modules inside the blocks that have an MLP's name. They may be mixtures of experts."""

    def within(module: nn.Module) -> list[nn.Module]:
        children = module.named_children()
        return [mlp for name, child in children for mlp in ([child] if name in _NAMES else within(child))]

    return [mlp for block in blocks_of(model) for mlp in within(block)]


@contextmanager
def tiled_mlps(mlps: list[nn.Module]) -> Iterator[None]:
    """Run these MLPs in slices. Run the backward pass inside the `with` block too, since it may recompute a block."""
    with ExitStack() as undo:
        for mlp in mlps:
            undo.enter_context(patched(mlp, "forward", partial(_in_slices, mlp.forward)))
        yield


class UntileableError(Exception):
    """The MLP takes or returns something other than one tensor of hidden states."""


def _in_slices(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Tensor:
    if options or len(arguments) != 1:
        raise UntileableError
    run = partial(checkpoint, forward, use_reentrant=False) if torch.is_grad_enabled() else forward
    outputs = [run(part.contiguous()) for part in arguments[0].chunk(SLICES, dim=-2)]
    if not isinstance(outputs[0], Tensor):
        raise UntileableError
    return torch.cat(outputs, dim=-2)
