"""Seeing every collective, DDP's from C++ too, at no cost to other operators. torch has no hook for that."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DispatchKey, _dispatch_keyset_full_after
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_leaves

# How often a ring passes (n - 1) / n of the message through each of its n ranks.
_ROUNDS = dict.fromkeys(("allreduce_", "allreduce_coalesced_"), 2) | dict.fromkeys(
    (
        *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
        *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
        *("broadcast_", "reduce_", "gather_", "scatter_", "alltoall_", "alltoall_base_", "barrier"),
    ),
    1,
)
_BETWEEN_TWO = ("send", "recv_")


@dataclass(frozen=True)
class Exchange:
    """One rank's part in a collective. The ranks in a channel see its exchanges in the same order."""

    channel: str
    sent_bytes: int
    seconds: float


@contextmanager
def blocking_collectives(synchronise: Callable[[], None], note: Callable[[Exchange], None]) -> Iterator[None]:
    """Run each collective to its end before the program continues, and note it."""
    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name in (*_ROUNDS, *_BETWEEN_TWO):
            # Every call passes this key on its way to a backend.
            library.impl(name, partial(_run, name, synchronise, note), "BackendSelect", with_keyset=True)
        yield


def _run(name: str, synchronise: Callable[[], None], note: Callable[[Exchange], None], keys: Any, *values: Any) -> Any:
    operator = getattr(torch.ops.c10d, name).default
    at = next(at for at, argument in enumerate(operator._schema.arguments) if argument.name == "process_group")
    group = dist.ProcessGroup.unbox(values[at])
    synchronise()
    started = time.perf_counter()
    result = operator.redispatch(keys & _dispatch_keyset_full_after(DispatchKey.BackendSelect), *values)
    tensors = [tree_leaves(value) for value in values[:at]]
    if all(tensor.is_cpu for tensor in tree_leaves(tensors)):
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        if name in _BETWEEN_TWO:
            # gloo would take the caller's own `wait` for another message.
            result = _finished_work()
    synchronise()
    seconds = time.perf_counter() - started

    message = max(sum(tensor.nbytes for tensor in argument) for argument in tensors)
    if name in _BETWEEN_TWO:
        ends = sorted((group.rank(), values[at + 1]))
        note(Exchange(f"{_members(group)} {ends}", message if name == "send" else 0, seconds))
    elif group.size() > 1:
        note(Exchange(_members(group), _ROUNDS[name] * message * (group.size() - 1) // group.size(), seconds))
    return result


def _members(group: Any) -> str:
    return str(dist.get_process_group_ranks(group))


def _finished_work() -> Any:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result([])
    return _create_work_from_future(future).boxed()
