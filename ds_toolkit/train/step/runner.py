"""Run one optimizer step: the micro-batches, the update, and a retry after an fp16 overflow or an out-of-memory error.

`StepRunner.train_step` runs the step under every strategy. Each subclass defines how gradients are accumulated and
applied. The subclasses for plain PyTorch and for ZeRO are in this file, and the subclass for pipelines is in
pipeline.py.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from accelerate.utils.memory import clear_device_cache
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerState

from ds_toolkit.batching.batches import Batch
from ds_toolkit.batching.steps import Step
from ds_toolkit.compat.deepspeed.mixed_precision import fill_missing_gradients
from ds_toolkit.compat.deepspeed.zero3 import gathering_once
from ds_toolkit.compat.deepspeed.zero_update import coalescing, discard_gradients, set_loss_scale
from ds_toolkit.compat.torch.private import divide_in_place
from ds_toolkit.errors import ToolkitError
from ds_toolkit.models.inspect.vision import vision_parameters
from ds_toolkit.models.load.build import base_model
from ds_toolkit.ops.attention.prefix_cache import swap_in_gradients
from ds_toolkit.tasks.parts.cross_entropy import run_prefixes
from ds_toolkit.train import verification
from ds_toolkit.train.evaluation.metric_sums import MetricSums
from ds_toolkit.train.step.loss_scale import LossScale
from ds_toolkit.train.step.source import StepSource, seed_step
from ds_toolkit.utils.out_of_memory import is_out_of_memory
from ds_toolkit.utils.waiting import waiting

# The only key of the micro-batch that runs the prefix cache's backward pass.
_PREFIXES = "cached_prefixes"


class StepResult(NamedTuple):
    """The loss, gradient norm, learning rate and metrics of a finished optimizer step, for the log."""

    step: Step
    # This replica's loss. The mean over the replicas is the step's loss.
    loss: Tensor
    # The gradient norm before clipping.
    grad_norm: Tensor
    learning_rate: float
    metrics: MetricSums


class StepRunner(ABC):
    """Runs optimizer steps: it takes micro-batches from a `StepSource`, accumulates gradients, and updates weights."""

    def __init__(self, source: StepSource) -> None:
        self.source, self.model = source, source.model
        job = self.model.job
        self.devices = job.devices
        self.loss_scale: LossScale | None = None
        if job.settings.precision == "fp16":
            self.loss_scale = LossScale.from_config((job.ds_config or {}).get("fp16", {}))
        # Set by `Recovery`. It gives the job smaller micro-batches, or raises an error if those would not help.
        self.shrink_micro_batches: Callable[[], None] | None = None
        # For `Recovery`: the row indices of the current step, and the tokens of the longest row that has been trained.
        self.step_rows: list[int] = []
        self.longest_trained_row = 0

    def train_step(
        self, loaded: Step, state: TrainerState, max_grad_norm: float, before_update: Callable[[], None]
    ) -> StepResult:
        """Run one optimizer step on `loaded`, the dataloader's item for that step. All ranks call this together.

        `before_update` is called between the last backward pass and the update. An update that runs out of memory is
        never retried, because it has already changed some of the weights.
        """
        self.step_rows, scale, buffers = loaded["indices"], self.loss_scale, self._copy_buffers()
        # Read from the optimizer, because DeepSpeed's schedulers report a wrong rate after a resume.
        learning_rate = float(self.model.optimizer.param_groups[0]["lr"])
        if scale:
            scale.double_if_due()
        step = None
        while True:
            try:
                self.model.phase = "passes"
                if step is None:
                    step = self.source.next_step(loaded, state)
                # Seed each attempt, so that dropout depends neither on an earlier attempt at this step nor on the
                # random numbers that callbacks and reward functions have drawn.
                seed_step(self.model.job, state.global_step)
                # The step's loss is the sum over all replicas, divided by the step's items (target tokens or rows).
                # The engine averages gradients over the replicas, so each replica multiplies its sum by their number.
                loss = self._forward_backward(step, weight=self.model.job.dims.data / step["items"])
            except (RuntimeError, MemoryError) as error:
                if not self._can_retry_after(error):
                    raise
                step = None
            if step is None:
                # Memory ran out. Only here, outside the `except` block, can the failed pass's tensors be freed.
                self._make_room()
                continue

            self.model.phase = "optimizer"
            grad_norm = self.update(max_grad_norm, before_update)
            self.model.phase = "between steps"
            if scale is None or is_finite(grad_norm):
                break

            # The fp16 gradient overflowed, and the weights are unchanged. The step runs again, with the same dropout.
            self._lower_loss_scale(scale, loss, state.global_step + 1)
            for buffer, before in buffers:
                buffer.copy_(before)

        if scale:
            scale.good_steps += 1
        self.source.advance(step, self.metrics)
        longest_row = int(self.model.job.rows.sequences.row_tokens[self.step_rows].max())
        self.longest_trained_row = max(self.longest_trained_row, longest_row)
        return StepResult(step, loss, grad_norm, learning_rate, self.metrics)

    def rehearse(self, indices: NDArray[np.int64]) -> None:
        """Use as much memory as a training step on these rows would, without changing the weights.

        Only the step's first few micro-batches are run, because they are the largest. Their gradients are reduced
        across the ranks, and then discarded.
        """
        self.step_rows = indices.tolist()
        # Two micro-batches reach the peak, because the second runs while the first one's gradients are in memory. A
        # pipeline needs more, because it has one micro-batch in flight for each stage.
        count = self.model.job.strategy.stage_count + 1
        while True:
            try:
                self._forward_backward(self.source.builder[indices], weight=0.0, count=count)
                return self.discard_gradients()
            except (RuntimeError, MemoryError) as error:
                if not self._can_retry_after(error):
                    raise
            self._make_room()

    def verify(self) -> None:
        """Run the start-up checks of the task's loss and of optimisations such as packing, and choose the kernels.

        Call this after the engine is built, because sharded weights cannot run without it.
        """
        with self.model.inferring():
            verification.verify_task(self.model.job, self.model.network)
            self.model.kernels.choose(self.model.job, self.model.network)

    @abstractmethod
    def accumulate(self, batches: list[Batch], weight: float) -> Tensor:
        """Run the micro-batches forward and backward, and reduce their gradients across the ranks.

        Return the sum of the micro-batches' losses, times `weight`.
        """

    @abstractmethod
    def update(self, max_grad_norm: float, before_update: Callable[[], None]) -> Tensor:
        """Clip and apply the gradient, and return its norm. In fp16, a gradient that is not finite is discarded."""

    @abstractmethod
    def discard_gradients(self) -> None:
        """Drop the accumulated gradients without applying them."""

    def weighted_loss(self, engine: nn.Module, batch: Batch, weight: float) -> Tensor:
        """Run one micro-batch forward, add its metrics to the step's, and return its summed loss times `weight`."""
        job, batch = self.model.job, send_to_device(batch, self.model.job.world.device, non_blocking=True)
        if _PREFIXES in batch:
            swap_in_gradients(self.model.network)
            return run_prefixes(job.loaded, engine, batch[_PREFIXES], "backpropagate").float()
        loss = job.task.objective.loss(job.loaded, engine, batch, training=True)
        self.metrics.add(loss.metrics, loss.counts)
        return loss.total.float() * weight

    @property
    def backward_scale(self) -> float:
        """The factor by which a micro-batch's loss is multiplied for the backward pass. It is 1 except in fp16.

        In fp16, it is the loss scale divided by the number of data-parallel replicas. The loss has already been
        multiplied by the number of replicas, so the division cancels that. Gradients are thus scaled equally on any
        number of replicas.
        """
        return self.loss_scale.scale / self.model.job.dims.data if self.loss_scale else 1.0

    def _forward_backward(self, step: Step, weight: float, count: int | None = None) -> Tensor:
        """Accumulate the gradients of the step's micro-batches, and return their summed loss times `weight`.

        If `count` is given, only the first `count` micro-batches are run. If the step uses the prefix cache, the cache
        is filled first, and its prefixes run as one more micro-batch at the end.
        """
        self.metrics = MetricSums(step["items"])
        model, prefixes = self.model, step.get("prefixes")
        last: list[Batch] = [{_PREFIXES: prefixes}] if prefixes else []
        with model.with_prefixes_cached(prefixes):
            model.engine.train()
            with model.kernels.applied():
                return self.accumulate([*self.source.micro_batches(step)[:count], *last], weight)

    def _can_retry_after(self, error: Exception) -> bool:
        """Return whether `error` is an out-of-memory error after which the step can run again in this process.

        A retry is safe only in a single process without DeepSpeed, where a forward or backward pass changes nothing but
        the gradients. Otherwise a failed pass leaves collectives and gradient buckets half done, so the ranks must
        restart.
        """
        job = self.model.job
        is_alone = job.world.size == 1 and not job.strategy.uses_deepspeed
        return self.shrink_micro_batches is not None and is_alone and is_out_of_memory(error)

    def _make_room(self) -> None:
        """After an out-of-memory error, free the gradients and cached memory, and switch to smaller micro-batches."""
        assert self.shrink_micro_batches
        self.discard_gradients()
        clear_device_cache(garbage_collection=True)
        self.shrink_micro_batches()
        self.source.replan()

    def _copy_buffers(self) -> list[tuple[Tensor, Tensor]]:
        """Return a (buffer, copy) pair for each of the model's buffers, to restore them after an fp16 overflow.

        A step that overflows runs again, so a batch norm's running statistics would otherwise count its batches twice.
        Copies are made only in fp16, and only for a model that is a plain `nn.Module`. In other cases the list is
        empty.
        """
        if self.loss_scale and not self.model.job.task.has_tokens:
            return [(buffer, buffer.clone()) for buffer in self.model.engine.buffers()]
        return []

    def _lower_loss_scale(self, scale: LossScale, loss: Tensor, step_number: int) -> None:
        """Halve the loss scale after an overflow. If a lower scale cannot help, raise an error on all ranks."""
        job = self.model.job
        remedy = "Lower --learning_rate, or train without --fp16"
        if job.world.maximum(not is_finite(loss)):
            cause = "its forward pass is not finite, which no loss scale changes"
        elif not scale.can_be_lowered:
            cause = f"its gradient is not finite even at the smallest loss scale, {scale.scale:g}"
            if scale.smallest != LossScale.smallest:
                remedy = f'Remove "min_loss_scale" from {job.settings.deepspeed}, or train without --fp16'
        else:
            scale.lower()
            return
        raise ToolkitError(f"Step {step_number} cannot run in fp16, whose largest number is 65,504: {cause}. {remedy}.")


