"""The step source, which turns the row indices of each step into this rank's micro-batches for the `StepRunner`.

`StepSource` serves rows that exist before training. A subclass can make its rows during training, as GRPO's does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import TrainerState

from ds_toolkit.batching.batches import Batch
from ds_toolkit.batching.steps import Position, Step, StepBuilder
from ds_toolkit.data.rows import Rows
from ds_toolkit.tasks.parts.objective import StepContext
from ds_toolkit.train import verification
from ds_toolkit.train.engine.rank_model import RankModel
from ds_toolkit.train.evaluation.evaluator import Evaluator
from ds_toolkit.train.evaluation.metric_sums import MetricSums
from ds_toolkit.train.evaluation.passes import ForwardBatches
from ds_toolkit.train.job import Job
from ds_toolkit.train.step.stopping import Stopping


def seed_step(job: Job, steps_done: int) -> None:
    """Seed torch from the step's number, so that a checkpoint needs no random state."""
    # Ranks get different dropout masks, except for the tensor-parallel ranks of one layer, whose masks must be equal.
    stream = job.world.rank // job.dims.tensor
    torch.manual_seed(int(np.random.SeedSequence([job.settings.seed, steps_done, stream]).generate_state(1)[0]))


class StepSource:
    """Serves the job's training rows one step at a time, and evaluates on stored rows.

    In each step, the runner calls `next_step` and, once the weights are updated, `advance`.
    """

    def __init__(self, model: RankModel) -> None:
        self.model, self.stopping = model, Stopping(model.job.world)
        # The place in the data of the next step's first row.
        self.position = Position()

    def loader_dataset(self) -> Any:
        """Start at the job's first step, and return the dataset that the dataloader indexes with a step's rows."""
        self.position = self.model.job.step_order().start
        self.replan()
        self._loader_builder = self.builder
        return self.builder

    def replan(self) -> None:
        """Build later steps with the micro-batch size that the job has now."""
        job = self.model.job
        budget = job.token_budget(job.rows)
        self.builder: Any = StepBuilder(job.rows, job.collate, lambda: job.layout(budget), job.dims.replica)
        self._forward_batches: ForwardBatches | None = None

    def begin(self) -> None:
        """Prepare for training, before a checkpoint replaces the model's starting weights."""

    def next_step(self, loaded: Step, state: TrainerState) -> Step:
        """Return the step to train on, given the dataloader's item. After an out-of-memory error it is called again."""
        if self.builder is self._loader_builder:
            return loaded
        # The micro-batch size has shrunk, and the dataloader still builds steps with the first size.
        rebuilt: Step = self.builder[np.array(loaded["indices"])]
        return rebuilt

    def micro_batches(self, step: Step) -> list[Batch]:
        """Return the step's micro-batches, after the task has computed any loss terms that span the whole step."""
        job, indices = self.model.job, np.array(step["indices"])

        def batches_of(rows: Rows) -> list[Batch]:
            if self._forward_batches is None or self._forward_batches.rows is not rows:
                self._forward_batches = ForwardBatches(job, rows, training=True)
            return self._forward_batches.of(indices)

        context = StepContext(job.world, job.rows, indices, self.model.forward_only, batches_of)
        return job.task.objective.prepare_step(job.loaded, step["micro_batches"], context)

    def advance(self, step: Step, metrics: MetricSums) -> None:
        """Move past a step that has updated the weights. A subclass may add to the step's metrics."""
        self.position = self.model.job.step_order().after(self.position, step["rows"])

    def take_log(self, seconds: float) -> dict[str, float]:
        """Return this source's entries for a log line, whose steps took `seconds` in all."""
        return {}

    def record(self) -> dict[str, Any]:
        """Return this source's entries for a checkpoint's state."""
        position = self.position._asdict()
        if not self.position.repeat:
            del position["repeat"]
        return {"position": position}

    def verify_lengths(self, *splits: Rows | None) -> None:
        """Check the model at the sequence lengths of these rows. Lengths that have passed are not checked again."""
        with self.model.inferring():
            verification.verify_lengths(self.model.job, [rows for rows in splits if rows is not None])

    def assess(
        self, evaluator: Evaluator, rows: Rows, generate: bool, state: TrainerState
    ) -> tuple[dict[str, float], list[Any]]:
        """Return the scores and the predictions for validation or test rows."""
        with self._evaluating(rounds_have_collectives=self.model.job.ranks_share_passes):
            verification.verify_lengths(self.model.job, [rows])
            return evaluator.assess(self.model.network, rows, generate)

    @contextmanager
    def _evaluating(self, rounds_have_collectives: bool) -> Iterator[None]:
        """Run an evaluation's forward passes. Where possible, an error on one rank is raised on all ranks."""
        sharing_errors = self.stopping.sharing_errors(rounds_have_collectives)
        with self.model.during("evaluation"), self.model.inferring(), sharing_errors:
            yield
