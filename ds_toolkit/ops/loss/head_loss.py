"""Compute a language model's summed cross-entropy, or each target's log-probability, without storing the full logits.

The model's forward pass runs as usual, but its output head is patched to compute the loss instead of the logits. The
head processes only the supervised positions, one chunk at a time. The head is still called exactly once, because ZeRO-3
requires that of every rank. The model returns the loss as its output, because DeepSpeed and DDP attach their backward
hooks to the output.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from ds_toolkit.compat.patching import patched
from ds_toolkit.models.load.lora import active_layer
from ds_toolkit.ops import lookups
from ds_toolkit.ops.loss import fused_loss
from ds_toolkit.ops.loss.head_products import add_states_gradient, add_weight_gradient
from ds_toolkit.ops.loss.logit_transform import LogitOperation, replay
from ds_toolkit.ops.tied_embedding import HandOver, handing_over

# The number of logits in a chunk. A GPU needs large products to stay busy. A CPU is faster with tensors that are small
# enough for its allocator to reuse.
CHUNK_ELEMENTS = {"cuda": 2**27, "cpu": 2**23}
# A GPU multiplies matrices in tiles of this many rows.
_TILE = 128
# In fp16, a chunk's gradient is scaled so that its largest entry is about this value. Without that, a probability below
# 3e-8 would underflow, because the loss scale is applied only in the backward pass. The value leaves room for a logit
# transform to multiply the gradient by 255.
_FP16_GRADIENT_PEAK = 256
# The hidden states at the supervised positions, and the head's weight and bias.
Operands = tuple[Tensor, Tensor, Tensor | None]


@dataclass(frozen=True)
class Supervision:
    """The positions of a micro-batch that have a loss, and their target tokens.

    The methods compute the cross-entropy at those positions.
    """

    # Indices into the flattened (row, position) axes, and the target token at each index.
    positions: Tensor
    targets: Tensor
    smoothing: float = 0.0
    # The weight of each position. In a shared prefix, it is the number of rows that have this position and target.
    counts: Tensor | None = None
    # Collects, for each chunk, how many targets were the most likely token. None turns the counting off.
    hits: list[Tensor] | None = field(default_factory=list)
    # A factor on the gradient that `losses_and_gradient` returns, but not on its losses.
    gradient_scale: Tensor | None = None

    def pick(self, states: Tensor) -> Tensor:
        # The last position of a shared prefix is selected once for each different token that follows it.
        return lookups.index_select(states.flatten(0, -2), 0, self.positions.to(states.device))

    def gradient_bound(self) -> Tensor:
        """Return an approximate upper bound on the absolute values in the logits' gradient."""
        if self.counts is None or not len(self.counts):
            return self.targets.new_ones((), dtype=torch.float32)
        largest = self.counts.abs().amax().float()
        return largest.where(largest > 1e-20, 1)

    def loss(self, logits: Tensor) -> Tensor:
        """Return the summed loss, given the logits of all supervised positions."""
        return self.losses(logits, slice(None)).sum()

    def _weighted(self, values: Tensor, chunk: slice) -> Tensor:
        """Multiply the value at each position of `chunk` by that position's weight in `counts`."""
        return values if self.counts is None else values * self.counts[chunk].to(values.device)

    def _gradient_weights(self, chunk: slice) -> Tensor | None:
        """Return the factor that multiplies the gradient at each position of `chunk`.

        The factor is the position's weight in `counts`, times `gradient_scale`. Return None if neither is set.
        """
        counts = None if self.counts is None else self.counts[chunk]
        if self.gradient_scale is None:
            return counts
        return self.gradient_scale.expand(len(self.targets[chunk])) if counts is None else counts * self.gradient_scale

    def _weighted_gradient(self, gradient: Tensor, chunk: slice) -> Tensor:
        weights = self._gradient_weights(chunk)
        return gradient if weights is None else gradient.mul_(weights[:, None].to(gradient.device))

    def _scored_targets(self, logits: Tensor, chunk: slice) -> Tensor:
        """Return the target tokens of `chunk`, and append the chunk's number of correct predictions to `hits`.

        The predictions are counted here because the chunk's logits are freed afterwards.
        """
        targets = self.targets[chunk].to(logits.device)
        if self.hits is not None:
            # On a CPU, `max` is several times as fast as `argmax`.
            self.hits.append(self._weighted(logits.max(dim=1).indices == targets, chunk).sum())
        return targets

    def _fused_losses(self, logits: Tensor, chunk: slice, gradient: Tensor | None = None) -> Tensor:
        targets, weights = self.targets[chunk].to(logits.device), self._gradient_weights(chunk)
        losses, likeliest = fused_loss.cross_entropy(logits, targets, weights, self.smoothing, gradient)
        if self.gradient_scale is not None:
            # The kernel applies the same weight to the loss and its gradient, so take the gradient scale out of the
            # loss.
            losses /= self.gradient_scale.to(losses.device)
        if self.hits is not None:
            self.hits.append(self._weighted(likeliest == targets, chunk).sum())
        return losses

    def losses(self, logits: Tensor, chunk: slice) -> Tensor:
        """Return the loss at each position of a chunk."""
        if not (logits.requires_grad or fused_loss.fusion_disabled_reason(logits.device)):
            return self._fused_losses(logits, chunk)
        targets = self._scored_targets(logits, chunk)
        losses = cross_entropy(logits.float(), targets, reduction="none", label_smoothing=self.smoothing)
        return self._weighted(losses, chunk)

    def losses_and_gradient(self, logits: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
        """Return the loss at each position of a chunk, and its gradient with respect to the chunk's logits.

        The gradient is the softmax minus the target distribution. It is computed directly, because autograd would
        allocate three tensors of the logits' size.
        """
        if not fused_loss.fusion_disabled_reason(logits.device):
            gradient = logits.new_empty(logits.shape)
            return self._fused_losses(logits, chunk, gradient), gradient
        targets = self._scored_targets(logits, chunk)[:, None]
        logs = logits.log_softmax(dim=1, dtype=torch.float32)
        losses = (self.smoothing - 1) * logs.gather(1, targets)[:, 0]
        if self.smoothing:
            losses -= self.smoothing * logs.mean(dim=1)
        gradient = logs.exp_().scatter_add_(1, targets, logs.new_full(targets.shape, self.smoothing - 1))
        if self.smoothing:
            gradient -= self.smoothing / logits.shape[1]
        return self._weighted(losses, chunk), self._weighted_gradient(gradient, chunk).to(logits.dtype)


def through_logits(
    engine: nn.Module, model: nn.Module, inputs: dict[str, Any], compute: Callable[[Tensor], Tensor]
) -> Tensor:
    """Run the model's forward pass with its output replaced by `compute(logits)`, and return that output.

    `engine` is the module to call: the model itself, or its DeepSpeed or DDP wrapper.
    """
    with model.register_forward_hook(lambda _model, _inputs, output: compute(output.logits), prepend=True):
        return cast(Tensor, engine(**inputs))


def through_head(engine: nn.Module, model: Any, inputs: dict[str, Any], compute: Callable[..., Tensor]) -> Tensor:
    """Run the model with `compute(states, weight, bias)` in place of its output head, and return that result."""
    called = model.get_output_embeddings()
    head = active_layer(called)
    results: list[Tensor] = []

    def set_aside(_module: nn.Module, arguments: tuple[Tensor], result: Tensor) -> Tensor:
        # This hook runs after ZeRO-3's hooks, so the result has passed through them. Set the result aside, and give the
        # rest of the model's forward pass empty logits.
        results.append(result)
        return arguments[0].new_empty(len(arguments[0]), 0, head.out_features)

    replaced = patched(head, "forward", lambda states: compute(states, head.weight, head.bias))
    # If the head is on another pipeline stage, keep the `forward` that `parallel/relay.py` gave it.
    with (
        replaced if isinstance(head.weight, nn.Parameter) else nullcontext(),
        called.register_forward_hook(set_aside),
        model.register_forward_hook(lambda *_: results.pop(), prepend=True),
    ):
        return cast(Tensor, engine(**inputs))


def summed_loss(
    engine: nn.Module,
    model: Any,
    inputs: dict[str, Any],
    supervision: Supervision,
    logit_transform: list[LogitOperation] | None,
) -> Tensor:
    """Run the model, and return its summed loss. The logits are computed for one chunk of positions at a time.

    `logit_transform` lists the operations, such as a soft cap, that the model applies to its head's output. If it is
    None, those operations cannot be replayed on a chunk, so the model computes its full logits instead.
    """
    if logit_transform is None:
        return through_logits(engine, model, inputs, lambda logits: supervision.loss(supervision.pick(logits)))
    return _with_head_as(_HeadLoss, engine, model, inputs, supervision, logit_transform)


def log_probabilities(
    engine: nn.Module,
    model: Any,
    inputs: dict[str, Any],
    supervision: Supervision,
    logit_transform: list[LogitOperation] | None,
) -> Tensor:
    """Run the model, and return the target token's log-probability at each supervised position.

    `logit_transform` lists the operations, such as a soft cap, that the model applies to its head's output. They are
    replayed on one chunk of positions at a time. If it is None, the model computes its full logits instead.
    """
    supervision = replace(supervision, hits=None)
    if logit_transform is None:
        return through_logits(
            engine, model, inputs, lambda logits: -supervision.losses(supervision.pick(logits), slice(None))
        )
    return _with_head_as(_LogProbabilities, engine, model, inputs, supervision, logit_transform)


def _with_head_as(
    function: Any,
    engine: nn.Module,
    model: Any,
    inputs: dict[str, Any],
    supervision: Supervision,
    logit_transform: list[LogitOperation],
) -> Tensor:
    """Run the model with `function`, which is `_HeadLoss` or `_LogProbabilities`, in place of its output head."""

    def compute(states: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        options = supervision, logit_transform, torch.is_grad_enabled(), hand_over
        return function.apply(supervision.pick(states), weight, bias, *options)

    with handing_over(active_layer(model.get_output_embeddings()).weight) as hand_over:
        return through_head(engine, model, inputs, compute)


def product_dtype(operand: Tensor) -> torch.dtype:
    """Return the dtype in which a matrix product with this operand would run, given the current autocast state."""
    device = operand.device.type
    # The meta device has no autocast. Asking `is_autocast_available` would break a compiled graph under torch 2.11.
    is_autocast = not operand.is_meta and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_autocast else operand.dtype


def _through_transform(
    logits: Tensor, logit_transform: list[LogitOperation], supervision: Supervision, chunk: slice
) -> tuple[Tensor, Tensor]:
    """Apply `logit_transform`, such as a soft cap, to the output head's result for one chunk, and compute the loss.

    Return the loss at each position, and the gradient of those losses with respect to the untransformed `logits`.
    """
    with torch.enable_grad():
        final = replay(logit_transform, logits.requires_grad_())
    losses, gradient = supervision.losses_and_gradient(final.detach(), chunk)
    return losses, gradient if final is logits else torch.autograd.grad(final, logits, gradient)[0]


def chunk_length(vocabulary: int, on_gpu: bool) -> int:
    """Return how many positions the output head computes logits for at a time."""
    length = max(1, CHUNK_ELEMENTS["cuda" if on_gpu else "cpu"] // vocabulary)
    return length - length % _TILE if on_gpu and length > _TILE else length


def by_chunks(
    operands: Operands,
    needed: Sequence[bool],
    supervision: Supervision,
    logit_transform: list[LogitOperation],
    dtype: torch.dtype,
) -> tuple[Tensor, list[Tensor | None]]:
    """Compute the output head's loss and its gradients, for one chunk of positions at a time.

    `operands` are the hidden states, the head's weight and the head's bias. Return the loss at each position, and a
    list with the summed loss's gradient for each operand. A gradient is None unless the operand's entry in `needed` is
    true.

    A chunk's gradients are computed before its logits are freed. The weight's and the bias's gradients are returned in
    at least fp32, because they are sums over the chunks.
    """
    states, weight, bias = operands
    is_fp16, wide = dtype == torch.float16, torch.promote_types(weight.dtype, torch.float32)
    # The states' gradient is not a sum over chunks, so it can keep the states' dtype. The exception is fp16, which the
    # gradient could overflow before it is divided by the token count.
    states_grad = torch.zeros_like(states, dtype=wide if is_fp16 else states.dtype) if needed[0] else None
    weight_grad = torch.zeros_like(weight, dtype=wide) if needed[1] else None
    bias_grad = torch.zeros_like(bias, dtype=wide) if bias is not None and needed[2] else None
    if is_fp16 and any(needed):
        supervision = replace(supervision, gradient_scale=_FP16_GRADIENT_PEAK / supervision.gradient_bound())
    states, weight, bias = states.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)

    losses = states.new_empty(len(states), dtype=torch.float32)
    length = chunk_length(len(weight), on_gpu=not states.is_cpu)
    for start in range(0, len(states), length):
        chunk = slice(start, start + length)
        if not any(needed):
            losses[chunk] = supervision.losses(replay(logit_transform, linear(states[chunk], weight, bias)), chunk)
            continue
        losses[chunk], logits_grad = _through_transform(
            linear(states[chunk], weight, bias), logit_transform, supervision, chunk
        )
        if states_grad is not None:
            add_states_gradient(states_grad[chunk], logits_grad, weight)
        if weight_grad is not None:
            add_weight_gradient(weight_grad, logits_grad, states[chunk])
        if bias_grad is not None:
            bias_grad += logits_grad.sum(dim=0, dtype=torch.float32)
        del logits_grad
    gradients = [states_grad, weight_grad, bias_grad]
    for gradient in gradients:
        if gradient is not None and supervision.gradient_scale is not None:
            gradient.div_(supervision.gradient_scale.to(gradient.device))
    return losses, gradients


class _HeadLoss(torch.autograd.Function):
    """An autograd function that computes the summed loss from the output head's input, weight and bias.

    The forward pass also computes the gradients of those three tensors, so no logits are stored or recomputed. The loss
    is a scalar, so the backward pass only multiplies the three gradients by the incoming gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        supervision: Supervision,
        logit_transform: list[LogitOperation],
        needs_gradients: bool,
        hand_over: HandOver,
    ) -> Tensor:
        ctx.hand_over = hand_over
        operands, needed = (states, weight, bias), [needs_gradients and is_needed for is_needed in ctx.needs_input_grad]
        losses, ctx.gradients = by_chunks(operands, needed, supervision, logit_transform, product_dtype(weight))
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Dropping our references lets autograd take these tensors as the gradients without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        # Autograd casts each gradient down only if its tensor's `grad_dtype` is narrower.
        states_grad, weight_grad, bias_grad = (None if grad is None else grad.mul_(scale) for grad in gradients)
        return states_grad, ctx.hand_over.pass_on(weight_grad), bias_grad, *[None] * 4


class _LogProbabilities(torch.autograd.Function):
    """An autograd function that computes each target token's log-probability from the output head's input.

    Each token gets a different incoming gradient, which is known only in the backward pass. The gradient of the head's
    weight cannot be computed before then. So for a trained head, the backward pass recomputes the logits, a chunk at a
    time.

    A frozen head needs no recomputation. The forward pass computes the gradient of each token's hidden state, and the
    backward pass multiplies it by the token's incoming gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        supervision: Supervision,
        logit_transform: list[LogitOperation],
        needs_gradients: bool,
        hand_over: HandOver,
    ) -> Tensor:
        ctx.hand_over = hand_over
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
            return states_grad.mul_(-weights[:, None]), *[None] * 6
        operands, weighted = ctx.saved_tensors, replace(ctx.supervision, counts=-weights)
        _, (states_grad, weight_grad, bias_grad) = by_chunks(
            operands, ctx.needs_input_grad, weighted, ctx.logit_transform, ctx.dtype
        )
        return states_grad, ctx.hand_over.pass_on(weight_grad), bias_grad, *[None] * 4
