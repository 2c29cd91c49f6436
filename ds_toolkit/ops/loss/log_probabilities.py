"""Each target token's log-probability from the chunked head, with a gradient for any weighting of them.

The weights arrive only with the backward pass. A trained head then computes each chunk's logits again. A frozen one
need not: a position's gradient is known up to its weight, and is taken in the forward pass.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ds_toolkit.ops.loss.head_loss import Supervision, by_chunks, product_dtype, through_head, through_logits
from ds_toolkit.ops.loss.logit_transform import TailStep


def log_probabilities(
    caller: nn.Module, model: Any, inputs: dict[str, Any], wanted: Supervision, tail: list[TailStep] | None
) -> Tensor:
    """Run the model, and return a value for each wanted position. Without a `tail`, it takes the full logits."""
    wanted = replace(wanted, hits=None)
    if tail is None:
        return through_logits(caller, model, inputs, lambda logits: -wanted.losses(wanted.pick(logits), slice(None)))

    def compute(states: Tensor, *parameters: Tensor | None) -> Any:
        return _LogProbabilities.apply(wanted.pick(states), *parameters, wanted, tail, torch.is_grad_enabled())  # type: ignore[no-untyped-call]

    return through_head(caller, model, inputs, compute)


class _LogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        wanted: Supervision,
        tail: list[TailStep],
        needs_gradients: bool,
    ) -> Tensor:
        ctx.wanted, ctx.tail, ctx.dtype = wanted, tail, product_dtype(weight)
        is_frozen = not any(ctx.needs_input_grad[1:])
        needed = (needs_gradients and is_frozen and ctx.needs_input_grad[0], False, False)
        losses, (ctx.of_states, *_) = by_chunks((states, weight, bias), needed, wanted, tail, ctx.dtype)
        if not is_frozen:
            ctx.save_for_backward(states, weight, bias)
        return losses.neg_()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.of_states is not None:
            of_states, ctx.of_states = ctx.of_states, None
            return of_states.mul_(-weights[:, None]), *[None] * 5
        operands, weighted = ctx.saved_tensors, replace(ctx.wanted, counts=-weights)
        _, gradients = by_chunks(operands, ctx.needs_input_grad, weighted, ctx.tail, ctx.dtype)
        return *gradients, *[None] * 3
