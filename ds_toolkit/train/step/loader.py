"""A dataloader whose items are whole optimizer steps. It builds each step's batches while the previous step trains."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch
from torch.utils.data import DataLoader

from ds_toolkit.batching.steps import Step, StepOrder


class StepLoader(DataLoader[Step]):
    """A dataloader in which one item holds all micro-batches of one optimizer step.

    If there are no worker processes, a background thread builds the next item while the current step trains.
    `ahead_for` is the device for which that thread pins memory. Pass None to build items without the thread.
    """

    sampler: StepOrder

    def __init__(self, *arguments: Any, ahead_for: torch.device | None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.ahead_for = ahead_for

    def __iter__(self) -> Any:
        steps = super().__iter__()
        return steps if self.num_workers or self.ahead_for is None else _one_ahead(steps, self.ahead_for)


def _one_ahead(steps: Iterator[Step], device: torch.device) -> Iterator[Step]:
    # A new thread starts on the first GPU, and pinning would leave a CUDA context there.
    choose_gpu = (lambda: torch.cuda.set_device(device)) if device.type == "cuda" else None
    with ThreadPoolExecutor(1, "ds_toolkit-loader", choose_gpu) as thread:
        coming, must_wait = thread.submit(next, steps, None), device.type == "cpu"
        while (step := coming.result()) is not None:
            coming = thread.submit(next, steps, None)
            if must_wait:
                # Before its first step, a CPU rank lists all Python objects to count its tensors. Let the thread finish
                # first, since CPython fails to resize a half-built tuple that is on such a list.
                wait([coming])
                must_wait = False
            yield step
