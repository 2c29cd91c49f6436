"""The learning rate's schedule, in terms that every engine shares."""

import math
import warnings
from typing import Any


class Schedule:
    """Notes how a scheduler is stepped. Stepping a new one alike restores it, whatever its kind and its groups."""

    def __init__(self, scheduler: Any) -> None:
        self.steps = 0
        # Those that go by a metric are stepped with it, after each evaluation. None starts another kind of score.
        self.metrics: list[float | None] = []
        self._scheduler = getattr(scheduler, "scheduler", scheduler)
        self._step, scheduler.step = scheduler.step, self.step

    def step(self, *metric: float) -> None:
        self._step(*metric)
        self.metrics += metric
        self.steps += not metric

    def record(self) -> dict[str, Any]:
        return {"steps": self.steps, "metrics": self.metrics}

    def replay(self, record: dict[str, Any]) -> None:
        # torch warns of a scheduler that steps before its optimizer has.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            for _ in range(record["steps"]):
                self.step()
            for metric in record["metrics"]:
                if metric is None:
                    self._scheduler.best = math.inf if self._scheduler.mode == "min" else -math.inf
                    self.metrics.append(None)
                else:
                    self.step(metric)
