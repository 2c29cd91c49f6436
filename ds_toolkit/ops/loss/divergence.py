"""A student's divergence from a teacher, in place of the cross-entropy. Neither model's full logits ever exist.

With the student's distribution s, the teacher's t, and m = (1 - beta) s + beta t, the loss is KL(t || s) at beta 0,
KL(s || t) at 1, and beta KL(t || m) + (1 - beta) KL(s || m) in between.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ds_toolkit.ops.loss.head_loss import Supervision, product_dtype
from ds_toolkit.ops.loss.logit_transform import TailStep, replay


@dataclass(frozen=True)
class FrozenHead:
    """A teacher's output head, whole."""

    weight: Tensor
    bias: Tensor | None
    tail: list[TailStep]

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, tail: list[TailStep]) -> "FrozenHead":
        """Take a head while it runs. These tensors keep their data when ZeRO-3 releases the parameters."""
        dtype = product_dtype(weight)
        return cls(weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype), tail)

    def logits(self, states: Tensor) -> Tensor:
        return replay(self.tail, linear(states.to(self.weight), self.weight, self.bias))


@dataclass(frozen=True, kw_only=True)
class Divergence(Supervision):
    """The teacher's distribution as what is wanted at each position."""

    # What the teacher's head is given at the positions. Of a pipeline's stages, only the last has these.
    states: Tensor | None
    head: FrozenHead | None
    temperature: float
    beta: float

    def gradient_bound(self) -> Tensor:
        # A low temperature raises the log-ratios in the gradient, and then divides the gradient itself.
        return super().gradient_bound() / min(1, self.temperature) ** 2

    def losses(self, logits: Tensor, part: slice) -> Tensor:
        return self._weighted(self._parts(logits, part)[0], part)

    def losses_and_gradient(self, logits: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        """Compute a chunk's losses, and their gradient at its logits.

        That is s - t for the forward KL. For KL(s || q) it is s x (log s/q - KL), and what m adds cancels.
        """
        losses, student, other = self._parts(logits, part)
        if self.beta == 0:
            gradient = student.exp_().sub_(other.exp_())
        else:
            gradient = other.neg_().add_(student).mul_(student.exp_())
            gradient.sub_(student.mul_(gradient.sum(dim=1, keepdim=True))).mul_(1 - self.beta or 1)
        gradient = self._weighted_gradient(gradient.div_(self.temperature), part).to(logits.dtype)
        spare = logits.shape[1] - gradient.shape[1]
        return self._weighted(losses, part), pad(gradient, (0, spare)) if spare else gradient

    def _parts(self, logits: Tensor, part: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The losses, log s, and the logarithm of what s is compared with."""
        assert self.head is not None and self.states is not None
        self._scored_targets(logits, part)
        # Models of one tokenizer may pad their heads to other widths.
        width = min(logits.shape[1], len(self.head.weight))
        student = self._logarithms(logits[:, :width])
        teacher = self._logarithms(self.head.logits(self.states[part])[:, :width].to(logits.device))
        if self.beta in (0, 1):
            return _kl(student, teacher) if self.beta else _kl(teacher, student), student, teacher
        mixture = torch.logaddexp(student + math.log1p(-self.beta), teacher + math.log(self.beta))
        return self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture), student, mixture

    def _logarithms(self, logits: Tensor) -> Tensor:
        scaled = logits if self.temperature == 1 else logits.float() / self.temperature
        return scaled.log_softmax(dim=1, dtype=torch.float32)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(dim=1)
