"""Rows as micro-batches for passes without gradients, spread over the ranks with each row exactly once."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.batching.steps import Batch, StepBuilder
from ds_toolkit.data.rows import Rows
from ds_toolkit.train.job import Job

# Shows how far a named loop has come.
Tracker = Callable[[range, str], Iterable[int]]
_BATCHES_SHARING = 8


class ForwardBatches:
    """This rank's micro-batches of some rows, no larger than those of training or of evaluation."""

    def __init__(
        self, job: Job, rows: Rows, training: bool, collate: Callable[[list[Any]], Batch] | None = None
    ) -> None:
        budget = job.most_tokens(rows, training=True) if training else job.evaluation_budget(rows)
        self.rows, self.layout = rows, job.layout(budget, training=False)
        self.builder = StepBuilder(rows, collate or job.task.collate, lambda: self.layout, job.dims.replica)
        usual = job.settings.per_device_eval_batch_size * job.dims.data
        self.stride = job.step_order().global_batch_size if training else usual

    def of(self, indices: NDArray[np.int64]) -> list[Batch]:
        return self.builder[indices]["micro_batches"]

    def through(self, indices: NDArray[np.int64], track: Tracker, description: str) -> Iterator[Batch]:
        """The batches of any number of rows, built a few at a time."""
        # Rows with a common prefix tend to be neighbours in the file.
        order, stride = indices, _BATCHES_SHARING * self.stride
        if not self.layout.shares:
            order, stride = indices[np.argsort(-self.rows.sizes()[indices].sum(axis=1), kind="stable")], self.stride
        for start in track(range(0, len(order), stride), description):
            yield from self.of(order[start : start + stride])
