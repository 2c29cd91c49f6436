"""The distillation loss: a student's divergence from a teacher, computed without either model's full logits.

With the student's distribution s, the teacher's t, and m = (1 - beta) s + beta t, the loss is KL(t || s) at beta 0,
KL(s || t) at 1, and beta KL(t || m) + (1 - beta) KL(s || m) in between.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ds_toolkit.ops.loss.head_loss import Supervision, product_dtype
from ds_toolkit.ops.loss.logit_transform import LogitOperation, replay


@dataclass(frozen=True)
class TeacherHead:
    """A teacher's output head, with its weight unsharded."""

    weight: Tensor
    bias: Tensor | None
    logit_transform: list[LogitOperation]

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, logit_transform: list[LogitOperation]) -> "TeacherHead":
        """Capture the weight and bias of a teacher's output head.

        Call this during the head's forward pass, while ZeRO-3 has the parameters gathered. The captured tensors keep
        their data after ZeRO-3 releases the parameters.
        """
        dtype = product_dtype(weight)
        return cls(weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype), logit_transform)

    def logits(self, states: Tensor) -> Tensor:
        return replay(self.logit_transform, linear(states.to(self.weight), self.weight, self.bias))


@dataclass(frozen=True, kw_only=True)
class Divergence(Supervision):
    """The distillation loss: the divergence between the student's and the teacher's distribution at each position."""

    # The input of the teacher's head at the supervised positions. In a pipeline, only the last stage has `states` and
    # `head`.
    states: Tensor | None
    head: TeacherHead | None
    temperature: float
    beta: float

    def gradient_bound(self) -> Tensor:
        # The temperature divides the gradient twice: once through the log-ratios, and once through the logits.
        return super().gradient_bound() / min(1, self.temperature) ** 2

    def losses(self, logits: Tensor, chunk: slice) -> Tensor:
        return self._weighted(self._compare(logits, chunk)[0], chunk)

    def losses_and_gradient(self, logits: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
        """Return the loss at each position of a chunk, and its gradient with respect to the student's logits."""
        losses, student, other = self._compare(logits, chunk)
        if self.beta == 0:
            # With the student's distribution s and the teacher's t, the gradient of KL(t || s) is s - t.
            gradient = student.exp_().sub_(other.exp_())
        else:
            # The gradient is proportional to s * (log(s / q) - KL(s || q)). At beta 1, q is t. Below 1, q is the
            # mixture of s and t. The mixture counts as a constant, because the terms from its dependence on s cancel.
            gradient = other.neg_().add_(student).mul_(student.exp_())
            gradient.sub_(student.mul_(gradient.sum(dim=1, keepdim=True))).mul_(1 - self.beta if self.beta < 1 else 1)
        gradient = self._weighted_gradient(gradient.div_(self.temperature), chunk).to(logits.dtype)
        spare = logits.shape[1] - gradient.shape[1]
        return self._weighted(losses, chunk), pad(gradient, (0, spare)) if spare else gradient

    def _compare(self, logits: Tensor, chunk: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Compare the student with the teacher on one chunk of positions, and return three tensors.

        The first is the loss at each position. The second is the student's log-probabilities. The third is the
        teacher's log-probabilities. If `beta` is strictly between 0 and 1, the third is instead the log-probabilities
        of the mixture of student and teacher.
        """
        assert self.head is not None and self.states is not None
        self._scored_targets(logits, chunk)
        # Two models with the same tokenizer may pad their heads to different vocabulary sizes.
        width = min(logits.shape[1], len(self.head.weight))
        student = self._logarithms(logits[:, :width])
        teacher = self._logarithms(self.head.logits(self.states[chunk])[:, :width].to(logits.device))
        if self.beta in (0, 1):
            return _kl(student, teacher) if self.beta else _kl(teacher, student), student, teacher
        mixture = torch.logaddexp(student + math.log1p(-self.beta), teacher + math.log(self.beta))
        return self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture), student, mixture

    def _logarithms(self, logits: Tensor) -> Tensor:
        scaled = logits if self.temperature == 1 else logits.float() / self.temperature
        return scaled.log_softmax(dim=1, dtype=torch.float32)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(dim=1)
