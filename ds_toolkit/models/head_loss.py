"""Summed cross-entropy that never holds the full logits.

The model's own forward pass runs as usual, but for the length of one call its output head computes the loss instead:
on supervised positions only, a chunk at a time. The head is still called exactly once, as ZeRO-3 needs of every rank,
and the loss leaves as the model's output, where DeepSpeed and DDP attach their backward hooks.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from ds_toolkit.models.logit_tail import TailStep, replay
from ds_toolkit.models.lora import active_layer

# Logits per chunk. A GPU needs larger products to stay busy; a CPU does better with what its allocator reuses.
CHUNK_ELEMENTS = {"cuda": 2**26, "cpu": 2**23}


@dataclass(frozen=True)
class Supervision:
    """The positions that reach the loss, and the tokens to predict there."""

    # Indices into the flattened (row, position) axes, and the token wanted at each.
    positions: Tensor
    targets: Tensor
    smoothing: float = 0.0
    # Where rows share a learnt token: for how many rows each position and target count.
    counts: Tensor | None = None
    # For each chunk whose loss was computed, how many of its targets were the likeliest token.
    hits: list[Tensor] = field(default_factory=list)

    def pick(self, states: Tensor) -> Tensor:
        return states.flatten(0, -2).index_select(0, self.positions.to(states.device))

    def _weighted(self, values: Tensor, part: slice) -> Tensor:
        """Multiply a chunk's values, one for each position, by their counts."""
        return values if self.counts is None else values * self.counts[part].to(values.device)

    def _scored_targets(self, logits: Tensor, part: slice) -> Tensor:
        """A chunk's targets. Its hits are counted here, since its logits are soon gone."""
        targets = self.targets[part].to(logits.device)
        self.hits.append(self._weighted(logits.argmax(dim=1) == targets, part).sum())
        return targets

    def loss(self, logits: Tensor, part: slice = slice(None)) -> Tensor:
        targets = self._scored_targets(logits, part)
        losses = cross_entropy(logits.float(), targets, reduction="none", label_smoothing=self.smoothing)
        return self._weighted(losses, part).sum()

    def loss_and_gradient(self, logits: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        """Compute a chunk's loss and the gradient at its logits.

        The gradient is softmax minus the wanted distribution. Autograd would make three tensors of that size.
        """
        targets = self._scored_targets(logits, part)[:, None]
        logs = logits.log_softmax(dim=1, dtype=torch.float32)
        losses = (self.smoothing - 1) * logs.gather(1, targets)[:, 0]
        if self.smoothing:
            losses -= self.smoothing * logs.mean(dim=1)
        gradient = logs.exp_().scatter_add_(1, targets, logs.new_full(targets.shape, self.smoothing - 1))
        if self.smoothing:
            gradient -= self.smoothing / logits.shape[1]
        if self.counts is not None:
            gradient *= self.counts[part, None].to(gradient.device)
        return self._weighted(losses, part).sum(), gradient.to(logits.dtype)


def full_logits_loss(caller: nn.Module, model: nn.Module, inputs: dict[str, Any], wanted: Supervision) -> Tensor:
    """Compute the loss from the full logits, for a head that cannot be chunked.

    `caller` is the model or the engine around it.
    """

    def to_loss(_module: nn.Module, _inputs: Any, output: Any) -> Tensor:
        return wanted.loss(wanted.pick(output.logits))

    with model.register_forward_hook(to_loss, prepend=True):
        loss: Tensor = caller(**inputs)
    return loss


def chunked_loss(
    caller: nn.Module, model: Any, inputs: dict[str, Any], wanted: Supervision, tail: list[TailStep]
) -> Tensor:
    called = model.get_output_embeddings()
    head = active_layer(called)
    losses: list[Tensor] = []

    def head_forward(states: Tensor) -> Tensor:
        needs_gradients = torch.is_grad_enabled()
        operands = (wanted.pick(states), head.weight, head.bias)
        loss: Tensor = _HeadLoss.apply(*operands, wanted, tail, needs_gradients)  # type: ignore[no-untyped-call]
        return loss

    def set_loss_aside(_module: nn.Module, arguments: tuple[Tensor], loss: Tensor) -> Tensor:
        # This runs after ZeRO-3's hooks, so the loss passes through them. The model goes on with logits of no position.
        losses.append(loss)
        return arguments[0].new_empty(len(arguments[0]), 0, head.out_features)

    # A head that lives on another rank keeps the forward that its relay gave it.
    with (
        patch.object(head, "forward", head_forward) if isinstance(head.weight, nn.Parameter) else nullcontext(),
        called.register_forward_hook(set_loss_aside),
        model.register_forward_hook(lambda *_: losses.pop(), prepend=True),
    ):
        loss: Tensor = caller(**inputs)
    return loss


def _is_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def _through_tail(logits: Tensor, tail: list[TailStep], wanted: Supervision, part: slice) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient at the head's own logits."""
    with torch.enable_grad():
        final = replay(tail, logits.requires_grad_())
    loss, gradient = wanted.loss_and_gradient(final.detach(), part)
    return loss, gradient if final is logits else torch.autograd.grad(final, logits, gradient)[0]


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that nothing is stored or computed twice.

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
        device = states.device.type
        dtype = torch.get_autocast_dtype(device) if _is_autocast(device) else weight.dtype
        operands = (states, weight, bias)
        # These sums are not yet divided by the token count, and could overflow fp16.
        gradients = [
            torch.zeros_like(operand, dtype=torch.float32 if dtype == torch.float16 else operand.dtype)
            if operand is not None and needs_gradients and needed
            else None
            for operand, needed in zip(operands, ctx.needs_input_grad, strict=False)
        ]
        ctx.gradients, ctx.dtypes = gradients, [None if operand is None else operand.dtype for operand in operands]
        of_states, of_weight, of_bias = gradients
        states, weight, bias = states.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)

        total = states.new_zeros((), dtype=torch.float32)
        chunk = max(1, CHUNK_ELEMENTS["cpu" if device == "cpu" else "cuda"] // len(weight))
        for start in range(0, len(states), chunk):
            part = slice(start, start + chunk)
            if not needs_gradients:
                total += wanted.loss(replay(tail, linear(states[part], weight, bias)), part)
                continue
            loss, of_logits = _through_tail(linear(states[part], weight, bias), tail, wanted, part)
            total += loss
            if of_states is not None:
                of_states[part] = of_logits @ weight
            if of_weight is not None and of_weight.dtype == dtype:
                of_weight.addmm_(of_logits.T, states[part])
            elif of_weight is not None:
                of_weight += of_logits.T @ states[part]
            if of_bias is not None:
                of_bias += of_logits.sum(dim=0, dtype=torch.float32)
            del of_logits
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Dropping our references lets autograd take these tensors as the gradients without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [
            None if gradient is None else gradient.mul_(scale).to(dtype)
            for gradient, dtype in zip(gradients, ctx.dtypes, strict=True)
        ]
        return (*scaled, None, None, None)
