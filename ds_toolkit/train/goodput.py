"""Account for a run's time over all its launches. Goodput is the share that went to steps of the final model."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback

from ds_toolkit.checkpoints.launches import Launch
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.train.step.meter import Meter

_PARTS = ("training", "start_up", "evaluation", "saving", "other")


class Goodput(TrainerCallback):
    """Adds up seconds by their purpose. A checkpoint carries the sums to the next launch.

    So the time between a launch's last checkpoint and the next launch's start is in no sum, and counts as lost.
    """

    def __init__(self, meter: Meter) -> None:
        self._meter, self._launches = meter, list[Launch]()
        # The seconds of this launch, and those that the earlier ones had at the checkpoint.
        self._own: dict[str, float] = dict.fromkeys(_PARTS, 0.0)
        self._earlier: dict[str, float] = {}

    def begin(self, launches: list[Launch], resumed: Checkpoint | None) -> None:
        """Start counting. The last of `launches` is the current one."""
        self._launches, stored = launches, (resumed and resumed.state.get("time")) or {}
        # The checkpoint may be from another folder, or from a run that had already finished.
        if len(launches) > 1 and stored.get("first_launch") == launches[0].started:
            self._earlier = stored["seconds"]

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._own[part] += time.monotonic() - started

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._launches and not self._own["start_up"]:
            self._own["start_up"] = self._unaccounted()

    def _unaccounted(self) -> float:
        return max(0.0, time.time() - self._launches[-1].started - sum(self._own.values()) - self._meter.total.seconds)

    def record(self) -> dict[str, Any] | None:
        """Return what a checkpoint stores, or None if the run has no list of launches."""
        if not self._launches:
            return None
        own = self._own | {"training": self._meter.total.seconds, "other": self._unaccounted()}
        seconds = {part: own[part] + self._earlier.get(part, 0.0) for part in _PARTS}
        return {"first_launch": self._launches[0].started, "seconds": seconds}

    def report(self) -> dict[str, Any] | None:
        """Return the entry "goodput" of run.json."""
        if not (record := self.record()):
            return None
        gap = self._launches[-1].started - self._launches[0].started - sum(self._earlier.values())
        # The launches may have run on machines whose clocks differ a little.
        seconds = record["seconds"] | {"lost": max(0.0, gap)}
        share = seconds["training"] / sum(seconds.values())
        return {"share": share, "launches": len(self._launches), "seconds": seconds}
