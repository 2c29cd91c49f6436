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
    """Running sums of the metrics that a task returns with its loss.

    The sums stay on the GPU, so that adding to them never makes the CPU wait.
    """

    def __init__(self, items: int = 0, sums: Mapping[str, float] | None = None) -> None:
        """Start the sums at zero, or continue from sums that were saved earlier.

        `sums` maps each metric's name to its sum so far. `items` is the number of target tokens or rows that those sums
        cover. The `totals` method returns both values.
        """
        self.items = items
        self._earlier = dict(sums or {})
        self._local: dict[str, Tensor] = {}

    def merge(self, step: "MetricSums") -> None:
        """Add the sums and the count of another `MetricSums`, which covers one optimizer step, to this object's."""
        self.items += step.items
        self.add(step._local, {})

    def add(self, metrics: Mapping[str, Tensor], counts: Mapping[str, Tensor]) -> None:
        for name, value in {**metrics, **{_COUNT + name: count for name, count in counts.items()}}.items():
            self._local[name] = self._local.get(name, 0) + value.detach().double()

    def totals(self, job: Job) -> dict[str, Any]:
        """Sum each metric over the data-parallel replicas. All ranks call this together.

        The result has "sums", which maps each name to its sum, and "items", the number of target tokens or rows summed.
        """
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
    """Combine several results of `MetricSums.totals`, and return each metric's mean.

    A metric whose count is zero is left out.
    """
    sums, items = Counter[str](), sum(total["items"] for total in totals)
    for total in totals:
        sums.update(total["sums"])
    counts = {name: sums.get(_COUNT + name, items) for name in sums if not name.startswith(_COUNT)}
    means = {name: sums[name] / count for name, count in counts.items() if count}
    return means | task.objective.derived_metrics(means)
