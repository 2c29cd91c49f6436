"""The dataloader whose items are steps, each built while the one before it trains."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch
from torch.utils.data import DataLoader

from ds_toolkit.batching.steps import Step, StepOrder


class StepLoader(DataLoader[Step]):
    """A dataloader of steps.

    Without worker processes, a thread builds and pins the next step for `ahead_for`, the device that it is for.
    """

    sampler: StepOrder

    def __init__(self, *arguments: Any, ahead_for: torch.device | None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.ahead_for = ahead_for

    def set_epoch(self, epoch: int) -> None:
        self.sampler.epoch = epoch

    def __iter__(self) -> Any:
        steps = super().__iter__()
        return steps if self.num_workers or self.ahead_for is None else _one_ahead(steps, self.ahead_for)


def _one_ahead(steps: Iterator[Step], device: torch.device) -> Iterator[Step]:
    # A new thread starts on the first GPU, and pinning would leave a CUDA context there.
    choose_gpu = (lambda: torch.cuda.set_device(device)) if device.type == "cuda" else None
    with ThreadPoolExecutor(1, "ds_toolkit-loader", choose_gpu) as thread:
        coming, must_rest = thread.submit(next, steps, None), device.type == "cpu"
        while (step := coming.result()) is not None:
            coming = thread.submit(next, steps, None)
            if must_rest:
                # Before its first step a CPU rank lists all objects to count its tensors. A tuple that this thread was
                # still building could then not be resized.
                must_rest = not wait([coming]).done
            yield step
