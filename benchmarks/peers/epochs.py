"""The timing of an arm's epochs, the same for every tool."""

import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from peers import operators
from peers.arms import Arm
from peers.tensor_peak import TensorPeak
from peers.workloads import SIDES, Row, Workload

from ds_toolkit.distributed.world import World
from ds_toolkit.utils import hardware

WARM_UP_TOKENS = 16
# The epochs, by number.
_WARM_UP, _TIMED, _COUNTED = 1, 2, 3


def _ends(row: Row) -> Row:
    ends = {key: row[key][-WARM_UP_TOKENS:] for key in row.keys() & {"input_ids", "labels", "prompt_ids", *SIDES}}
    ends |= {"source_size": len(ends["input_ids"])} if "source_size" in row else {}
    return {key: value for key, value in row.items() if key not in ("shared", "cached")} | ends


class Epochs(transformers.TrainerCallback):
    """The first epoch warms up, perhaps on the ends of the rows. The second is timed, until the slower rank is done.

    On a CPU, a third epoch measures the peak of tensors, if `counts_tensors` is set. Create this callback right before
    training starts.
    """

    def __init__(self, world: World, arm: Arm, workload: Workload, counts_tensors: bool) -> None:
        self.shortens = not (workload.warms_up_in_full or ("compile" in arm.options and arm.tool != "toolkit"))
        self.tensors = TensorPeak(world.device) if counts_tensors else None
        self.peak_bytes = 0
        if self.tensors:
            self.tensors.watch_set_up()
        # A reference that is computed beforehand counts towards the timed epoch.
        self.warm_up_seconds = self.reference_seconds = 0.0
        self.world, self.begun, self.started, self.seconds = world, 0, 0.0, 0.0
        # The mean loss of the timed epoch's steps, by which arms show that they did the same work.
        self.loss: float | None = None
        self.profiler = torch.profiler.profile() if "profile" in arm.options else None

    def _now(self) -> float:
        hardware.synchronise([self.world.device])
        self.world.barrier()
        return time.perf_counter()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.begun += 1
        if self.begun == _WARM_UP and self.world.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        if self.begun == _TIMED and self.profiler:
            self.profiler.start()
        if self.begun == _COUNTED:
            self.tensors.start()
        self.started = self._now()

    def on_epoch_end(self, _args: Any, _state: Any, control: Any, **_: Any) -> None:
        seconds, control.should_log = self._now() - self.started, True
        if self.begun == _WARM_UP:
            self.warm_up_seconds = seconds
            if self.tensors:
                self.tensors.pause()
            return
        if self.begun == _TIMED:
            self.seconds, self.peak_bytes = seconds, hardware.process_peak_bytes(self.world.device)
            if self.profiler:
                self.profiler.stop()
        if self.begun == _COUNTED or not (self.tensors and self.tensors.needs_own_steps):
            control.should_training_stop = True
            if self.tensors:
                self.tensors.stop()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if self.begun == _TIMED:
            self.loss = logs.get("loss", self.loss)

    def shortening(self, collate: Callable[..., Any], short: Callable[[Row], Row] = _ends) -> Callable[..., Any]:
        """Wrap a collator, whose first argument is the rows, so that it shortens them in the warm-up epoch."""

        def collate_short(rows: list[Row], *others: Any) -> Any:
            return collate(list(map(short, rows)) if self.begun == _WARM_UP and self.shortens else rows, *others)

        return collate_short

    def figures(self, tokens: int) -> dict[str, Any]:
        return {
            "tokens_per_second": tokens / (self.seconds + self.reference_seconds),
            "timed_loss": self.loss,
            "reference_seconds": self.reference_seconds,
            "warm_up_seconds": self.warm_up_seconds,
            "peak_bytes": max(self.world.gather(self.peak_bytes)),
            "tensor_peak_bytes": self.tensors and max(self.world.gather(self.tensors.bytes)),
            "shares": self.profiler and operators.shares(self.profiler, self.seconds),
            "kernels": self.profiler and operators.kernels(self.profiler, self.seconds),
        }
