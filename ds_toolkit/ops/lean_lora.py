"""A LoRA layer for training that computes the same function as peft's, in less time and memory.

peft casts a layer's input to the adapter's dtype, which is fp32, and autocast then casts it back. Each projection
therefore saves a copy of its input, even if the query, key and value projections all have the same input. peft also
makes three temporaries of the output's size.

This layer saves its input as it is, and adds the frozen product to the adapter's product in place. A 4-bit weight is
dequantised once in each pass, and is not kept in between.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ds_toolkit.compat.torch.private import has_forward_hooks
from ds_toolkit.models import four_bit
from ds_toolkit.ops.loss.head_loss import product_dtype
from ds_toolkit.ops.selective_checkpointing import as_one_result

BASE_LAYERS = (nn.Linear, Conv1D, four_bit.QuantisedLinear, four_bit.QuantisedConv1D)


def _frozen_matrix(weight: Tensor, form: four_bit.Format | None, is_transposed: bool, operand: Tensor) -> Tensor:
    """Return a frozen layer's weight as (outputs, inputs), to multiply `operand` by. `form` is set for 4 bits."""
    if form:
        return four_bit.values_of(weight, form, operand.dtype, after=operand)
    return (weight.T if is_transposed else weight).to(operand.dtype)


def _add_products(low_rank: Tensor, adapter: Tensor, states: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Return `low_rank @ adapter + states @ matrix + bias`.

    The thin product comes first. It is limited by memory bandwidth, so it should only write the result. The large
    product then reads that result while it computes, which costs a GPU no time.
    """
    return (low_rank.mm(adapter) if bias is None else bias.addmm(low_rank, adapter)).addmm_(states, matrix)


# `torch.compile` gets `_add_products` as one operator. It would otherwise copy the first product before it adds the
# second, and torch 2.11 would give an autograd function that returns an in-place result a gradient of zeros.
_OPERATORS = torch.library.Library("ds_toolkit", "FRAGMENT")
_OPERATORS.define("add_products(Tensor low_rank, Tensor adapter, Tensor states, Tensor matrix, Tensor? bias) -> Tensor")
_OPERATORS.impl("add_products", _add_products, "CompositeExplicitAutograd")


def _sum_of_products(*operands: Any) -> Tensor:
    return (torch.ops.ds_toolkit.add_products if torch.compiler.is_compiling() else _add_products)(*operands)


class _AdaptedProduct(torch.autograd.Function):
    """Computes `states @ weight.T + bias + scale * dropped @ lora_a.T @ lora_b.T`, where only the adapter is trained.

    `states` is (tokens, inputs). `dropped` is `states` after LoRA's dropout, or None if there is no dropout.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        dropped: Tensor | None,
        lora_a: Tensor,
        lora_b: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        form: four_bit.Format | None,
        is_transposed: bool,
        scale: float,
    ) -> Tensor:
        dtype = product_dtype(weight)
        cast = states.to(dtype)
        low_rank = (cast if dropped is None else dropped.to(dtype)).mm(lora_a.to(dtype).T) * scale
        ctx.save_for_backward(states if dropped is None else dropped, low_rank, lora_a, lora_b, weight)
        ctx.form, ctx.is_transposed, ctx.scale, ctx.has_dropout = form, is_transposed, scale, dropped is not None

        def output() -> Tensor:
            matrix = _frozen_matrix(weight, form, is_transposed, cast)
            cast_bias = None if bias is None else bias.to(dtype)
            return _sum_of_products(low_rank, lora_b.to(dtype).T, cast, matrix.T, cast_bias)

        return as_one_result(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        adapter_input, low_rank, lora_a, lora_b, weight = ctx.saved_tensors
        dtype = low_rank.dtype
        low_rank_grad = gradient.mm(lora_b.to(dtype)) * ctx.scale
        states_grad = dropped_grad = None
        if ctx.needs_input_grad[0]:
            matrix = _frozen_matrix(weight, ctx.form, ctx.is_transposed, gradient)
            if ctx.has_dropout:
                states_grad, dropped_grad = gradient.mm(matrix), low_rank_grad.mm(lora_a.to(dtype))
            else:
                states_grad = _sum_of_products(low_rank_grad, lora_a.to(dtype), gradient, matrix, None)
            del matrix
        lora_a_grad, lora_b_grad = low_rank_grad.T.mm(adapter_input.to(dtype)), gradient.T.mm(low_rank)
        return states_grad, dropped_grad, lora_a_grad, lora_b_grad, *[None] * 5


class LeanLinear(lora.Linear):
    """peft's LoRA layer with the lean forward pass. It reads the weights of its children without calling them."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.disable_adapters or not torch.is_grad_enabled():
            return super().forward(x, *args, **kwargs)
        base: Any = self.base_layer
        (adapter,) = self.active_adapters
        states, dropout = x.reshape(-1, x.shape[-1]), self.lora_dropout[adapter]
        form = base.formats_4bit["weight"] if isinstance(base, four_bit.QuantisedLayer) else None
        output: Tensor = _AdaptedProduct.apply(  # type: ignore[no-untyped-call]
            states,
            None if isinstance(dropout, nn.Identity) else dropout(states),
            self.lora_A[adapter].weight,
            self.lora_B[adapter].weight,
            base.weight_4bit if form else base.weight,
            base.bias,
            form,
            isinstance(base, Conv1D),
            self.scaling[adapter],
        )
        return output.view(*x.shape[:-1], output.shape[-1])


def lean_layers(model: nn.Module) -> list[nn.Module]:
    """Return the model's LoRA layers that `LeanLinear` can replace. Call this after the engine is built."""
    return [layer for layer in model.modules() if type(layer) is lora.Linear and _is_plain(layer)]


def _is_plain(layer: Any) -> bool:
    """Whether a layer is one ordinary adapter (not DoRA, for example) on a frozen linear layer that is not split."""
    if len(layer.active_adapters) != 1 or layer.lora_variant or layer.merged:
        return False
    if (adapter := layer.active_adapters[0]) not in layer.lora_A:
        return False
    base, matrices = layer.base_layer, (layer.lora_A[adapter], layer.lora_B[adapter])
    return (
        type(base) in BASE_LAYERS
        and not any(parameter.requires_grad for parameter in base.parameters())
        and all(type(matrix) is nn.Linear and matrix.bias is None for matrix in matrices)
        # Outside the transformer blocks, ZeRO-3 gathers a weight in a hook that runs when its layer is called.
        and not any(map(has_forward_hooks, (base, *matrices)))
    )


@contextmanager
def lean_lora(layers: list[nn.Module]) -> Iterator[None]:
    """Give the layers from `lean_layers` the lean forward pass inside the `with` block."""
    for layer in layers:
        layer.__class__ = LeanLinear
    try:
        yield
    finally:
        for layer in layers:
            layer.__class__ = lora.Linear
