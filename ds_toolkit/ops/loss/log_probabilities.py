"""Compute each target token's log-probability in chunks, with a backward pass for any weighting of the tokens.

The tokens' weights are known only in the backward pass. If the head is trained, the backward pass therefore recomputes
each chunk's logits. If the head is frozen, the forward pass computes each position's gradient, and the backward pass
only scales it.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ds_toolkit.ops.loss.head_loss import Supervision, by_chunks, product_dtype, through_head, through_logits
from ds_toolkit.ops.loss.logit_transform import TailStep


def log_probabilities(
    engine: nn.Module,
    model: Any,
    inputs: dict[str, Any],
    supervision: Supervision,
    logit_transform: list[TailStep] | None,
) -> Tensor:
    """Run the model, and return the target's log-probability at each supervised position.

    If `logit_transform` is None, the model computes its full logits.
    """
    supervision = replace(supervision, hits=None)
    if logit_transform is None:
        return through_logits(
            engine, model, inputs, lambda logits: -supervision.losses(supervision.pick(logits), slice(None))
        )

    def compute(states: Tensor, *parameters: Tensor | None) -> Any:
        return _LogProbabilities.apply(
            supervision.pick(states), *parameters, supervision, logit_transform, torch.is_grad_enabled()
        )  # type: ignore[no-untyped-call]

    return through_head(engine, model, inputs, compute)


class _LogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        supervision: Supervision,
        logit_transform: list[TailStep],
        needs_gradients: bool,
    ) -> Tensor:
        ctx.supervision, ctx.logit_transform, ctx.dtype = supervision, logit_transform, product_dtype(weight)
        is_frozen = not any(ctx.needs_input_grad[1:])
        needed = (needs_gradients and is_frozen and ctx.needs_input_grad[0], False, False)
        losses, (ctx.states_grad, *_) = by_chunks(
            (states, weight, bias), needed, supervision, logit_transform, ctx.dtype
        )
        if not is_frozen:
            ctx.save_for_backward(states, weight, bias)
        return losses.neg_()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.states_grad is not None:
            states_grad, ctx.states_grad = ctx.states_grad, None
            return states_grad.mul_(-weights[:, None]), *[None] * 5
        operands, weighted = ctx.saved_tensors, replace(ctx.supervision, counts=-weights)
        _, gradients = by_chunks(operands, ctx.needs_input_grad, weighted, ctx.logit_transform, ctx.dtype)
        return *gradients, *[None] * 3
