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
    """A micro-batch's loss and metrics, each summed over its items. The logs show their means."""

    total: Tensor
    metrics: Mapping[str, Tensor] = {}
    # For a metric that covers only some of the items: how many it covers.
    counts: Mapping[str, Tensor] = {}


class StepContext(NamedTuple):
    """What an objective may use before a step or an evaluation. All ranks must make the same calls."""

    world: World
    # The dataset's rows, and the indices of the rows that make up this step.
    rows: Rows
    indices: NDArray[np.int64]
    # Returns a context in which the whole model runs without gradients.
    forward_only: Callable[[], AbstractContextManager[None]]
    # Takes another table of rows, selects its rows at `indices`, and returns this rank's micro-batches of them.
    batches_of: Callable[[Rows], Iterable[Any]]


class Objective(ABC, Generic[B]):
    """A loss function on micro-batches of type `B`."""

    # The reference model's log-probabilities, if the loss needs them. The engine fills them in before training.
    references: ReferenceScores | None = None
    # How many forward passes over about a step's tokens come before each step. The planner counts them.
    extra_passes = 0

    @abstractmethod
    def loss(self, model: LoadedModel, engine: nn.Module, batch: B, *, training: bool) -> Loss:
        """Call the `engine` once, and return the loss summed over the batch's items."""

    def outputs(self, model: LoadedModel, engine: nn.Module, batch: B) -> Any:
        """Call the `engine` once, and return the model's outputs for the batch's rows, in order.

        They serve as predictions and as a reference model's scores, and the start-up checks compare them.
        """
        raise NotImplementedError

    def step_terms(self, model: LoadedModel, context: StepContext) -> Batch:
        """Return values that depend on all rows of a step or an evaluation. Each micro-batch gets them."""
        return {}

    def prepare_step(self, model: LoadedModel, batches: list[B], context: StepContext) -> list[B]:
        """Return this rank's micro-batches with the values from `step_terms` added, before the step runs them.

        A loss that depends on several rows of the step needs this.
        """
        terms = self.step_terms(model, context)
        return [with_terms(batch, terms) for batch in batches]

    def traced_terms(self, batch: B) -> Batch:
        """Return made-up values for what a real step adds to a batch, so that the planner can trace the loss."""
        return {}

    def scored_rows(self, rows: Rows) -> list[Rows]:
        """Return the tables that the model reads for these rows: the rows themselves, and any derived from them."""
        return [rows]

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """Return the metrics that are computed from the means of the loss's metrics."""
        return {}

    def facts(self) -> dict[str, str]:
        """Return lines for the overview that a run prints."""
        return {}
