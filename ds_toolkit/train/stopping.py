"""Ending a run between two steps, on all ranks together, so that a checkpoint can still be saved.

A rank that fails in work of its own, such as a callback or the reading of an image, holds its error until the ranks
next check for a reason to stop. They then all raise it. The check is one exchange of a number between the hosts.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from ds_toolkit.distributed import signals
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import StoppedError, ToolkitError, is_shared
from ds_toolkit.train.hooks import TrainerHook
from ds_toolkit.utils.out_of_memory import is_out_of_memory

# Stands for a failure among the numbers of signals, and outranks them.
_FAILED = 1000
# A callback that fails in these has left the step half done.
_WITHIN_A_STEP = ("on_pre_optimizer_step", "on_optimizer_step")
# The attributes of the Trainer's handler that it passes to every callback.
_PASSED = ("model", "processing_class", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")


@dataclass
class Stopping:
    """This rank's reasons to stop, which it shares with the others at each check."""

    world: World
    failure: Exception | None = None
    # Whether this rank is within a round of `rounds`, so that the others' next exchange is a check.
    is_in_round: bool = False

    def hold(self, error: Exception) -> None:
        """Keep an error for the next check. The first one is the cause of any others."""
        if self.failure is None:
            self.failure = error

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Hold any error of a block that starts no collective."""
        try:
            yield
        except Exception as error:
            self.hold(error)

    def raise_if_failed(self) -> int:
        """Raise on all ranks if one holds an error. Otherwise return the number of any signal that one has had."""
        reason = self.world.maximum(signals.requested() if self.failure is None else _FAILED)
        if reason == _FAILED:
            failure, self.failure = self.failure, None
            self.world.gather_or_raise(None, failure)
        signals.join_in(reason)
        return reason

    def check(self, steps_done: int) -> None:
        """Raise on all ranks if one holds an error or has been asked to stop."""
        if signal_number := self.raise_if_failed():
            raise StoppedError(f"at step {steps_done}.", signal_number)

    def rounds(self, positions: Iterable[int], steps_done: int) -> Iterator[int]:
        """The positions of a loop that all ranks run, with a check before each round and after the last."""
        for position in positions:
            self.check(steps_done)
            self.is_in_round = True
            yield position
            self.is_in_round = False
        # A signal is no reason to drop a result that is complete.
        self.raise_if_failed()

    @contextmanager
    def sharing_errors(self, rounds_have_collectives: bool) -> Iterator[None]:
        """Raise an error of the block on all ranks, if the others can be told of it.

        They can if it comes in one of `rounds`, unless they are waiting for this rank in a collective.
        """
        self.is_in_round = False
        try:
            yield
        except Exception as error:
            can_tell = self.world.size == 1 or (self.is_in_round and not rounds_have_collectives)
            if is_shared(error) or not can_tell:
                raise
            self.hold(error)
            self.raise_if_failed()


class HoldingHandler(CallbackHandler):
    """Calls the callbacks. It holds their errors, and has the ranks check before each step.

    A `TrainerHook` runs collectives, so its errors are raised at once.
    """

    def __init__(self, handler: CallbackHandler, stopping: Stopping) -> None:
        vars(self).update(vars(handler))
        self.stopping = stopping

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> Any:
        control = super().on_step_begin(args, state, control, **kwargs)
        # Only now are the last step's log line and checkpoint behind it.
        self.stopping.check(state.global_step)
        return control

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        passed = {name: getattr(self, name) for name in _PASSED}
        for callback in self.callbacks:
            try:
                control = getattr(callback, event)(args, state, control, **passed, **kwargs) or control
            except Exception as error:
                if isinstance(callback, TrainerHook) or event in _WITHIN_A_STEP or is_out_of_memory(error):
                    raise
                self.stopping.hold(error)
        return control


@dataclass
class ErrorsAsItems:
    """A dataset that returns our errors, since a loader's worker process would wrap their messages in tracebacks."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, indices: Any) -> Any:
        try:
            return self.dataset[indices]
        except ToolkitError as error:
            return error


def raised_if_error(item: Any) -> Any:
    """Undo `ErrorsAsItems` for one item."""
    if isinstance(item, ToolkitError):
        raise item
    return item
