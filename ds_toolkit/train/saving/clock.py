"""Decide when --save_minutes asks for a checkpoint."""

import time
from collections.abc import Callable

from ds_toolkit.config.settings import Settings

_USUAL_MINUTES = 30


def minutes_between_saves(settings: Settings) -> float:
    """Return the most minutes of work that a crash may cost, or 0 if the run does not save by the clock."""
    if settings.save_minutes is not None:
        return settings.save_minutes
    is_resumable = settings.value("save_strategy") != "no" and not settings.value("save_only_model")
    return _USUAL_MINUTES if is_resumable else 0


class SaveClock:
    """Asks for a save early enough that it is complete before the previous one is `minutes` old."""

    def __init__(self, minutes: float, now: Callable[[], float] = time.monotonic) -> None:
        self.minutes, self._now = minutes, now
        self._saved_at = self._asked_at = now()
        self._save_seconds = 0.0

    def save_started(self) -> None:
        self._saved_at = self._asked_at = self._now()

    def save_ended(self) -> None:
        self._save_seconds = self._now() - self._saved_at

    def is_due(self) -> bool:
        """Call this after each step. The next step and the next save are assumed to take as long as the last ones."""
        now = self._now()
        step_seconds, self._asked_at = now - self._asked_at, now
        # If a save takes more than half of the interval, training would do little else.
        margin = step_seconds + min(self._save_seconds, 30 * self.minutes)
        return bool(self.minutes) and now + margin - self._saved_at > 60 * self.minutes
