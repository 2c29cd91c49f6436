"""The peak of live tensor bytes on a CPU, which has no counter for it."""

import gc
import weakref
from collections.abc import Container, Iterable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    """Bytes by storage, so that views and tied weights count once. A key is good while its storage lives."""
    return {id(storage): storage.nbytes() for storage in (tensor.untyped_storage() for tensor in tensors)}


class TensorLedger(TorchDispatchMode):
    """While entered, notes each storage that an operator returns, and later its release. That slows every operator."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Ids come round again, so the entries name a storage by the index of its own first entry.
        self._live: dict[int, int] = {}
        self._entries: list[tuple[int, int]] = []
        self._first_counted = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let compiled code run under a ledger.

        Otherwise `torch.compile` would run eagerly for as long as a ledger is open.
        """
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for value in result if isinstance(result, tuple | list) else (result,):
            self._note(value)
        return result

    def _note(self, value: Any) -> None:
        # By type, because `isinstance` would wake lazy modules.
        if type(value) not in (Tensor, torch.nn.Parameter) or not value.is_cpu or value.layout != torch.strided:
            return
        storage = value.untyped_storage()
        if id(storage) not in self._live:
            serial = self._live[id(storage)] = len(self._entries)
            self._entries.append((serial, storage.nbytes()))
            weakref.finalize(storage, self._release, id(storage), storage.nbytes()).atexit = False

    def _release(self, key: int, size: int) -> None:
        self._entries.append((self._live.pop(key), -size))

    def restart_peak(self) -> None:
        """Take in the tensors made while no one watched, and count the peak from now."""
        gc.collect()
        for value in gc.get_objects():
            self._note(value)
        self._first_counted = max(0, len(self._entries) - 1)

    def peak_bytes(self, without: Container[int]) -> int:
        """The peak so far. `without` holds keys from `storages`, of storages that never count."""
        left_out = {serial for key, serial in list(self._live.items()) if key in without}
        totals = list(accumulate(0 if serial in left_out else size for serial, size in self._entries))
        return max(totals[self._first_counted :], default=0)
