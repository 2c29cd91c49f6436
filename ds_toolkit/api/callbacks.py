"""A caller's `TrainerCallback`s. Each rank runs its own copy, as under the Trainer."""

import logging
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cloudpickle
from transformers import TrainerCallback, TrainerControl

from ds_toolkit.train.trainer import StepTrainer, TrainerHook

logger = logging.getLogger(__name__)

_REQUESTS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class _SharedControl(TrainerHook):
    """Makes one rank's request that of all. A rank that stopped or saved alone would leave the others waiting."""

    def _share(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        everyone = self.trainer.job.world.gather([bool(getattr(control, name)) for name in _REQUESTS])
        vars(control).update(zip(_REQUESTS, map(any, zip(*everyone, strict=True)), strict=True))

    on_train_begin = on_step_end = on_epoch_end = on_log = on_evaluate = on_save = _share


@contextmanager
def calling_back(trainer: StepTrainer, callbacks: Sequence[TrainerCallback]) -> Iterator[None]:
    added = [*callbacks, _SharedControl(trainer)] if callbacks else []
    # Not `add_callback`, which warns of two callbacks of one class.
    trainer.callback_handler.callbacks += added
    try:
        yield
    finally:
        kept = trainer.callback_handler.callbacks
        kept[:] = [each for each in kept if not any(each is own for own in added)]


def attributes_of(callback: TrainerCallback, trainer: StepTrainer) -> dict[str, Any]:
    """What a rank's copy has recorded, for the caller's own object."""
    attributes = {}
    for name, value in vars(callback).items():
        if value is not None and any(
            value is each for each in (trainer.model, trainer.optimizer, trainer.lr_scheduler)
        ):
            continue
        try:
            cloudpickle.dumps(value)
            attributes[name] = value
        except (TypeError, pickle.PicklingError):
            logger.info(f"{type(callback).__name__}.{name} cannot be pickled, so it stays on the ranks.")
    return attributes
