"""This rank among the others. A world of one answers the same calls without a process group."""

import socket
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ds_toolkit.errors import OtherRankError, ToolkitError, shared
from ds_toolkit.utils.out_of_memory import is_out_of_memory
from ds_toolkit.utils.waiting import waiting

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This rank's device and number, and exchanges with the other ranks."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # A gloo group for values on the host. Over NCCL each exchange would wait for all that the GPU has queued.
    host_group: Any = field(default=None, compare=False, repr=False)
    # The ranks that use this one's GPU, which is more than one only over gloo.
    ranks_on_gpu: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @waiting()
    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.host_group)
        return values

    @waiting()
    def maximum(self, value: int) -> int:
        """The largest of the ranks' values. Much cheaper than `gather`."""
        if self.size == 1:
            return value
        largest = torch.tensor([value], dtype=torch.int64, device="cpu")
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.host_group)
        return int(largest)

    def barrier(self) -> None:
        """Wait until every rank has called this. It does not wait for the device."""
        self.maximum(0)

    @waiting()
    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum a tensor over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def gather_or_raise(self, value: T, error: Exception | None) -> list[T]:
        """Every rank's value. If any rank has an error instead, all raise the first one."""
        sent = error
        if error is not None and not isinstance(error, ToolkitError):
            # An exception of other code may not survive pickling, and its traceback never does.
            sent = OtherRankError(f"Rank {self.rank} failed.\n\n{''.join(traceback.format_exception(error))}")
        outcomes = self.gather((value, sent))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                is_alike = isinstance(failure, OtherRankError) and isinstance(sent, OtherRankError)
                raise shared(error if error is not None and (rank == self.rank or is_alike) else failure)
        return [value for value, _ in outcomes]

    def on_every_rank(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If the work ends in a `ToolkitError` on any, all raise the first one."""
        try:
            result = work()
        except ToolkitError as error:
            return self.gather_or_raise(cast(T, None), error)
        return self.gather_or_raise(result, None)

    def on_main(self, work: Callable[[], T]) -> T:
        """Run on the first rank alone. The others wait, and share its result or its error."""
        try:
            result = work() if self.is_main else None
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return cast(T, self.gather_or_raise(None, error))
        return cast(T, self.gather_or_raise(result, None)[0])

    def on_main_at_length(self, work: Callable[[], T]) -> T:
        """Run as `on_main` does, for work that may take longer than the ranks wait for one that hangs."""
        pool = ThreadPoolExecutor(1)
        running = [pool.submit(work)] if self.is_main else []
        pool.shutdown(wait=False)
        while self.maximum(len(wait(running, timeout=0.5).not_done)):
            pass
        return self.on_main(lambda: running[0].result())

    def on_each_machine(self, work: Callable[[], T]) -> T:
        """Run as `on_main` does, on each machine's first rank: for work that fills a local disk."""
        host = socket.gethostname()
        outcomes = self.on_every_rank(lambda: (host, work()) if self.local_rank == 0 else None)
        # Launchers may deal ranks to machines in turn, and containers may share a name.
        return next(each[1] for each in reversed(outcomes[: self.rank + 1]) if each and each[0] == host)
