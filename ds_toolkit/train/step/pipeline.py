"""Run steps on DeepSpeed's pipeline engine, with one stage of the model on each rank."""

from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from itertools import repeat
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from torch import Tensor, nn

from ds_toolkit.batching.batches import Batch
from ds_toolkit.checks.comparison import Probe
from ds_toolkit.compat.deepspeed.mixed_precision import fill_missing_gradients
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
from ds_toolkit.parallel.stage import Stage
from ds_toolkit.train.step.runner import ZeroRunner
from ds_toolkit.train.verification import probe_runner


class StagedModel(PipelineModule):
    """Wraps one pipeline stage of a model as the `PipelineModule` that DeepSpeed's pipeline engine requires.

    The module has one layer for each stage. This rank's layer is its `Stage`, and the other layers are `nn.Identity`.
    """

    def __init__(self, stage: Stage) -> None:
        layers = [stage if index == stage.index else nn.Identity() for index in range(len(stage.spans))]
        # Discard the list of layers that `PipelineModule` prints.
        with redirect_stdout(None):
            super().__init__(layers, num_stages=len(layers), partition_method="uniform", dynamic_shape=True)
        mark_transfers_as_waiting()
        self.config = stage.model.config
        # Each weight that several stages hold, with the process group over which its gradient is summed.
        self.summed: list[tuple[nn.Parameter, Any]] = []
        grid = self.mpu()
        for parameter, holders in stage.shared:
            # Every rank must call `new_group` for every group, even for those that it is not in.
            for replica in range(grid.data_parallel_size):
                ranks = [grid.stage_to_global(stage_id=holder, data=replica) for holder in holders]
                group = dist.new_group(ranks)
                if parameter is not None and self.global_rank in ranks:
                    self.summed.append((parameter, group))
                    # Only one copy counts towards the gradient norm.
                    parameter.ds_pipe_replicated = self.global_rank != ranks[0]  # type: ignore[attr-defined]

    @property
    def stage(self) -> Any:
        return self.forward_funcs[0]

    def get_tied_weights_and_groups(self) -> list[tuple[nn.Parameter, Any]]:
        # The engine would skip the all-reduce of a weight without a gradient, and the other stages would hang.
        fill_missing_gradients(parameter for parameter, _ in self.summed)
        return self.summed

    def activation_checkpointing_enable(self, **options: Any) -> None:
        self.stage.model.activation_checkpointing_enable(**options)


class PipelineRunner(ZeroRunner):
    """Runs all of a step's forward and backward passes in one `train_batch` call of the pipeline engine."""

    def accumulate(self, batches: list[Batch], weight: float) -> Tensor:
        engine = self.model.engine
        set_loss_scale(engine.optimizer, self.backward_scale)
        engine.set_train_batch_size(len(batches) * engine.micro_batch_size * self.model.job.dims.data)
        # The engine averages the micro-batches' losses, and the step needs their sum.
        weighted = partial(self.weighted_loss, self.model.network, weight=weight * len(batches))
        with without_update(engine, reports_loss=weight != 0):
            loss: Tensor = engine.train_batch(_feed(engine, batches, weighted))
        return loss

    def step_engine(self) -> None:
        step_optimizer(self.model.engine)

    def verify(self) -> None:
        """Run the start-up checks, patch the pipeline engine, and check that the engine computes the right loss.

        The engine sends only some tensors from one stage to the next, and those were chosen by tracing the model. To
        detect a tensor that tracing missed, the loss of one row is computed twice. One computation uses the engine. The
        other uses the evaluation code, in which each stage broadcasts its whole output. The two losses must agree.
        """
        super().verify()
        job, engine = self.model.job, self.model.engine
        if job.train is None:
            return
        sum_gradient_norm_once(engine.optimizer)
        if job.strategy.is_naive:
            run_one_micro_batch_at_a_time(engine)
        shortest = int(job.train.sizes().sum(axis=1).argmin())
        runner = probe_runner(job)
        batch, loss = runner.collate(job.train.take([shortest])), runner.loss

        @self.model.inferring()
        def relayed() -> Tensor:
            return loss(batch)

        expected = Probe(relayed, relayed())
        found = Probe(lambda: engine.eval_batch(_feed(engine, [batch], loss), num_micro_batches=1).reshape(()))
        try:
            found.outputs()
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            raise UserError(
                f"This model fails when run in stages ({first_line(error)}). Use --strategy zero3."
            ) from error
        if not runner.comparison.agree(found, expected):
            raise UserError(
                f"Run in stages, this model's loss is {found.outputs():.6g} instead of {expected.outputs():.6g}: more "
                "passes between its blocks than their arguments. Use --strategy zero3."
            )


def _feed(engine: Any, batches: list[Batch], loss: Callable[[Batch], Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Give the micro-batches directly to this rank's stage, and return an iterator of dummy data for the engine.

    The engine's data loading is bypassed because it feeds only the first and the last stage, whereas every stage needs
    the tokens to compute masks and positions.
    """

    def run(batch: Batch) -> Tensor:
        drop_spent_losses(engine)
        return loss(batch)

    engine.module.stage.pending = (partial(run, batch) for batch in batches)
    return repeat((torch.zeros(1), torch.zeros(1)))
