"""Describe a rank and run collectives on Python values. With one rank, the same calls work without a process group."""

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
    """This process's rank and device, with the collectives that ranks use to share results and errors."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # A gloo group for CPU values. Over NCCL, each collective would wait for all the work queued on the GPU.
    host_group: Any = field(default=None, compare=False, repr=False)
    # The number of ranks that use this rank's GPU. It can exceed 1 only with the gloo backend.
    ranks_on_gpu: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @waiting()
    def gather(self, value: T) -> list[T]:
        """All-gather a picklable value: return every rank's value on every rank, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.host_group)
        return values

    @waiting()
    def maximum(self, value: int) -> int:
        """Return the largest of the ranks' values. This is much cheaper than `gather`."""
        if self.size == 1:
            return value
        largest = torch.tensor([value], dtype=torch.int64, device="cpu")
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.host_group)
        return int(largest)

    def barrier(self) -> None:
        """Wait until every rank has called this. This does not wait for work queued on the GPU."""
        self.maximum(0)

    @waiting()
    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum a tensor over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def gather_or_raise(self, value: T, error: Exception | None) -> list[T]:
        """All-gather `value`, unless some rank passes an `error`. In that case every rank raises an error.

        If several ranks pass an error, the error of the lowest rank is raised.
        """
        sent = error
        if error is not None and not isinstance(error, ToolkitError):
            # Another library's exception may not survive pickling, and a traceback never does, so send it as text.
            sent = OtherRankError(f"Rank {self.rank} failed.\n\n{''.join(traceback.format_exception(error))}")
        outcomes = self.gather((value, sent))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                both_unexpected = isinstance(failure, OtherRankError) and isinstance(sent, OtherRankError)
                raise shared(error if error is not None and (rank == self.rank or both_unexpected) else failure)
        return [value for value, _ in outcomes]

    def on_every_rank(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and all-gather the results. A `ToolkitError` on any rank is raised on all ranks."""
        try:
            result = work()
        except ToolkitError as error:
            return self.gather_or_raise(cast(T, None), error)
        return self.gather_or_raise(result, None)

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the other ranks wait. All ranks return its result or raise its error."""
        try:
            result = work() if self.is_main else None
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return cast(T, self.gather_or_raise(None, error))
        return cast(T, self.gather_or_raise(result, None)[0])

    def on_main_without_timeout(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the other ranks wait, however long it takes. All ranks return its result.

        The ranks keep running a small collective meanwhile, so that the wait is not mistaken for a hang.
        """
        pool = ThreadPoolExecutor(1)
        running = [pool.submit(work)] if self.is_main else []
        pool.shutdown(wait=False)
        while self.maximum(len(wait(running, timeout=0.5).not_done)):
            pass
        return self.on_main(lambda: running[0].result())

    def on_each_machine(self, work: Callable[[], T]) -> T:
        """Run `work` once on each machine, on local rank 0, and return the result to all ranks of that machine.

        Use this for work on a machine's local disk.
        """
        host = socket.gethostname()
        outcomes = self.on_every_rank(lambda: (host, work()) if self.local_rank == 0 else None)
        # Take the nearest earlier rank with this host name. Neither rank order nor host name is enough alone, because
        # launchers may assign ranks to machines round-robin, and containers may share a host name.
        return next(result for machine, result in filter(None, reversed(outcomes[: self.rank + 1])) if machine == host)
