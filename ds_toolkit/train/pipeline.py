"""The Trainer's pipeline sibling: steps run on DeepSpeed's pipeline engine. All else is shared."""

import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from functools import partial
from itertools import repeat
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from torch import Tensor, nn

from ds_toolkit.batching.steps import Batch
from ds_toolkit.checks.probe import Probe
from ds_toolkit.compat.deepspeed.mixed_precision import fill_missing_gradient
from ds_toolkit.compat.deepspeed.pipeline import (
    drop_spent_losses,
    mark_transfers_as_waiting,
    run_one_micro_batch_at_a_time,
    step_optimizer,
    sum_gradient_norm_once,
    without_update,
)
from ds_toolkit.compat.deepspeed.zero_update import set_loss_scale
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.parallel.relay import relay
from ds_toolkit.parallel.stage import Stage
from ds_toolkit.train.runner import StepRunner, ZeroRunner
from ds_toolkit.train.trainer import StepTrainer


class StagedModel(PipelineModule):
    """A pipeline of one layer per stage, of which this rank has its own."""

    def __init__(self, stage: Stage) -> None:
        layers = [stage if index == stage.index else nn.Identity() for index in range(len(stage.spans))]
        # It prints its layers.
        with redirect_stdout(io.StringIO()):
            super().__init__(layers, num_stages=len(layers), partition_method="uniform", dynamic_shape=True)
        mark_transfers_as_waiting()
        self.config = stage.model.config
        self.summed: list[tuple[nn.Parameter, Any]] = []
        grid = self.mpu()
        for parameter, holders in stage.shared:
            # Every rank takes part in making every group.
            for replica in range(grid.data_parallel_size):
                ranks = [grid.stage_to_global(stage_id=holder, data=replica) for holder in holders]
                group = dist.new_group(ranks)
                if parameter is not None and self.global_rank in ranks:
                    self.summed.append((parameter, group))
                    # Only one copy counts towards the gradient norm.
                    parameter.ds_pipe_replicated = self.global_rank != ranks[0]  # type: ignore[attr-defined]

    @property
    def stage(self) -> Stage:
        stage: Stage = self.forward_funcs[0]
        return stage

    def get_tied_weights_and_groups(self) -> list[tuple[nn.Parameter, Any]]:
        for parameter, _ in self.summed:
            # The engine passes over a weight without a gradient, while the other stages wait for it.
            fill_missing_gradient(parameter)
        return self.summed

    def activation_checkpointing_enable(self, **options: Any) -> None:
        model: Any = self.stage.model
        model.activation_checkpointing_enable(**options)


def _feed(engine: Any, batches: list[Batch], loss: Callable[[Batch], Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Queue the micro-batches for this stage.

    Every stage needs the tokens, for masks and positions, so they go round the engine, which gets blanks.
    """

    def run(batch: Batch) -> Tensor:
        drop_spent_losses(engine)
        return loss(batch)

    engine.module.stage.pending = (partial(run, batch) for batch in batches)
    return repeat((torch.zeros(1), torch.zeros(1)))


class PipelineRunner(ZeroRunner):
    """Steps whose passes are one `train_batch` of the pipeline engine."""

    def accumulate(self, batches: list[Batch], weight: float) -> Tensor:
        engine = self.engine
        set_loss_scale(engine.optimizer, self.backward_scale)
        engine.set_train_batch_size(len(batches) * engine.micro_batch_size * self.job.dims.data)
        # The engine averages over micro-batches, where the step wants their sum.
        weighted = partial(self.weighted_loss, engine.module.stage.model, weight=weight * len(batches))
        with without_update(engine, reports_loss=weight != 0):
            loss: Tensor = engine.train_batch(_feed(engine, batches, weighted))
        return loss

    def step_engine(self) -> None:
        step_optimizer(self.engine)


class PipelineTrainer(StepTrainer):
    """A `StepTrainer` that runs its micro-batches through DeepSpeed's pipeline engine."""

    model: StagedModel
    model_wrapped: Any

    @property
    def network(self) -> Any:
        return self.model.stage.model

    def runner_class(self) -> type[StepRunner]:
        return PipelineRunner

    def whole_network(self) -> AbstractContextManager[None]:
        return self.model.stage.outlined()

    def create_optimizer(self, model: Any = None) -> Any:
        optimizer = super().create_optimizer(model)
        if not all(self.job.world.gather(any(group["params"] for group in optimizer.param_groups))):
            raise UserError(
                "Some stage has nothing to train. Let --lora_target_modules name layers of every block, or use "
                "--strategy zero3."
            )
        return optimizer

    def start_without_training(self) -> None:
        self.verify_task()

    def verify_task(self) -> None:
        super().verify_task()
        if self.job.train is None:
            return
        sum_gradient_norm_once(self.model_wrapped.optimizer)
        if self.job.strategy.is_naive:
            run_one_micro_batch_at_a_time(self.model_wrapped)
        # Training passes on what the trace saw crossing, and the relay what the blocks return. The two must agree.
        shortest = int(self.job.train.sizes().sum(axis=1).argmin())
        batch = self.job.task.collate_plain(self.job.train.take([shortest]))

        def loss(batch: Batch) -> Tensor:
            return self.job.task.plain_loss(self.network, batch, training=False).total

        def relayed() -> Tensor:
            with self.inferring():
                return loss(batch)

        def staged() -> Tensor:
            total: Tensor = self.model_wrapped.eval_batch(_feed(self.model_wrapped, [batch], loss), num_micro_batches=1)
            return total.reshape(())

        expected, found = Probe(relayed, relayed()), Probe(staged)
        try:
            found.outputs()
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            raise UserError(
                f"This model fails when run in stages ({first_line(error)}). Use --strategy zero3."
            ) from error
        if not self.job.task.comparison.agree(found, expected):
            raise UserError(
                f"Run in stages, this model's loss is {found.outputs():.6g} instead of {expected.outputs():.6g}: more "
                "passes between its blocks than their arguments. Use --strategy zero3."
            )

    @contextmanager
    def forward_only(self) -> Iterator[None]:
        group = self.model.mpu().get_pipe_parallel_group()
        with (
            super().forward_only(),
            relay(self.model.stage, self.job.dims.pipeline_group, group, self.job.world.device),
        ):
            yield
