"""Measure the peak memory of live CPU tensors. torch has such a counter only for GPUs."""

import gc
import threading
import weakref
from collections.abc import Container, Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    """Return the size in bytes of each distinct storage behind `tensors`, so that views and tied weights count once.

    Each key is a storage's `id`, which is valid only while the storage is alive.
    """
    return {id(storage): storage.nbytes() for storage in (tensor.untyped_storage() for tensor in tensors)}


class TensorLedger(TorchDispatchMode):
    """A dispatch mode that measures the peak memory of CPU tensors. It slows every operator.

    The mode adds a storage's size to a running total when an operator first returns the storage. It subtracts the size
    when the storage is freed.

    gloo copies the input of a reduce-scatter, and this mode first sees that copy when gloo takes a view of it. A gloo
    thread may free the copy much later, if it has to wait for a core. The copy then counts as freed at once, so that
    the peak does not depend on the threads' timing.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Python reuses ids, so a storage is identified by a serial number: the index of its first entry. `_live` maps
        # ids to serial numbers, and each entry is a serial number with a change in bytes.
        self._live: dict[int, int] = {}
        self._entries: list[Sequence[int]] = []
        self._first_counted = 0
        # For each live storage that was first seen through a view, by id: the thread that saw it, and an entry of no
        # bytes from that moment, which an early release fills in.
        self._seen_as_view: dict[int, tuple[int, list[int]]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let compiled code run. Otherwise `torch.compile` would run eagerly while a `TensorLedger` is active."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for value in result if isinstance(result, tuple | list) else (result,):
            self._note(value, getattr(func, "is_view", False))
        return result

    def _note(self, value: Any, is_view: bool = False) -> None:
        # Compare the exact type, because `isinstance` would make lazy modules import themselves.
        if type(value) not in (Tensor, torch.nn.Parameter) or not value.is_cpu or value.layout != torch.strided:
            return
        # While `torch.compile` traces an in-place operator, it wraps fake tensors in tensors of the plain type.
        if torch._is_functional_tensor(value):
            return
        storage = value.untyped_storage()
        if id(storage) not in self._live:
            serial = self._live[id(storage)] = len(self._entries)
            self._entries.append((serial, storage.nbytes()))
            if is_view:
                self._entries.append(reserved := [serial, 0])
                self._seen_as_view[id(storage)] = (threading.get_ident(), reserved)
            weakref.finalize(storage, self._release, id(storage), storage.nbytes()).atexit = False

    def _release(self, key: int, size: int) -> None:
        serial, this_thread = self._live.pop(key), threading.get_ident()
        thread, reserved = self._seen_as_view.pop(key, (this_thread, []))
        if thread != this_thread:
            reserved[1] = -size
        else:
            self._entries.append((serial, -size))

    def restart_peak(self) -> None:
        """Start measuring the peak memory anew from now.

        Live tensors that were created while this dispatch mode was inactive are counted too.
        """
        gc.collect()
        for value in gc.get_objects():
            self._note(value)
        self._first_counted = max(0, len(self._entries) - 1)

    def peak_bytes(self, without: Container[int]) -> int:
        """Return the peak memory of CPU tensors since `restart_peak`.

        To leave some storages out of the count, pass their `id`s as the argument `without`.
        """
        left_out = {serial for key, serial in list(self._live.items()) if key in without}
        totals = list(accumulate(0 if serial in left_out else size for serial, size in self._entries))
        return max(totals[self._first_counted :], default=0)
