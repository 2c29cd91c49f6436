"""Dynamic loss scaling for fp16. The scale is the same under every strategy and on any number of ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ds_toolkit.utils.notices import notify


@dataclass
class LossScale:
    """The factor by which the loss is multiplied in fp16, so that small gradients do not underflow.

    The factor halves when a gradient overflows, and doubles after `window` steps without an overflow.
    """

    scale: float = 2.0**16
    # A regression on large targets needs a scale below 1. This is fp16's smallest normal number.
    smallest: float = 2.0**-14
    largest: float = 2.0**24
    # An overflow repeats one step and skips no rows, so trying a higher scale every 100 steps costs at most 1%.
    window: int = 100
    # Steps since the scale last changed.
    good_steps: int = 0
    # The number of repeated steps: in the whole run, and up to the last log line.
    repeats: int = 0
    logged_repeats: int = 0

    @classmethod
    def from_config(cls, block: Mapping[str, Any]) -> "LossScale":
        """Build a loss scale from the "fp16" block of a DeepSpeed config.

        If the block sets a fixed "loss_scale", that value is both the initial and the largest scale.
        """
        if block.get("hysteresis", 1) != 1 or block.get("consecutive_hysteresis"):
            notify('"fp16.hysteresis" has no effect: a step that overflows runs again at half the scale.')
        fixed = float(block.get("loss_scale") or 0)
        first = fixed or (2.0 ** float(block["initial_scale_power"]) if "initial_scale_power" in block else cls.scale)
        smallest = float(block.get("min_loss_scale") or cls.smallest)
        return cls(first, smallest, fixed or max(first, cls.largest), int(block.get("loss_scale_window") or cls.window))

    def double_if_due(self) -> None:
        if self.good_steps >= self.window:
            self.scale, self.good_steps = min(2 * self.scale, self.largest), 0

    @property
    def can_be_lowered(self) -> bool:
        return self.scale > self.smallest

    def lower(self) -> None:
        self.scale, self.good_steps = max(self.scale / 2, self.smallest), 0
        self.repeats += 1

    def take_log(self) -> dict[str, float]:
        """Return the log entries "loss_scale" and "repeats".

        "repeats" is the number of times that a step was run again after an overflow, since the previous call.
        """
        repeats, self.logged_repeats = self.repeats - self.logged_repeats, self.repeats
        return {"loss_scale": self.scale, "repeats": repeats}

    def record(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("scale", "good_steps", "repeats", "logged_repeats")}

    def restore(self, record: Mapping[str, float]) -> None:
        self.scale, self.good_steps = float(record["scale"]), int(record["good_steps"])
        self.repeats, self.logged_repeats = int(record.get("repeats", 0)), int(record.get("logged_repeats", 0))