class TorchRunner(StepRunner):
    """Runs steps in a single process or under DDP. Weights and gradients are fp32, and passes run under autocast."""

    def accumulate(self, batches: list[Batch], weight: float) -> Tensor:
        engine, total = self.model.engine, torch.zeros((), device=self.model.job.world.device)
        is_ddp = isinstance(engine, DistributedDataParallel)
        for number, batch in enumerate(batches, 1):
            with engine.no_sync() if is_ddp and number < len(batches) else nullcontext():
                loss = self.weighted_loss(engine, batch, weight)
                (loss * self.backward_scale).backward()
            total += loss.detach()
        return total

    def update(self, max_grad_norm: float, before_update: Callable[[], None]) -> Tensor:
        parameters = [parameter for parameter in self.model.engine.parameters() if parameter.grad is not None]
        if self.loss_scale and parameters:
            divide_in_place([parameter.grad for parameter in parameters], self.backward_scale)
        grad_norm = nn.utils.clip_grad_norm_(parameters, max_grad_norm or math.inf)
        if self.loss_scale and not is_finite(grad_norm):
            self.discard_gradients()
            return grad_norm
        # In a step without images, ZeRO updates the vision tower and the projector with zero gradients. Do the same.
        fill_missing_gradients(self._trained_vision_parameters)
        before_update()
        # The gradients stay for the callbacks' `on_optimizer_step`. The trainer drops them afterwards.
        self.model.state().outer.step()
        return grad_norm

    def discard_gradients(self) -> None:
        self.model.engine.zero_grad()

    @cached_property
    def _trained_vision_parameters(self) -> list[nn.Parameter]:
        if not self.model.job.source.processor:
            return []
        return [parameter for parameter in vision_parameters(base_model(self.model.network)) if parameter.requires_grad]


