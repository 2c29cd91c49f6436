"""Run the `TrainerCallback`s that a user gives to `Model.fit`. Each rank runs its own copy of every callback."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cloudpickle
from transformers import TrainerCallback, TrainerControl

from ds_toolkit.train.trainer import StepTrainer, TrainerHook
from ds_toolkit.utils.notices import notify

# The fields of `TrainerControl` by which a callback asks the Trainer to act.
_REQUESTS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class _SharedControl(TrainerHook):
    """A callback that makes all ranks stop, save, evaluate or log when a user's callback asks for that on any rank.

    Otherwise a rank could stop or save alone, and leave the other ranks waiting in a collective.
    """

    def _share(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        rank_requests = self.trainer.job.world.gather([bool(getattr(control, name)) for name in _REQUESTS])
        vars(control).update(zip(_REQUESTS, map(any, zip(*rank_requests, strict=True)), strict=True))

    on_train_begin = on_step_end = on_epoch_end = on_log = on_evaluate = on_save = _share


@contextmanager
def calling_back(trainer: StepTrainer, callbacks: Sequence[TrainerCallback]) -> Iterator[None]:
    """Add the callbacks to the trainer for the duration of the block."""
    added = [*callbacks, _SharedControl(trainer)] if callbacks else []
    # `add_callback` is avoided, because it warns about two callbacks of the same class.
    trainer.callback_handler.callbacks += added
    try:
        yield
    finally:
        current = trainer.callback_handler.callbacks
        current[:] = [callback for callback in current if not any(callback is other for other in added)]


def attributes_of(callback: TrainerCallback, trainer: StepTrainer) -> dict[str, Any]:
    """Return the picklable attributes of this rank's copy of a user's callback.

    `Model` sets them on the user's original callback, so that the user sees what the callback recorded in training.
    """
    attributes = {}
    for name, value in vars(callback).items():
        if value is not None and any(
            value is part for part in (trainer.model, trainer.optimizer, trainer.lr_scheduler)
        ):
            continue
        try:
            cloudpickle.dumps(value)
            attributes[name] = value
        except (TypeError, pickle.PicklingError):
            notify(f"{type(callback).__name__}.{name} cannot be pickled, so it stays on the ranks.")
    return attributes
