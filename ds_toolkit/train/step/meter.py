"""Measure the tokens, time and memory of training steps. The time excludes evaluation and saving."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl

from ds_toolkit.batching.steps import Step
from ds_toolkit.compat.torch.compiler import graphs_compiled
from ds_toolkit.compat.torch.tensor_memory import TensorLedger
from ds_toolkit.train.engine.state import RankState
from ds_toolkit.utils import hardware

# The first step allocates the optimizer's state, so the second is the first to need all memory. Both steps are slow:
# caches are cold, and on a CPU a `TensorLedger` watches every operator to count its memory.
WARM_UP_STEPS = 2


@dataclass
class Tally:
    """The number of steps, micro-batches, tokens and seconds, each summed over a range of training steps."""

    steps: int = 0
    micro_batches: int = 0
    tokens: int = 0
    computed_tokens: int = 0
    seconds: float = 0.0
    shared_tokens: int = 0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


class Meter(TrainerCallback):
    """Measures the tokens, time and memory of training steps."""

    # The step that has just run. `Progress.add` sets it before `on_step_end`.
    step: Step

    def __init__(self, devices: list[torch.device], state: Callable[[], RankState], memory_limit: int | None) -> None:
        self.devices, self.state, self.memory_limit = devices, state, memory_limit
        self._gpus = [device for device in devices if device.type == "cuda"]
        self.total, self.warm, self.unlogged = Tally(), Tally(), Tally()
        self._clock = time.perf_counter()
        self._ledger = TensorLedger() if devices[0].type == "cpu" else None
        self._watch = ExitStack()
        self._cpu_peak = 0
        # The number of graphs that `torch.compile` made in each step, for the steps in which it made any.
        self.graphs_compiled: dict[int, int] = {}
        self._graphs_before = graphs_compiled()

    @property
    def steady(self) -> Tally:
        """The counts and time of the steps after warm-up, or of all steps if the run is still warming up."""
        return self.warm if self.warm.steps else self.total

    def restart_clock(self, *_: Any, **__: Any) -> None:
        self._clock = time.perf_counter()

    @contextmanager
    def watching_set_up(self) -> Iterator[None]:
        """On a CPU rank, track tensor allocations from the start of the `with` block until training begins.

        Tracking must start before the DeepSpeed or DDP engine is built, because an engine allocates buffers in C++ that
        cannot be found afterwards.
        """
        with self._watch:
            self._open_ledger()
            yield

    @contextmanager
    def within_limit(self) -> Iterator[None]:
        """On a CPU rank, raise an out-of-memory error if the `with` block exceeds --memory_limit, as a GPU would."""
        if self._ledger is None or not self.memory_limit:
            yield
            return
        self._ledger.restart_peak()
        with self._ledger:
            yield
        self._close_ledger()

    def _open_ledger(self) -> None:
        if self._ledger is not None:
            self._watch.enter_context(self._ledger)

    def _close_ledger(self) -> None:
        self._watch.close()
        if self._ledger is not None:
            self._cpu_peak = self._ledger.peak_bytes(without=self.state().offloaded())
            if self.memory_limit and self._cpu_peak > self.memory_limit:
                raise torch.OutOfMemoryError(f"tensors took {self._cpu_peak} bytes of {self.memory_limit}")

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._watch.close()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self.total.steps == 0:
            for gpu in self._gpus:
                torch.cuda.reset_peak_memory_stats(gpu)
            if self._ledger is not None:
                self._ledger.restart_peak()
            self.restart_clock()
        if self.total.steps < WARM_UP_STEPS:
            self._open_ledger()

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        is_warm = self.total.steps >= WARM_UP_STEPS
        pauses = control.should_log or control.should_evaluate or control.should_save or control.should_training_stop
        if not is_warm or pauses:
            hardware.synchronise(self.devices)
        seconds = time.perf_counter() - self._clock
        for tally in (self.total, self.unlogged, self.warm) if is_warm else (self.total, self.unlogged):
            tally.steps += 1
            tally.micro_batches += len(self.step["micro_batches"])
            tally.tokens += self.step["tokens"]
            tally.computed_tokens += self.step["computed_tokens"]
            tally.shared_tokens += self.step["shared_tokens"]
            tally.seconds += seconds
        if new_graphs := graphs_compiled() - self._graphs_before:
            self.graphs_compiled[state.global_step] = new_graphs
            self._graphs_before += new_graphs
        if not is_warm:
            self._close_ledger()
        self.restart_clock()

    on_evaluate = on_save = restart_clock

    def peak_bytes(self) -> int:
        """Return the peak of tensor memory. If the rank has several devices, return the highest peak."""
        return max((torch.cuda.max_memory_allocated(gpu) for gpu in self._gpus), default=self._cpu_peak)

    def memory(self) -> dict[str, int]:
        return self.state().byte_counts() | {
            "peak_bytes": self.peak_bytes(),
            "process_peak_bytes": max(map(hardware.process_peak_bytes, self.devices)),
            "peak_resident_bytes": hardware.peak_resident_bytes(),
        }
