"""The timing of an arm's epochs, the same for every tool."""

import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from peers import operators
from peers.arms import Arm
from peers.workloads import SIDES, Row, Workload

from ds_toolkit.distributed.world import World
from ds_toolkit.utils import hardware

WARM_UP_TOKENS = 16


def _ends(row: Row) -> Row:
    ends = {key: row[key][-WARM_UP_TOKENS:] for key in row.keys() & {"input_ids", "labels", "prompt_ids", *SIDES}}
    ends |= {"source_size": len(ends["input_ids"])} if "source_size" in row else {}
    return {key: value for key, value in row.items() if key != "shared"} | ends


class Epochs(transformers.TrainerCallback):
    """The first epoch warms up, perhaps on the ends of the rows. The second is timed, until the slower rank is done."""

    def __init__(self, world: World, arm: Arm, workload: Workload) -> None:
        self.shortens = not (workload.warms_up_in_full or "compile" in arm.options)
        # A reference that is computed beforehand counts towards the timed epoch.
        self.warm_up_seconds = self.reference_seconds = 0.0
        self.world, self.begun, self.started, self.seconds = world, 0, 0.0, 0.0
        # The mean loss of the last epoch's steps, by which arms show that they did the same work.
        self.loss: float | None = None
        self.profiler = torch.profiler.profile() if "profile" in arm.options else None

    def _now(self) -> float:
        hardware.synchronise([self.world.device])
        self.world.barrier()
        return time.perf_counter()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self.profiler and self.begun:
            self.profiler.start()
        if not self.begun and self.world.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self.warm_up_seconds = self.seconds
        self.begun, self.started = self.begun + 1, self._now()

    def on_epoch_end(self, _args: Any, _state: Any, control: Any, **_: Any) -> None:
        self.seconds = self._now() - self.started
        if self.profiler and self.begun > 1:
            self.profiler.stop()
        control.should_log = True

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        self.loss = logs.get("loss", self.loss)

    def shortening(self, collate: Callable[..., Any], short: Callable[[Row], Row] = _ends) -> Callable[..., Any]:
        """Wrap a collator, whose first argument is the rows, so that it shortens them in the warm-up epoch."""

        def collate_short(rows: list[Row], *others: Any) -> Any:
            return collate(list(map(short, rows)) if self.begun == 1 and self.shortens else rows, *others)

        return collate_short

    def figures(self, tokens: int) -> dict[str, Any]:
        return {
            "tokens_per_second": tokens / (self.seconds + self.reference_seconds),
            "timed_loss": self.loss,
            "reference_seconds": self.reference_seconds,
            "warm_up_seconds": self.warm_up_seconds,
            "peak_bytes": max(self.world.gather(hardware.process_peak_bytes(self.world.device))),
            "shares": self.profiler and operators.shares(self.profiler, self.seconds),
            "kernels": self.profiler and operators.kernels(self.profiler, self.seconds),
        }
