"""Turn the row indices of each optimizer step into this rank's micro-batches, which a `StepRunner` then trains on.

`StepSource` reads rows that exist before training. A subclass can generate rows during training, as for GRPO.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import TrainerState

from ds_toolkit.batching.batches import Batch
from ds_toolkit.batching.steps import Position, Step, StepBuilder
from ds_toolkit.data.rows import Rows
from ds_toolkit.tasks.parts.objective import StepContext
from ds_toolkit.train import verification
from ds_toolkit.train.engine.rank_model import RankModel
from ds_toolkit.train.evaluation.evaluator import Evaluator, ForwardBatches
from ds_toolkit.train.evaluation.metric_sums import MetricSums
from ds_toolkit.train.job import Job
from ds_toolkit.train.step.loader import StepLoader
from ds_toolkit.train.step.stopping import Stopping


def seed_step(job: Job, steps_done: int) -> None:
    """Seed torch from the run's seed, the step's number and the rank, so that a checkpoint needs no random state."""
    # Ranks get different dropout masks, except for the tensor-parallel ranks of one layer, whose masks must be equal.
    stream = job.world.rank // job.dims.tensor
    torch.manual_seed(int(np.random.SeedSequence([job.settings.seed, steps_done, stream]).generate_state(1)[0]))


class LoadedStep(NamedTuple):
    """A dataloader's item, with the number of epochs that are done after it, and whether it is its epoch's last."""

    step: Step
    epochs: float
    ends_epoch: bool


# Makes a dataloader from a dataset of steps, and the row indices of each step.
LoaderFactory = Callable[[Any, Iterable[NDArray[np.int64]]], StepLoader]


class StepSource:
    """Provides the micro-batches of each optimizer step from the job's training rows, and runs evaluations.

    In each step, `StepRunner` calls `next_step` to get the batches, and calls `advance` after updating the weights.
    """

    def __init__(self, model: RankModel) -> None:
        self.model, self.stopping = model, Stopping(model.job.world)
        # The place in the data of the next step's first row.
        self.position = Position()

    def loader_dataset(self) -> Any:
        """Return the dataset for the dataloader. Indexing it with a step's row indices builds the step's batches.

        This also resets `position`, the current place in the training data, to where the job starts.
        """
        self.position = self.model.job.step_order().start
        self.replan()
        self._loader_builder = self.builder
        return self.builder

    def replan(self) -> None:
        """Read the job's micro-batch size again, and use it for all steps that are built from now on."""
        job = self.model.job
        budget = job.token_budget(job.rows)
        self.builder: Any = StepBuilder(job.rows, job.collate, lambda: job.layout(budget), job.dims.replica)
        self._forward_batches: ForwardBatches | None = None

    def begin(self) -> None:
        """A hook for subclasses that need the model's initial weights. It runs before any checkpoint is loaded."""

    def end(self) -> None:
        """A hook for subclasses. It runs after the last step."""

    def steps_of_epoch(self, loader: StepLoader, epochs_done: int, loader_for: LoaderFactory) -> Iterator[LoadedStep]:
        """Yield the steps that are left of an epoch, after the `epochs_done` that this `train` call has finished."""
        order = loader.sampler
        order.epoch = order.start.epoch + epochs_done
        skipped = 0 if epochs_done else len(order) - order.steps_from(order.start)
        for number, step in enumerate(self.stopping.sharing_loader_errors(loader), skipped + 1):
            yield LoadedStep(step, order.epoch + number / len(order), number == len(order))

    def next_step(self, loaded: Step, state: TrainerState) -> Step:
        """Return the step to train on, given the dataloader's item `loaded`.

        After an out-of-memory error this is called again, and rebuilds the step with smaller micro-batches.
        """
        if self.builder is self._loader_builder:
            return loaded
        # The micro-batch size has shrunk, and the dataloader still builds steps with the first size.
        rebuilt: Step = self.builder[np.array(loaded["indices"])]
        return rebuilt

    def micro_batches(self, step: Step) -> list[Batch]:
        """Return the step's micro-batches, ready for the loss function.

        Some losses need a value that is computed from the whole step, such as KTO's baseline. Such values are added to
        the micro-batches here.
        """
        job, indices = self.model.job, np.array(step["indices"])

        def batches_of(rows: Rows) -> list[Batch]:
            if self._forward_batches is None or self._forward_batches.rows is not rows:
                self._forward_batches = ForwardBatches(job, rows, training=True)
            return self._forward_batches.of(indices)

        context = StepContext(job.world, job.rows, indices, self.model.forward_only, batches_of, step["items"])
        return job.task.objective.prepare_step(job.loaded, step["micro_batches"], context)

    def advance(self, step: Step, metrics: MetricSums) -> None:
        """Move the position in the data past a finished step. A subclass may also add to the step's `metrics`."""
        self.position = self.model.job.step_order().after(self.position, step["rows"])

    def take_log(self, seconds: float) -> dict[str, float]:
        """Return extra values for the next log line. The base class has none.

        `seconds` is the time that the steps since the previous log line took.
        """
        return {}

    def record(self) -> dict[str, Any]:
        """Return the position in the training data, as a dict for a checkpoint to store."""
        position = self.position._asdict()
        if not self.position.repeat:
            del position["repeat"]
        return {"position": position}

    def verify_lengths(self, *splits: Rows | None) -> None:
        """Test that the enabled optimisations, such as packing, are still exact at the lengths of these rows.

        Lengths that have already been tested are skipped.
        """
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
        """Put the model in inference mode for the `with` block, to run an evaluation.

        Where possible, an error on one rank is raised on all ranks.
        """
        with (
            self.model.during("evaluation"),
            self.model.inferring(),
            self.stopping.sharing_errors(rounds_have_collectives),
        ):
            yield
