"""Defines the objective: the part of a task that turns a micro-batch into a summed loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from ds_toolkit.batching.batches import B, Batch, with_terms
from ds_toolkit.data.rows import Rows
from ds_toolkit.distributed.world import World
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.reference_scores import ReferenceScores


class Loss(NamedTuple):
    """A micro-batch's loss and metrics, each summed over the batch's items (target tokens or rows, by task).

    The trainer divides these sums by the step's number of items, so the logs show means.
    """

    total: Tensor
    metrics: Mapping[str, Tensor] = {}
    # For a metric that covers only some of the items: how many it covers.
    counts: Mapping[str, Tensor] = {}


class StepContext(NamedTuple):
    """Gives a task's loss access to all rows of an optimizer step or an evaluation, before the micro-batches run.

    `forward_only` and `batches_of` may run collectives, so all ranks must call them in the same order.
    """

    world: World
    # The dataset's rows, and the indices of the rows that make up this step.
    rows: Rows
    indices: NDArray[np.int64]
    # Returns a context in which the whole model runs without gradients.
    forward_only: Callable[[], AbstractContextManager[None]]
    # Takes another table of rows, selects its rows at `indices`, and returns this rank's micro-batches of them.
    batches_of: Callable[[Rows], Iterable[Any]]
    # In training: the number by which the step's summed loss is divided.
    items: int = 1


class Objective(ABC, Generic[B]):
    """The base class of a task's loss function. `B` is the type of the micro-batches that it takes."""

    # The reference model's log-probabilities, if the loss needs them. The engine fills them in before training.
    references: ReferenceScores | None = None
    # How many forward passes over about a step's tokens come before each step. The planner counts them.
    extra_passes = 0
    # Whether the loss needs the model's outputs only at the positions that predict a row's labels. The tokens before
    # those may then be missing from a micro-batch, because they are in the prefix cache.
    allows_prefix_cache = False

    @abstractmethod
    def loss(self, model: LoadedModel, engine: nn.Module, batch: B, *, training: bool) -> Loss:
        """Call the model once through `engine`, and return the loss summed over the batch's target tokens or rows."""

    def outputs(self, model: LoadedModel, engine: nn.Module, batch: B) -> Any:
        """Call the model once through `engine`, and return its outputs for the batch's rows, in order.

        These outputs are used as predictions and as a reference model's scores. The start-up checks also compare them.
        """
        raise NotImplementedError

    def step_terms(self, model: LoadedModel, context: StepContext) -> Batch:
        """Return extra batch entries that depend on all rows of a step or an evaluation, such as KTO's baseline.

        `prepare_step` adds these entries to every micro-batch.
        """
        return {}

    def prepare_step(self, model: LoadedModel, batches: list[B], context: StepContext) -> list[B]:
        """Return this rank's micro-batches, ready for `loss`. This is called before a step runs any of them.

        By default it adds the entries from `step_terms`. Override it if each micro-batch needs different entries.
        """
        terms = self.step_terms(model, context)
        return [with_terms(batch, terms) for batch in batches]

    def traced_terms(self, batch: B) -> Batch:
        """Return dummy values for the entries that a real step adds to a batch before it computes the loss.

        An example is the teacher's hidden states in distillation. The planner needs dummy values, because it measures
        the loss's memory on a made-up batch, without running a real step.
        """
        return {}

    def scored_rows(self, rows: Rows) -> list[Rows]:
        """Return all datasets that the model must run on to compute the loss on `rows`.

        Usually that is only `rows`. KTO adds a second dataset, in which each prompt has another row's answer.
        """
        return [rows]

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """Return further metrics, computed from `means`, which holds the mean of each metric that `loss` returns."""
        return {}

    def facts(self) -> dict[str, str]:
        """Return the loss's entries in the summary that is printed before training, as a map from label to text."""
        return {}
