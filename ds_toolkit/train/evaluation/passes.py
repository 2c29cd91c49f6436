"""Build micro-batches for forward passes without gradients. The ranks divide the rows, and no row is repeated."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.batching.batches import Batch
from ds_toolkit.batching.steps import StepBuilder
from ds_toolkit.data.rows import Rows
from ds_toolkit.train.job import Job

# Yields the positions of a loop, and shows its progress under the given description.
Tracker = Callable[[range, str], Iterable[int]]
# If rows share prefixes, this many batches are scheduled together, so that more rows can share one.
_BATCHES_SHARING = 8


class ForwardBatches:
    """Builds this rank's micro-batches of some rows, within the token budget of training or of evaluation."""

    def __init__(
        self, job: Job, rows: Rows, training: bool, collate: Callable[[list[Any]], Batch] | None = None
    ) -> None:
        budget = job.most_tokens(rows, training=True) if training else job.evaluation_budget(rows)
        self.rows, self.layout = rows, job.layout(budget, training=False)
        self.builder = StepBuilder(rows, collate or job.collate, lambda: self.layout, job.dims.replica)
        usual = job.settings.per_device_eval_batch_size * job.dims.data
        self.stride = job.step_order().global_batch_size if training else usual

    def of(self, indices: NDArray[np.int64]) -> list[Batch]:
        return self.builder[indices]["micro_batches"]

    def through(self, indices: NDArray[np.int64], track: Tracker, description: str) -> Iterator[Batch]:
        """Yield the micro-batches of any number of rows, building only a few at a time."""
        # Rows with a common prefix tend to be neighbours in the file, so sorting by length would separate them.
        order, stride = indices, _BATCHES_SHARING * self.stride
        if not self.layout.shares:
            order, stride = indices[np.argsort(-self.rows.sizes()[indices].sum(axis=1), kind="stable")], self.stride
        for start in track(range(0, len(order), stride), description):
            yield from self.of(order[start : start + stride])
