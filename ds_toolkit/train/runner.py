"""One optimizer step: its micro-batches' passes, its update, and in fp16 its repeat at a lower loss scale.

`StepRunner.run` is the whole step under every strategy. A subclass says how its engine sums gradients and applies them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ds_toolkit.batching.steps import Batch, Step
from ds_toolkit.compat.deepspeed.zero3 import gathering_once
from ds_toolkit.compat.deepspeed.zero_update import coalescing, discard_gradients, set_loss_scale
from ds_toolkit.errors import ToolkitError
from ds_toolkit.tasks.task import StepContext
from ds_toolkit.train.job import Job
from ds_toolkit.train.kernels import Kernels
from ds_toolkit.train.loss_scale import LossScale
from ds_toolkit.train.metric_sums import MetricSums
from ds_toolkit.train.phase import Phase
from ds_toolkit.utils.waiting import waiting


class StepResult(NamedTuple):
    """What a step gives the log."""

    # This replica's part. The mean over the replicas is the step's loss.
    loss: Tensor
    # Before clipping.
    grad_norm: Tensor
    metrics: MetricSums


def seed_step(job: Job, steps_done: int) -> None:
    """Seed torch for the next step, so that the step's number is all the random state that there is to save."""
    # With one seed, every rank would drop the same units; the shards of one layer must.
    stream = job.world.rank // job.dims.tensor
    torch.manual_seed(int(np.random.SeedSequence([job.settings.seed, steps_done, stream]).generate_state(1)[0]))


@dataclass
class StepRunner(ABC):
    """Runs a job's steps on an engine."""

    job: Job
    # The model in its wrapping: DeepSpeed's engine, DDP, or none.
    engine: Any
    optimizer: Any
    max_grad_norm: float
    kernels: Kernels
    phase: Phase
    # None unless the run is in fp16.
    loss_scale: LossScale | None
    # Called between the passes and the update.
    before_update: Callable[[], None]
    # Of the passes that ran last.
    metrics: MetricSums = field(default_factory=MetricSums)

    def run(self, step: Step, context: StepContext, steps_done: int) -> StepResult:
        """Train on one step's rows. All ranks call this together."""
        scale, buffers = self.loss_scale, self._buffers_to_restore()
        if scale:
            scale.raise_if_due()
        while True:
            self.phase.name = "passes"
            seed_step(self.job, steps_done)
            # The step's loss is sum(replicas' sums) / items. Gradients and logged losses are averaged over the
            # replicas, so each contributes its sum x replicas / items.
            loss = self._passes(step, context, weight=self.job.dims.data / step["items"])
            self.phase.name = "optimizer"
            grad_norm = self.update()
            self.phase.name = "between steps"
            if scale is None:
                break
            if _is_finite(grad_norm):
                scale.good_steps += 1
                break
            # The gradient overflowed, and nothing was updated. The same rows run again, with the same dropout.
            self._require_mendable(scale, loss, steps_done + 1)
            scale.lower()
            for buffer, before in buffers:
                buffer.copy_(before)
        return StepResult(loss, grad_norm, self.metrics)

    def rehearse(self, step: Step, context: StepContext) -> None:
        """Run a step's first micro-batches, which are its largest, and exchange their gradients. Nothing is learnt."""
        # A second one runs beside the first one's gradients, and a pipeline has one in flight for each stage.
        self._passes(step, context, weight=0.0, most=self.job.strategy.stage_count + 1)
        self.discard()

    def _passes(self, step: Step, context: StepContext, weight: float, most: int | None = None) -> Tensor:
        self.metrics = MetricSums(step["items"])
        self.engine.train()
        with self.kernels.applied():
            batches = self.job.task.prepare_step(step["micro_batches"], context)
            return self.accumulate(batches[:most], weight)

    def weighted_loss(self, caller: nn.Module, batch: Batch, weight: float) -> Tensor:
        """Run one micro-batch forward, and add up its metrics."""
        placed = send_to_device(batch, self.job.world.device, non_blocking=True)
        loss = self.job.task.compute_loss(caller, placed, training=True)
        self.metrics.add(loss.metrics, loss.counts)
        return loss.total.float() * weight

    @property
    def backward_scale(self) -> float:
        """The factor on `weighted_loss` in the backward pass.

        That loss grows with the replicas, so this shrinks with them: a token's gradient is the same on any layout.
        """
        return self.loss_scale.scale / self.job.dims.data if self.loss_scale else 1.0

    @abstractmethod
    def accumulate(self, batches: list[Batch], weight: float) -> Tensor:
        """Run the micro-batches forward and backward, exchange their gradients, and return the sum of their losses."""

    @abstractmethod
    def update(self) -> Tensor:
        """Clip and apply the gradient, and return its norm. In fp16, a gradient that is not finite is discarded."""

    @abstractmethod
    def discard(self) -> None:
        """Drop the gradients."""

    def _buffers_to_restore(self) -> list[tuple[Tensor, Tensor]]:
        """In fp16, a module's own state with a copy of it, lest a batch norm count a repeated step twice."""
        if self.loss_scale and self.job.task.keeps_state:
            return [(buffer, buffer.clone()) for buffer in self.engine.buffers()]
        return []

    def _require_mendable(self, scale: LossScale, loss: Tensor, number: int) -> None:
        """Stop all ranks if a lower loss scale cannot help."""
        remedy = "Lower --learning_rate, or train without --fp16"
        if self.job.world.maximum(not _is_finite(loss)):
            cause = "its forward pass is not finite, which no loss scale changes"
        elif not scale.can_be_lowered:
            cause = f"its gradient is not finite even at the smallest loss scale, {scale.scale:g}"
            if scale.smallest != LossScale.smallest:
                remedy = f'Remove "min_loss_scale" from {self.job.settings.deepspeed}, or train without --fp16'
        else:
            return
        raise ToolkitError(f"Step {number} cannot run in fp16, whose largest number is 65,504: {cause}. {remedy}.")


