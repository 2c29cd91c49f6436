"""Step a learning-rate scheduler, and restore it on a resume by replaying its steps."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

# Builds a learning-rate scheduler from an optimizer and the number of steps.
SchedulerFactory = Callable[[Any, int], Any]


class Schedule:
    """Steps a learning-rate scheduler and records those steps, so that a resumed run can replay them.

    Replaying is used instead of a state dict, because it works for any scheduler and any parameter groups.
    """

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.steps = scheduler, 0
        # torch warns if it has not seen the optimizer step before the scheduler does. It watches accelerate's wrapper,
        # which the runner bypasses, and a replay has no optimizer steps at all.
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before", UserWarning)
        # A scheduler that follows a metric is stepped with a score after each evaluation, and not after each optimizer
        # step.
        self.follows_metric = isinstance(scheduler, ReduceLROnPlateau | GreedyLR)
        # The scores that the scheduler was stepped with. None marks a resume after which scores were measured
        # differently.
        self.metrics: list[float | None] = []

    def after_step(self) -> None:
        if not self.follows_metric:
            self.scheduler.step()
            self.steps += 1

    def after_evaluation(self, metric: float | None) -> None:
        """Step a scheduler such as `ReduceLROnPlateau` with `metric`, the score of an evaluation.

        If `metric` is None, the scheduler is not stepped, but forgets its best score so far.
        """
        self.metrics.append(metric)
        if metric is None:
            self.scheduler.best = math.inf if self.scheduler.mode == "min" else -math.inf
        else:
            self.scheduler.step(metric)

    def record(self) -> dict[str, Any]:
        return {"steps": self.steps, "metrics": self.metrics}

    def replay(self, record: dict[str, Any]) -> None:
        for _ in range(record["steps"]):
            self.after_step()
        for metric in record["metrics"]:
            self.after_evaluation(metric)
