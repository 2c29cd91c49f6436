"""Profile a few training steps of the real trainer, in three phases.

Warm-up steps come first. Then normal steps are timed. In the last steps, every collective is made to block, so that a
step's time can be divided into compute, communication, waiting, data loading and the optimizer.
"""

import functools
import time
from contextlib import ExitStack
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerCallback, TrainerState

from ds_toolkit.batching.steps import Step
from ds_toolkit.bench.split import StepTimings, split_seconds
from ds_toolkit.compat.patching import patched
from ds_toolkit.compat.torch.collectives import blocking_collectives
from ds_toolkit.compat.torch.private import has_cuda_context
from ds_toolkit.report.records import training_entries
from ds_toolkit.train.step.meter import WARM_UP_STEPS
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.utils import hardware, nvml

_BREAKDOWN_STEPS = 2


def total_steps(timed_steps: int) -> int:
    """Return the number of steps that `profile` trains: the timed steps, plus warm-up and time-breakdown steps."""
    return WARM_UP_STEPS + timed_steps + _BREAKDOWN_STEPS


class _Profiler(TrainerCallback):
    """A Trainer callback that times each training step.

    The timer for a step starts when the previous step is logged. The ranks synchronise during logging, so all ranks
    start their timers together.
    """

    def __init__(self, trainer: StepTrainer, timed_steps: int) -> None:
        self.trainer, self.timed = trainer, range(WARM_UP_STEPS, WARM_UP_STEPS + timed_steps)
        self.gpu_monitor = nvml.Utilisation(trainer.meter.devices)
        self.utilisation: float | None = None
        self.seconds: list[float] = []
        self.breakdowns: list[StepTimings] = []
        self.steps: list[Step] = []
        self._started = 0.0
        self._watch = ExitStack()

    def _now(self) -> float:
        self._synchronise()
        return time.perf_counter()

    def _synchronise(self) -> None:
        hardware.synchronise(self.trainer.meter.devices)

    def on_log(self, *_: Any, **__: Any) -> None:
        self._started = self._now()

    def on_step_begin(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.global_step == self.timed.start:
            self.gpu_monitor.start()
        if state.global_step < self.timed.stop:
            return
        step = StepTimings(data_seconds=self._now() - self._started)
        self.breakdowns.append(step)
        self._watch.enter_context(blocking_collectives(self._synchronise, step.exchanges.append))
        self._time_optimizer(step)
        self._started = self._now() - step.data_seconds

    def _time_optimizer(self, step: StepTimings) -> None:
        optimizer = self.trainer.rank_model.state().outer
        original = optimizer.step

        @functools.wraps(original)
        def timed(*arguments: Any, **options: Any) -> Any:
            started, earlier = self._now(), len(step.exchanges)
            result = original(*arguments, **options)
            step.optimizer_seconds += (
                self._now() - started - sum(exchange.seconds for exchange in step.exchanges[earlier:])
            )
            return result

        self._watch.enter_context(patched(optimizer, "step", timed))

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        seconds, step = self._now() - self._started, self.trainer.meter.step
        self._watch.close()
        if state.global_step - 1 in self.timed:
            self.seconds.append(seconds)
            self.steps.append(step)
        elif self.breakdowns:
            self.breakdowns[-1].seconds = seconds
            self.breakdowns[-1].tokens = step["own_computed_tokens"]
        if state.global_step == self.timed.stop:
            self.utilisation = self.gpu_monitor.stop()


def profile(trainer: StepTrainer, timed_steps: int) -> dict[str, Any]:
    """Train for a few steps, and return a dict of their measured speed, memory, communication and losses.

    The number of steps is `total_steps(timed_steps)`. All ranks call this, and get the same result.
    """
    profiler, world = _Profiler(trainer, timed_steps), trainer.job.world
    # Run before the other callbacks, so that their work after a step does not count as part of the step.
    trainer.callback_handler.callbacks.insert(0, profiler)
    trainer.train()
    seconds = fmean(map(max, zip(*world.gather(profiler.seconds), strict=True)))
    breakdowns = world.gather(profiler.breakdowns)
    exchanges = [[exchange for step in steps for exchange in step.exchanges] for steps in breakdowns]
    utilisations = [share for share in world.gather(profiler.utilisation) if share is not None]
    history, steps = training_entries(trainer.state.log_history), profiler.steps
    tokens, shared = sum(step["tokens"] for step in steps), sum(step["shared_tokens"] for step in steps)
    return {
        "step_seconds": seconds,
        "tokens_per_step": fmean(step["tokens"] for step in steps),
        "rows_per_step": fmean(step["rows"] for step in steps),
        "micro_batches_per_step": fmean(len(step["micro_batches"]) for step in steps),
        "padding_share": 1 - (tokens - shared) / sum(step["computed_tokens"] for step in steps),
        "shared_token_share": shared / tokens,
        "sent_bytes_per_step": sum(exchange.sent_bytes for of_rank in exchanges for exchange in of_rank)
        / _BREAKDOWN_STEPS,
        # Leave out the one all-reduce per step by which the ranks agree on whether to stop. It is not part of a
        # strategy's traffic.
        "collectives_per_step": max(0, max(map(len, exchanges)) / _BREAKDOWN_STEPS - 1),
        "gpu_utilisation": fmean(utilisations) if utilisations else None,
        "rank_seconds": split_seconds(breakdowns, seconds if world.device.type == "cuda" else None),
        "rank_tokens": [fmean(step.tokens for step in steps) for steps in breakdowns],
        # GRPO's loss is near zero whatever the model does. The samples' entropy shows whether two runs did the same.
        "losses": [entry["entropy" if trainer.job.task.rewarded else "loss"] for entry in history],
        "first_grad_norm": history[0].get("grad_norm"),
        "ranks": world.gather(trainer.meter.memory()),
        "stray_gpus": world.gather(_stray_gpus(trainer.meter.devices)),
    }


def _stray_gpus(used: list[torch.device]) -> list[int]:
    """Return the GPUs that this process does not use, but on which it has a CUDA context that wastes hundreds of MB."""
    return [gpu.index for gpu in hardware.visible_gpus() if gpu not in used and has_cuda_context(gpu)]