class TorchRunner(StepRunner):
    """Steps in one process or under DDP. The weights and their gradients are fp32, under autocast."""

    def accumulate(self, batches: list[Batch], weight: float) -> Tensor:
        total = torch.zeros((), device=self.job.world.device)
        is_ddp = isinstance(self.engine, DistributedDataParallel)
        for number, batch in enumerate(batches, 1):
            with self.engine.no_sync() if is_ddp and number < len(batches) else nullcontext():
                loss = self.weighted_loss(self.engine, batch, weight)
                (loss * self.backward_scale).backward()
            total += loss.detach()
        return total

    def update(self) -> Tensor:
        parameters = [each for each in self.engine.parameters() if each.grad is not None]
        if self.loss_scale and parameters:
            torch._foreach_div_([each.grad for each in parameters], self.backward_scale)
        grad_norm = nn.utils.clip_grad_norm_(parameters, self.max_grad_norm or math.inf)
        if self.loss_scale and not _is_finite(grad_norm):
            self.discard()
        else:
            # Callbacks may still read the gradients, so the Trainer's loop drops them.
            self.before_update()
            self.optimizer.step()
        return grad_norm

    def discard(self) -> None:
        self.engine.zero_grad()


class ZeroRunner(StepRunner):
    """Steps under ZeRO, whose optimizer unscales, clips, and discards a gradient that is not finite."""

    def accumulate(self, batches: list[Batch], weight: float) -> Tensor:
        engine, total = self.engine, torch.zeros((), device=self.job.world.device)
        set_loss_scale(engine.optimizer, self.backward_scale)
        coalesces = self.job.coalesces and len(batches) > 1
        with coalescing(engine) if coalesces else nullcontext():
            for number, batch in enumerate(batches, 1):
                is_last = number == len(batches)
                engine.set_gradient_accumulation_boundary(is_last and not coalesces)
                with nullcontext() if is_last else gathering_once(engine):
                    loss = self.weighted_loss(engine, batch, weight)
                    engine.backward(loss)
                total += loss.detach()
        return total

    def update(self) -> Tensor:
        self.before_update()
        self.step_engine()
        return torch.as_tensor(self.engine.get_global_grad_norm())

    def step_engine(self) -> None:
        self.engine.set_gradient_accumulation_boundary(True)
        self.engine.step()

    def discard(self) -> None:
        discard_gradients(self.engine.optimizer)


def _is_finite(value: Tensor) -> bool:
    with waiting():
        return math.isfinite(value.item())
