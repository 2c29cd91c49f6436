"""Dynamic loss scaling for fp16. The scale is the same under every strategy and on any number of ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ds_toolkit.utils.notices import notify

_FIRST, _LARGEST = 2.0**16, 2.0**24
# A regression on large targets needs a scale below 1. This is fp16's smallest normal number.
_SMALLEST = 2.0**-14
# An overflow repeats one step and skips no rows, so trying a higher scale every 100 steps costs at most 1%.
_WINDOW = 100


@dataclass
class LossScale:
    """The factor on a step's mean loss that keeps small gradients from vanishing in fp16.

    It halves when a gradient overflows, and doubles after `window` steps without an overflow.
    """

    scale: float = _FIRST
    smallest: float = _SMALLEST
    largest: float = _LARGEST
    window: int = _WINDOW
    # Steps since the scale last changed.
    good_steps: int = 0
    # The number of repeated steps: in the whole run, and up to the last log line.
    repeats: int = 0
    logged_repeats: int = 0

    @classmethod
    def from_config(cls, block: Mapping[str, Any]) -> "LossScale":
        """Read the "fp16" block of a DeepSpeed config. A fixed "loss_scale" is both the start and the maximum."""
        if block.get("hysteresis", 1) != 1 or block.get("consecutive_hysteresis"):
            notify('"fp16.hysteresis" has no effect: a step that overflows runs again at half the scale.')
        fixed = float(block.get("loss_scale") or 0)
        first = fixed or (2.0 ** float(block["initial_scale_power"]) if "initial_scale_power" in block else _FIRST)
        smallest = float(block.get("min_loss_scale") or _SMALLEST)
        return cls(first, smallest, fixed or max(first, _LARGEST), int(block.get("loss_scale_window") or _WINDOW))

    def raise_if_due(self) -> None:
        if self.good_steps >= self.window:
            self.scale, self.good_steps = min(2 * self.scale, self.largest), 0

    @property
    def can_be_lowered(self) -> bool:
        return self.scale > self.smallest

    def lower(self) -> None:
        self.scale, self.good_steps = max(self.scale / 2, self.smallest), 0
        self.repeats += 1

    def take_log(self) -> dict[str, float]:
        """Return the entries for a log line: the last step's scale, and the repeats since the previous line."""
        repeats, self.logged_repeats = self.repeats - self.logged_repeats, self.repeats
        return {"loss_scale": self.scale, "repeats": repeats}

    def record(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("scale", "good_steps", "repeats", "logged_repeats")}

    def restore(self, record: Mapping[str, float]) -> None:
        self.scale, self.good_steps = float(record["scale"]), int(record["good_steps"])
        self.repeats, self.logged_repeats = int(record.get("repeats", 0)), int(record.get("logged_repeats", 0))
