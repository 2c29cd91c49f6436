"""Imitate the memory use of --torch_compile in a traced pass, without compiling anything.

The compiler recomputes a block's elementwise operations in the backward pass, as selective checkpointing does. Unless
--selective_checkpointing is on, it also keeps the operands that a trained layer's backward pass reads.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ds_toolkit.ops.lean_lora import LeanLinear
from ds_toolkit.ops.loss.head_loss import product_dtype


@contextmanager
def keeping_operands(blocks: list[nn.Module]) -> Iterator[None]:
    """Make selectively checkpointed blocks also hold their trained layers' operands until they are replayed."""
    with ExitStack() as hooks:
        for block in blocks:
            operands = _Operands()
            # A replay calls the block's layers, but not the block itself.
            hooks.enter_context(block.register_forward_pre_hook(operands.begin_forward))
            hooks.enter_context(block.register_forward_hook(operands.end_forward))
            for layer in block.modules():
                if isinstance(layer, nn.Linear | Conv1D | LeanLinear):
                    hooks.enter_context(layer.register_forward_pre_hook(operands.before_layer))
        yield


class _Operands:
    """The operands of one block's matrix products, in the dtype of the products."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []
        self._last_input: Tensor | None = None
        self._is_replaying = False

    def begin_forward(self, *_: Any) -> None:
        self._is_replaying = False

    def end_forward(self, *_: Any) -> None:
        self._last_input, self._is_replaying = None, True

    @torch.no_grad()
    def before_layer(self, layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if self._is_replaying:
            self._held.clear()
            return
        states, trained = arguments[0], [weight for weight in layer.parameters() if weight.requires_grad]
        dtype = product_dtype(states)
        self._held += [weight.to(dtype) for weight in trained]
        # The query, key and value projections share one input.
        if trained and states is not self._last_input:
            self._last_input = states
            self._held.append(states.detach().to(dtype))
