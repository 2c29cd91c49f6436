"""Summed cross-entropy that never holds the full logits.

The model's own forward pass runs as usual, but for the length of one call its output head computes the loss instead:
on supervised positions only, a chunk at a time. The head is still called exactly once, as ZeRO-3 needs of every rank,
and the loss leaves as the model's output, where DeepSpeed and DDP attach their backward hooks.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from ds_toolkit.compat.patching import patched
from ds_toolkit.models.load.lora import active_layer
from ds_toolkit.ops import lookups
from ds_toolkit.ops.loss import fused_loss
from ds_toolkit.ops.loss.head_products import add_states_gradient, add_weight_gradient
from ds_toolkit.ops.loss.logit_transform import TailStep, replay

# Logits per chunk. A GPU needs larger products to stay busy; a CPU does better with what its allocator reuses.
CHUNK_ELEMENTS = {"cuda": 2**26, "cpu": 2**23}
# A GPU multiplies in tiles of so many rows.
_TILE = 128
# In fp16, a chunk's gradient is scaled so that its largest entry is about this. Unscaled, a probability below 3e-8
# would be lost, and the loss scale arrives only with the backward pass. A tail may still multiply it by 255.
_FP16_GRADIENT_PEAK = 256
# The states at the supervised positions, and the head's weight and bias.
Operands = tuple[Tensor, Tensor, Tensor | None]


@dataclass(frozen=True)
class Supervision:
    """The positions that reach the loss, and the tokens to predict there."""

    # Indices into the flattened (row, position) axes, and the token wanted at each.
    positions: Tensor
    targets: Tensor
    smoothing: float = 0.0
    # Where rows share a learnt token: for how many rows each position and target count.
    counts: Tensor | None = None
    # For each chunk whose loss was computed, how many of its targets were the likeliest token. None counts nothing.
    hits: list[Tensor] | None = field(default_factory=list)
    # A factor on the gradient that `losses_and_gradient` returns, but not on its losses.
    gradient_scale: Tensor | None = None

    def pick(self, states: Tensor) -> Tensor:
        # The end of a shared prefix is picked once for each token that follows it.
        return lookups.index_select(states.flatten(0, -2), 0, self.positions.to(states.device))

    def gradient_bound(self) -> Tensor:
        """About the largest that an entry of the gradient at the logits can be."""
        if self.counts is None or not len(self.counts):
            return self.targets.new_ones((), dtype=torch.float32)
        largest = self.counts.abs().amax().float()
        return largest.where(largest > 1e-20, 1)

    def loss(self, logits: Tensor) -> Tensor:
        """The summed loss, from the logits of all its positions."""
        return self.losses(logits, slice(None)).sum()

    def _weighted(self, values: Tensor, part: slice) -> Tensor:
        """Multiply a chunk's values, one for each position, by their counts."""
        return values if self.counts is None else values * self.counts[part].to(values.device)

    def _gradient_weights(self, part: slice) -> Tensor | None:
        """The factor on the gradient at each position of a chunk."""
        counts = None if self.counts is None else self.counts[part]
        if self.gradient_scale is None:
            return counts
        return self.gradient_scale.expand(len(self.targets[part])) if counts is None else counts * self.gradient_scale

    def _weighted_gradient(self, gradient: Tensor, part: slice) -> Tensor:
        weights = self._gradient_weights(part)
        return gradient if weights is None else gradient.mul_(weights[:, None].to(gradient.device))

    def _scored_targets(self, logits: Tensor, part: slice) -> Tensor:
        """A chunk's targets. Its hits are counted here, since its logits are soon gone."""
        targets = self.targets[part].to(logits.device)
        if self.hits is not None:
            self.hits.append(self._weighted(logits.argmax(dim=1) == targets, part).sum())
        return targets

    def _fused_losses(self, logits: Tensor, part: slice, gradient: Tensor | None = None) -> Tensor:
        targets, weights = self.targets[part].to(logits.device), self._gradient_weights(part)
        losses, likeliest = fused_loss.cross_entropy(logits, targets, weights, self.smoothing, gradient)
        if self.gradient_scale is not None:
            # The kernel has one weight for the loss and its gradient.
            losses /= self.gradient_scale.to(losses.device)
        if self.hits is not None:
            self.hits.append(self._weighted(likeliest == targets, part).sum())
        return losses

    def losses(self, logits: Tensor, part: slice) -> Tensor:
        """The loss at each position of a chunk."""
        if not (logits.requires_grad or fused_loss.fusing_obstacle(logits.device)):
            return self._fused_losses(logits, part)
        targets = self._scored_targets(logits, part)
        losses = cross_entropy(logits.float(), targets, reduction="none", label_smoothing=self.smoothing)
        return self._weighted(losses, part)

    def losses_and_gradient(self, logits: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        """Compute a chunk's losses and the gradient at its logits.

        The gradient is softmax minus the wanted distribution. Autograd would make three tensors of that size.
        """
        if not fused_loss.fusing_obstacle(logits.device):
            gradient = logits.new_empty(logits.shape)
            return self._fused_losses(logits, part, gradient), gradient
        targets = self._scored_targets(logits, part)[:, None]
        logs = logits.log_softmax(dim=1, dtype=torch.float32)
        losses = (self.smoothing - 1) * logs.gather(1, targets)[:, 0]
        if self.smoothing:
            losses -= self.smoothing * logs.mean(dim=1)
        gradient = logs.exp_().scatter_add_(1, targets, logs.new_full(targets.shape, self.smoothing - 1))
        if self.smoothing:
            gradient -= self.smoothing / logits.shape[1]
        return self._weighted(losses, part), self._weighted_gradient(gradient, part).to(logits.dtype)


def through_logits(
    caller: nn.Module, model: nn.Module, inputs: dict[str, Any], compute: Callable[[Tensor], Tensor]
) -> Tensor:
    """Have the model return what `compute` makes of its full logits. `caller` is the model or the engine around it."""
    with model.register_forward_hook(lambda _model, _inputs, output: compute(output.logits), prepend=True):
        result: Tensor = caller(**inputs)
    return result


def through_head(caller: nn.Module, model: Any, inputs: dict[str, Any], compute: Callable[..., Tensor]) -> Tensor:
    """Have the model return what `compute` makes of its head's input, weight and bias, in the head's place."""
    called = model.get_output_embeddings()
    head = active_layer(called)
    results: list[Tensor] = []

    def set_aside(_module: nn.Module, arguments: tuple[Tensor], result: Tensor) -> Tensor:
        # This runs after ZeRO-3's hooks, so the result passes through them. The model goes on with no logits.
        results.append(result)
        return arguments[0].new_empty(len(arguments[0]), 0, head.out_features)

    replaced = patched(head, "forward", lambda states: compute(states, head.weight, head.bias))
    # A head that lives on another rank keeps the forward that its relay gave it.
    with (
        replaced if isinstance(head.weight, nn.Parameter) else nullcontext(),
        called.register_forward_hook(set_aside),
        model.register_forward_hook(lambda *_: results.pop(), prepend=True),
    ):
        result: Tensor = caller(**inputs)
    return result


def summed_loss(
    caller: nn.Module, model: Any, inputs: dict[str, Any], wanted: Supervision, tail: list[TailStep] | None
) -> Tensor:
    """Run the model, and compute the loss in chunks. Without a `tail`, it takes the full logits."""
    if tail is None:
        return through_logits(caller, model, inputs, lambda logits: wanted.loss(wanted.pick(logits)))

    def compute(states: Tensor, *parameters: Tensor | None) -> Any:
        return _HeadLoss.apply(wanted.pick(states), *parameters, wanted, tail, torch.is_grad_enabled())  # type: ignore[no-untyped-call]

    return through_head(caller, model, inputs, compute)


def product_dtype(operand: Tensor) -> torch.dtype:
    """The type in which a matrix product with this operand would run now."""
    device = operand.device.type
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_autocast else operand.dtype


def _through_tail(logits: Tensor, tail: list[TailStep], wanted: Supervision, part: slice) -> tuple[Tensor, Tensor]:
    """The losses, and their gradient at the head's own logits."""
    with torch.enable_grad():
        final = replay(tail, logits.requires_grad_())
    losses, gradient = wanted.losses_and_gradient(final.detach(), part)
    return losses, gradient if final is logits else torch.autograd.grad(final, logits, gradient)[0]


def chunk_length(vocabulary: int, on_gpu: bool) -> int:
    """The positions in a chunk."""
    length = max(1, CHUNK_ELEMENTS["cuda" if on_gpu else "cpu"] // vocabulary)
    return length - length % _TILE if on_gpu and length > _TILE else length


def by_chunks(
    operands: Operands, needed: Sequence[bool], wanted: Supervision, tail: list[TailStep], dtype: torch.dtype
) -> tuple[Tensor, list[Tensor | None]]:
    """Each position's loss, and the `needed` gradients of their sum, which are taken while a chunk's logits exist.

    The gradients of the weight and the bias are sums over the chunks, and come in fp32 or better.
    """
    states, weight, bias = operands
    is_fp16, wide = dtype == torch.float16, torch.promote_types(weight.dtype, torch.float32)
    # The states' gradient is no such sum, but it is not yet divided by the token count, and could overflow fp16.
    of_states = torch.zeros_like(states, dtype=wide if is_fp16 else states.dtype) if needed[0] else None
    of_weight = torch.zeros_like(weight, dtype=wide) if needed[1] else None
    of_bias = torch.zeros_like(bias, dtype=wide) if bias is not None and needed[2] else None
    if is_fp16 and any(needed):
        wanted = replace(wanted, gradient_scale=_FP16_GRADIENT_PEAK / wanted.gradient_bound())
    states, weight, bias = states.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)

    losses = states.new_empty(len(states), dtype=torch.float32)
    chunk = chunk_length(len(weight), on_gpu=not states.is_cpu)
    for start in range(0, len(states), chunk):
        part = slice(start, start + chunk)
        if not any(needed):
            losses[part] = wanted.losses(replay(tail, linear(states[part], weight, bias)), part)
            continue
        losses[part], of_logits = _through_tail(linear(states[part], weight, bias), tail, wanted, part)
        if of_states is not None:
            add_states_gradient(of_states[part], of_logits, weight)
        if of_weight is not None:
            add_weight_gradient(of_weight, of_logits, states[part])
        if of_bias is not None:
            of_bias += of_logits.sum(dim=0, dtype=torch.float32)
        del of_logits
    gradients = [of_states, of_weight, of_bias]
    for gradient in gradients:
        if gradient is not None and wanted.gradient_scale is not None:
            gradient.div_(wanted.gradient_scale.to(gradient.device))
    return losses, gradients


class _HeadLoss(torch.autograd.Function):
    """The head's summed loss. It takes the gradients in the forward pass, so that nothing is stored or computed twice.

    The loss is a scalar, so backward only has to scale all three gradients by the one that arrives.
    """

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
        operands, needed = (states, weight, bias), [needs_gradients and each for each in ctx.needs_input_grad]
        losses, ctx.gradients = by_chunks(operands, needed, wanted, tail, product_dtype(weight))
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Dropping our references lets autograd take these tensors as the gradients without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        # Autograd rounds each only if its tensor's `grad_dtype` is narrower.
        scaled = [None if gradient is None else gradient.mul_(scale) for gradient in gradients]
        return (*scaled, None, None, None)
