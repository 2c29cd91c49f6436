"""This rank among the others. A world of one answers the same calls without a process group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ds_toolkit.errors import ToolkitError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """Run on the first rank alone. The others wait, and share its result or its error."""
        return self._delegate(work, worker=0)

    def on_each_machine(self, work: Callable[[], T]) -> T:
        """As `on_main`, on each machine's first rank: for work that fills a local disk."""
        return self._delegate(work, worker=self.rank - self.local_rank)

    def _delegate(self, work: Callable[[], T], worker: int) -> T:
        outcome: Any = None
        if self.rank == worker:
            try:
                outcome = work()
            except ToolkitError as error:
                outcome = error
        outcomes = self.gather(outcome)
        for failure in outcomes:
            if isinstance(failure, ToolkitError):
                raise failure
        result: T = outcomes[worker]
        return result
