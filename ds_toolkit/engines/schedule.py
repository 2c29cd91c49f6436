"""The learning rate's schedule and fp16's loss scale, in terms that every engine shares."""

import warnings
from typing import Any


class Schedule:
    """Notes how a scheduler is stepped. Stepping a new one alike restores it, whatever its kind and its groups."""

    def __init__(self, scheduler: Any) -> None:
        self.steps = 0
        # Those that go by a metric are stepped with it, after each evaluation.
        self.metrics: list[float] = []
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
                self.step(metric)


def loss_scale_of(scaler: Any) -> dict[str, float] | None:
    """The loss scaler's state, for a checkpoint. `scaler` is torch's or DeepSpeed's, or None."""
    if getattr(scaler, "dynamic", False):
        good_steps = scaler.cur_iter - scaler.last_overflow_iter - 1
        return {"scale": scaler.cur_scale, "good_steps": good_steps, "hysteresis": scaler.cur_hysteresis}
    if hasattr(scaler, "get_scale") and scaler.is_enabled():
        return {"scale": scaler.get_scale(), "good_steps": scaler.state_dict()["_growth_tracker"]}
    return None


def restore_loss_scale(scaler: Any, record: dict[str, float] | None) -> None:
    if record and getattr(scaler, "dynamic", False):
        scaler.cur_scale, scaler.cur_hysteresis = record["scale"], record.get("hysteresis", scaler.cur_hysteresis)
        scaler.last_overflow_iter = scaler.cur_iter - int(record["good_steps"]) - 1
    elif record and hasattr(scaler, "get_scale") and scaler.is_enabled():
        # torch grows the scale only when its count meets the interval exactly.
        good_steps = int(record["good_steps"]) % scaler.get_growth_interval()
        scaler.load_state_dict(scaler.state_dict() | {"scale": record["scale"], "_growth_tracker": good_steps})
