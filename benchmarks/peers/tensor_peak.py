"""The peak of an arm's tensors, which is what a GPU would hold, measured in the same way for every tool."""

from typing import Any

import torch

from ds_toolkit.compat.torch.compiler import show_allocations
from ds_toolkit.compat.torch.tensor_memory import TensorLedger

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class _Ledger(TensorLedger):
    """Counts CPU tensors. If told to, it fills matrix products with zeros, which takes less time and equal memory."""

    skips_products = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.skips_products and func in _PRODUCTS:
            func, args, kwargs = args[-1].new_zeros, (len(args[-2]), args[-1].shape[1]), None
        return super().__torch_dispatch__(func, types, args, kwargs)


class TensorPeak:
    """On a CPU, counting tensors slows every operator, so it gets steps of its own after the timed ones."""

    def __init__(self, device: torch.device) -> None:
        self._ledger = _Ledger() if device.type == "cpu" else None
        self.bytes: int | None = None

    @property
    def needs_own_steps(self) -> bool:
        return self._ledger is not None

    def watch_set_up(self) -> None:
        """Call this before training starts, because DDP allocates buffers that cannot be found afterwards."""
        if self._ledger:
            show_allocations()
            self._ledger.__enter__()

    def pause(self) -> None:
        if self._ledger:
            self._ledger.__exit__(None, None, None)

    def start(self) -> None:
        self._ledger.restart_peak()
        self._ledger.skips_products = True
        self._ledger.__enter__()

    def stop(self) -> None:
        self.pause()
        self.bytes = self._ledger.peak_bytes(without=()) if self._ledger else torch.cuda.max_memory_allocated()