class ZeroRunner(StepRunner):
    """Runs steps under ZeRO, whose optimizer unscales and clips the gradient, and discards it if it is not finite."""

    def accumulate(self, batches: list[Batch], weight: float) -> Tensor:
        engine, total = self.model.engine, torch.zeros((), device=self.model.job.world.device)
        set_loss_scale(engine.optimizer, self.backward_scale)
        coalesces = self.model.job.coalesces and len(batches) > 1
        with coalescing(engine) if coalesces else nullcontext():
            for number, batch in enumerate(batches, 1):
                is_last = number == len(batches)
                engine.set_gradient_accumulation_boundary(is_last and not coalesces)
                with nullcontext() if is_last else gathering_once(engine):
                    loss = self.weighted_loss(engine, batch, weight)
                    engine.backward(loss)
                total += loss.detach()
        return total

    def update(self, max_grad_norm: float, before_update: Callable[[], None]) -> Tensor:
        # The engine clips by "gradient_clipping" in its own config.
        before_update()
        self.step_engine()
        return torch.as_tensor(self.model.engine.get_global_grad_norm())

    def step_engine(self) -> None:
        self.model.engine.set_gradient_accumulation_boundary(True)
        self.model.engine.step()

    def discard_gradients(self) -> None:
        discard_gradients(self.model.engine.optimizer)


@waiting()
def is_finite(value: Tensor) -> bool:
    """Return whether a scalar tensor is finite. On a GPU, this waits until the tensor has been computed."""
    return math.isfinite(value.item())
