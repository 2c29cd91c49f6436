"""Stop a run between two steps, on all ranks together, so that a checkpoint can still be saved.

A rank may fail in work that it does alone, such as running a callback or reading an image. The rank then stores the
error instead of raising it. Before each step, the ranks all-reduce one number on the CPU to learn whether any of them
has stored an error. If so, all ranks raise that error.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from transformers.trainer_callback import CallbackHandler, TrainerCallback

from ds_toolkit.distributed import signals
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import StoppedError, ToolkitError, is_shared
from ds_toolkit.utils.out_of_memory import is_out_of_memory

# A rank that holds an error reports this in place of a signal's number. It is larger, so it wins the all-reduce.
_FAILED = 1000
# If a callback fails in one of these events, the step is half done and cannot be saved.
_WITHIN_A_STEP = ("on_pre_optimizer_step", "on_optimizer_step")
# The attributes that the Trainer's callback handler passes to every callback.
_PASSED = ("model", "processing_class", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")


@dataclass
class Stopping:
    """Stops all ranks together after an error or a signal on any one of them.

    A rank that fails stores its error. At the next call of `check` or `raise_if_failed`, all ranks raise that error.
    """

    world: World
    failure: Exception | None = None
    # Whether this rank is inside a round of `rounds`. If so, the other ranks will check when their round ends.
    is_in_round: bool = False

    def hold(self, error: Exception) -> None:
        """Keep an error, to raise it on all ranks when they next check whether to stop.

        Only the first error is kept, since later ones usually follow from it.
        """
        if self.failure is None:
            self.failure = error

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Catch any error in the `with` block, and keep it until the ranks next check whether to stop.

        The code in the `with` block must not run a collective.
        """
        try:
            yield
        except Exception as error:
            self.hold(error)

    def raise_if_failed(self) -> int:
        """If any rank has stored an error, raise that error on all ranks.

        Otherwise return the number of a stop signal that some rank has received, or 0 if there was none.
        """
        reason = self.world.maximum(signals.requested() if self.failure is None else _FAILED)
        if reason == _FAILED:
            failure, self.failure = self.failure, None
            self.world.gather_or_raise(None, failure)
        signals.request_stop(reason)
        return reason

    def check(self, steps_done: int) -> None:
        """Raise an error on all ranks if any rank has stored an error or has received a signal to stop."""
        if signal_number := self.raise_if_failed():
            raise StoppedError(f"at step {steps_done}.", signal_number)

    def rounds(self, positions: Iterable[int], steps_done: int) -> Iterator[int]:
        """Yield each of `positions`, for a loop that all ranks run.

        Before each iteration, all ranks stop together if any rank has failed or has received a stop signal. After the
        last iteration, only a failure stops them.
        """
        for position in positions:
            self.check(steps_done)
            self.is_in_round = True
            yield position
            self.is_in_round = False
        # The loop's result is complete, so a signal waits for a later check.
        self.raise_if_failed()

    @contextmanager
    def sharing_errors(self, rounds_have_collectives: bool) -> Iterator[None]:
        """If the code in the `with` block fails on this rank, try to raise the error on all ranks.

        This works if the error happens inside a loop over `Stopping.rounds`, because the other ranks check for errors
        after each iteration. Otherwise only this rank raises the error.

        Pass `rounds_have_collectives=True` if the loop's body runs collectives. Then too only this rank raises, because
        the other ranks may be stuck in a collective and never reach their check.
        """
        self.is_in_round = False
        try:
            yield
        except Exception as error:
            can_share = self.world.size == 1 or (self.is_in_round and not rounds_have_collectives)
            if is_shared(error) or not can_share:
                raise
            self.hold(error)
            self.raise_if_failed()

    def sharing_loader_errors(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Yield a dataloader's steps. If loading one fails on this rank, raise the error on all ranks."""
        with self.holding():
            for item in loader:
                if isinstance(item, ToolkitError):
                    raise item
                yield item
            return
        # The ranks that did load their step join this check before they begin the step.
        self.raise_if_failed()


@dataclass
class ErrorsAsItems:
    """Wraps a dataset, so that indexing it returns a `ToolkitError` instead of raising it.

    The training loop then raises the error. If a dataloader's worker process raised it, torch would bury the message in
    a traceback.
    """

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, indices: Any) -> Any:
        try:
            return self.dataset[indices]
        except ToolkitError as error:
            return error


class CollectiveCallback(TrainerCallback):
    """A base class for callbacks that may run collectives.

    An error in an ordinary callback is delayed until all ranks can raise it together. An error in this kind of callback
    is raised at once, because the other ranks may be waiting in a collective.
    """


class HoldingHandler(CallbackHandler):
    """Replaces the Trainer's callback handler, to delay a callback's error until all ranks can raise it together."""

    def __init__(self, handler: CallbackHandler, callbacks: list[TrainerCallback], stopping: Stopping) -> None:
        vars(self).update(vars(handler), callbacks=callbacks)
        self.stopping = stopping

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        passed = {name: getattr(self, name) for name in _PASSED}
        for callback in self.callbacks:
            try:
                if returned := getattr(callback, event)(args, state, control, **passed, **kwargs):
                    # A callback may return a new control object. `Progress` holds the first one, so that is updated.
                    vars(control).update(vars(returned))
            except Exception as error:
                if isinstance(callback, CollectiveCallback) or event in _WITHIN_A_STEP or is_out_of_memory(error):
                    raise
                self.stopping.hold(error)
        return control
