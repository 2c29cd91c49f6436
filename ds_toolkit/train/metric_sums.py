"""The named metrics of a task's loss, averaged over the items of all ranks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ds_toolkit.tasks.task import Task
from ds_toolkit.train.job import Job

# Put before the name of a metric that has a count of its own, for that count.
_COUNT = "count of "


class MetricSums:
    """Adds metrics up on the device, so that no step has to wait for them."""

    def __init__(self, items: int = 0, sums: Mapping[str, float] | None = None) -> None:
        """Start from nothing, or from what `totals` returned."""
        self.items = items
        self._earlier = dict(sums or {})
        self._own: dict[str, Tensor] = {}

    def merge(self, step: "MetricSums") -> None:
        """Add one step's sums."""
        self.items += step.items
        self.add(step._own, {})

    def add(self, metrics: Mapping[str, Tensor], counts: Mapping[str, Tensor]) -> None:
        for name, value in {**metrics, **{_COUNT + name: count for name, count in counts.items()}}.items():
            self._own[name] = self._own.get(name, 0) + value.detach().double()

    def totals(self, job: Job) -> dict[str, Any]:
        """The count of items and each metric's sum over the replicas. All ranks call this together."""
        own = {name: value.item() for name, value in self._own.items()}
        # Only the stage with the head need have a metric. Ranks of a replica that have it have the same value.
        by_replica: dict[int, dict[str, float]] = {}
        for replica, sums in job.world.gather((job.dims.replica, own)):
            by_replica.setdefault(replica, {}).update(sums)
        total: Counter[str] = Counter()
        for sums in (self._earlier, *by_replica.values()):
            total.update(sums)
        return {"items": self.items, "sums": dict(total)}

    def means(self, job: Job) -> dict[str, float]:
        return means_of([self.totals(job)], job.task)


def means_of(totals: Sequence[Mapping[str, Any]], task: Task) -> dict[str, float]:
    """Each metric's mean over all these `MetricSums.totals`. One that no item counts for is left out."""
    sums, items = Counter[str](), sum(each["items"] for each in totals)
    for each in totals:
        sums.update(each["sums"])
    counts = {name: sums.get(_COUNT + name, items) for name in sums if not name.startswith(_COUNT)}
    means = {name: sums[name] / count for name, count in counts.items() if count}
    return means | task.derived_metrics(means)
