"""Average the metrics that a task returns with its loss, over the items (target tokens or rows) of all ranks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ds_toolkit.tasks.task import Task
from ds_toolkit.train.job import Job

# A metric may have its own denominator. That is summed too, under the metric's name with this prefix.
_COUNT = "count of "


class MetricSums:
    """Adds metrics up on the device, so that no step has to wait for them."""

    def __init__(self, items: int = 0, sums: Mapping[str, float] | None = None) -> None:
        """Start the sums at zero, or at the `items` and `sums` that an earlier call of `totals` returned."""
        self.items = items
        self._earlier = dict(sums or {})
        self._local: dict[str, Tensor] = {}

    def merge(self, step: "MetricSums") -> None:
        """Add one step's sums."""
        self.items += step.items
        self.add(step._local, {})

    def add(self, metrics: Mapping[str, Tensor], counts: Mapping[str, Tensor]) -> None:
        for name, value in {**metrics, **{_COUNT + name: count for name, count in counts.items()}}.items():
            self._local[name] = self._local.get(name, 0) + value.detach().double()

    def totals(self, job: Job) -> dict[str, Any]:
        """Return the number of items and each metric's sum over the replicas. All ranks call this together."""
        local = {name: value.item() for name, value in self._local.items()}
        # In a pipeline, only the last stage may have a metric. The ranks of a replica that have it agree on its value.
        by_replica: dict[int, dict[str, float]] = {}
        for replica, sums in job.world.gather((job.dims.replica, local)):
            by_replica.setdefault(replica, {}).update(sums)
        total: Counter[str] = Counter()
        for sums in (self._earlier, *by_replica.values()):
            total.update(sums)
        return {"items": self.items, "sums": dict(total)}

    def means(self, job: Job) -> dict[str, float]:
        return means_of([self.totals(job)], job.task)


def means_of(totals: Sequence[Mapping[str, Any]], task: Task) -> dict[str, float]:
    """Return each metric's mean over these results of `MetricSums.totals`. A metric with no items is left out."""
    sums, items = Counter[str](), sum(total["items"] for total in totals)
    for total in totals:
        sums.update(total["sums"])
    counts = {name: sums.get(_COUNT + name, items) for name in sums if not name.startswith(_COUNT)}
    means = {name: sums[name] / count for name, count in counts.items() if count}
    return means | task.objective.derived_metrics(means)
