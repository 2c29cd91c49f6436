"""Time every collective, including those that DDP starts from C++, without slowing other operators.

torch has no hook for collectives, so this module registers its own kernels with the dispatcher.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DispatchKey, _dispatch_keyset_full_after
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_leaves

# For each collective, the traffic that a rank sends in a ring of n ranks, as a multiple of (n - 1) / n of the message.
_ROUNDS = dict.fromkeys(("allreduce_", "allreduce_coalesced_"), 2) | dict.fromkeys(
    (
        *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
        *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
        *("broadcast_", "reduce_", "gather_", "scatter_", "alltoall_", "alltoall_base_", "barrier"),
    ),
    1,
)
_POINT_TO_POINT = ("send", "recv_")
_is_reduce_scatter = ContextVar("is_reduce_scatter", default=False)


@contextmanager
def counted_as_reduce_scatter() -> Iterator[None]:
    """Count an all-reduce inside the `with` block as the reduce-scatter that it carries out.

    gloo's own reduce-scatter is an all-reduce too. Both are counted as the traffic that a ring would need, as on GPUs.
    """
    token = _is_reduce_scatter.set(True)
    try:
        yield
    finally:
        _is_reduce_scatter.reset(token)


@dataclass(frozen=True)
class Exchange:
    """One rank's measurement of one collective, send or receive: the bytes that it sent, and the time that it took.

    `channel` is a string that lists the ranks that took part. These ranks all record the operations of a channel in the
    same order.
    """

    channel: str
    sent_bytes: int
    seconds: float


@contextmanager
def blocking_collectives(synchronise: Callable[[], None], record: Callable[[Exchange], None]) -> Iterator[None]:
    """Inside the `with` block, wait for each collective to finish, and pass its duration and size to `record`."""
    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name in (*_ROUNDS, *_POINT_TO_POINT):
            # Every call passes the BackendSelect dispatch key before it reaches gloo or NCCL.
            library.impl(name, partial(_run, name, synchronise, record), "BackendSelect", with_keyset=True)
        yield


def _run(
    name: str, synchronise: Callable[[], None], record: Callable[[Exchange], None], keys: Any, *values: Any
) -> Any:
    operator = getattr(torch.ops.c10d, name).default
    group_index = [argument.name for argument in operator._schema.arguments].index("process_group")
    group = dist.ProcessGroup.unbox(values[group_index])
    synchronise()
    started = time.perf_counter()
    result = operator.redispatch(keys & _dispatch_keyset_full_after(DispatchKey.BackendSelect), *values)
    tensors = [tree_leaves(value) for value in values[:group_index]]
    if all(tensor.is_cpu for tensor in tree_leaves(tensors)):
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        if name in _POINT_TO_POINT:
            # Return a work object that is already finished, because gloo would wait for a second message if the caller
            # waited on the real one again.
            result = _finished_work()
    synchronise()
    seconds = time.perf_counter() - started

    members = dist.get_process_group_ranks(group)
    message = max(sum(tensor.nbytes for tensor in argument) for argument in tensors)
    if name in _POINT_TO_POINT:
        ends = sorted((group.rank(), values[group_index + 1]))
        record(Exchange(f"{members} {ends}", message if name == "send" else 0, seconds))
    elif group.size() > 1:
        rounds = 1 if _is_reduce_scatter.get() else _ROUNDS[name]
        record(Exchange(str(members), rounds * message * (group.size() - 1) // group.size(), seconds))
    return result


def _finished_work() -> Any:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result([])
    return _create_work_from_future(future).boxed()
