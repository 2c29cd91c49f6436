"""Predict the disk space that a run's checkpoints and final model need, and refuse a run that would not fit."""

import math
import shutil
from pathlib import Path
from typing import NamedTuple

from transformers import TrainingArguments

from ds_toolkit.checkpoints import folders
from ds_toolkit.config.strategy import state_width
from ds_toolkit.errors import UserError
from ds_toolkit.models.census import census
from ds_toolkit.models.load.build import is_adapter
from ds_toolkit.train.saving.checkpointer import Checkpointer
from ds_toolkit.utils import words
from ds_toolkit.utils.notices import notify

_FP32_BYTES = 4


class DiskPlan(NamedTuple):
    """A prediction of how many checkpoints a run will write, and of the sizes of a checkpoint and the final model."""

    # The number of checkpoints that the run will write, and the number that the folder already has.
    saves: int
    existing: int
    # The most checkpoints that pruning keeps, or None if nothing is pruned.
    limit: int | None
    checkpoint_bytes: int
    # The final model, plus any temporary copy of the weights that is needed to save it.
    model_bytes: int
    # Whether --save_minutes may add a checkpoint, which the next one replaces.
    saves_by_clock: bool = False
    final_model_bytes: int = 0

    @property
    def kept(self) -> int:
        """The number of checkpoints in the folder when the run ends."""
        total = self.existing + self.saves
        return min(total, self.limit) if self.limit and self.saves else total

    @property
    def needed_bytes(self) -> int:
        """The most additional disk space that the run needs at any moment, in bytes.

        An old checkpoint is deleted only after the new one is complete, so the folder may briefly hold one checkpoint
        more than --save_total_limit.
        """
        while_saving = max(1, min(self.saves, self.kept + 1 - self.existing)) if self.saves else 0
        added = self.kept - self.existing
        if self.saves_by_clock:
            # The newest checkpoint is written while the clock's still exists. Without others, the clock's stays.
            added = added if self.saves else 1
            while_saving = max(while_saving, added + 1)
        return max(while_saving * self.checkpoint_bytes, added * self.checkpoint_bytes + self.model_bytes)


def require_disk_space(checkpointer: Checkpointer, arguments: TrainingArguments, saves_model: bool = True) -> str:
    """Raise a `UserError` if the run's checkpoints and final model would not fit on the disk.

    Otherwise return a short text that says how much space they need. All ranks call this together.
    """
    folder, clock = checkpointer.storage.local, checkpointer.clock

    def check() -> str:
        plan, disk = _plan(checkpointer, arguments, saves_model), shutil.disk_usage(folder)
        if checkpointer.storage.root != folder:
            return _check_object_store(plan, folder, disk.free)
        is_clock_given = checkpointer.model.job.settings.save_minutes is not None
        if plan._replace(saves_by_clock=False).needed_bytes <= disk.free < plan.needed_bytes and not is_clock_given:
            notify(f"{folder} has no room for one more checkpoint, so the run does not save by the clock.")
            plan, clock.minutes = plan._replace(saves_by_clock=False), 0
        checkpoints = f"{words.counted(plan.kept, 'checkpoint')} of {words.size(plan.checkpoint_bytes)}"
        contents = " and ".join(name for name, has in ((checkpoints, plan.kept), ("the model", saves_model)) if has)
        need = f"up to {words.size(plan.needed_bytes)} for {contents}"
        # Some network filesystems report no size.
        if not disk.total:
            return need
        if plan.needed_bytes > disk.free:
            remedy = _remedy(plan, disk.free, keeps_best=_keeps_best(arguments))
            raise UserError(f"This run needs {need}, and {folder} has {words.size(disk.free)} free. {remedy}")
        return f"{need}; {words.size(disk.free)} free"

    text, clock.minutes = checkpointer.model.job.world.on_main(lambda: (check(), clock.minutes))
    return text


def _check_object_store(plan: DiskPlan, local: Path, free: int) -> str:
    """Refuse a run whose final model would not fit in the local folder, and describe the space that the run needs."""
    if plan.final_model_bytes > free:
        raise UserError(
            f"The final model needs {words.size(plan.final_model_bytes)} in {local} before it is uploaded, and "
            f"{words.size(free)} are free. Make room, or set TMPDIR to a folder on a larger disk."
        )
    in_store, staged = words.size(plan.needed_bytes), words.size(plan.final_model_bytes)
    return f"up to {in_store} in the store, and {staged} in {local.parents[1]}"


def _remedy(plan: DiskPlan, free: int, keeps_best: bool) -> str:
    for limit in (2, 1):
        if (fewer := plan._replace(limit=limit + keeps_best)).needed_bytes <= free:
            return (
                f"Keep only the latest with --save_total_limit {limit}, which needs {words.size(fewer.needed_bytes)}, "
                "or make room."
            )
    return "Make room, or choose an --output_dir on a larger disk."


def _plan(checkpointer: Checkpointer, arguments: TrainingArguments, saves_model: bool) -> DiskPlan:
    job, network = checkpointer.model.job, checkpointer.model.network
    with checkpointer.model.whole_network():
        counts = census(network)
    if is_adapter(network):
        # A checkpoint has the adapter twice: in the ranks' shards, and in peft's format.
        model = _FP32_BYTES * counts.trained
        weights = 2 * model
    else:
        width = job.saved_dtype.itemsize
        frozen_width = width if job.strategy.uses_deepspeed else _FP32_BYTES
        model = width * counts.total
        weights = _FP32_BYTES * counts.trained + frozen_width * (counts.total - counts.trained)
    optimizer = 0 if arguments.save_only_model else round(state_width(job.settings.optim) * counts.trained)
    # A stream is taken to last for the whole run.
    epoch_steps = job.step_count() if job.stream else len(job.step_order())
    last_step = job.began.step + (job.settings.step_limit or math.ceil(arguments.num_train_epochs * epoch_steps))
    saves = count_saves(arguments, range(job.steps_done + 1, last_step + 1), epoch_steps)
    limit = job.settings.forwarded.get("save_total_limit") or 0
    # The final model is made from a checkpoint. If the run saves no checkpoint of its final weights, a temporary one is
    # written.
    has_own_checkpoint = arguments.save_strategy in ("steps", "epoch") or arguments.load_best_model_at_end
    return DiskPlan(
        saves,
        existing=len(folders.complete_steps_in(checkpointer.storage.root)),
        limit=limit + _keeps_best(arguments) if limit > 0 else None,
        checkpoint_bytes=weights + optimizer,
        model_bytes=(model if saves_model else 0) + (0 if has_own_checkpoint else weights),
        saves_by_clock=bool(checkpointer.clock.minutes),
        final_model_bytes=model,
    )


def _keeps_best(arguments: TrainingArguments) -> bool:
    """Return whether the best checkpoint may be kept in addition to the latest --save_total_limit checkpoints."""
    return bool(arguments.metric_for_best_model) and arguments.save_strategy != "best"


def count_saves(arguments: TrainingArguments, steps: range, epoch_steps: int) -> int:
    """Return the most checkpoints that these steps can write, assuming that every evaluation finds a new best model."""
    if not steps:
        return 0
    schedules = [(arguments.save_strategy, arguments.save_steps)]
    if arguments.save_strategy == "best" or arguments.load_best_model_at_end:
        schedules.append((arguments.eval_strategy, arguments.eval_steps or 0))
    intervals = []
    for strategy, interval in schedules:
        if strategy == "epoch":
            intervals.append(epoch_steps)
        elif strategy == "steps":
            # An interval below 1 is a fraction of the run. With an interval of 0, only the last step is saved.
            intervals.append(math.ceil(interval * steps[-1] if interval < 1 else interval) or steps[-1])
    if not intervals:
        return 0

    def multiples(interval: int) -> int:
        return (steps[-1] - 1) // interval - (steps.start - 1) // interval

    # The last step is always saved, and `multiples` counts earlier steps. A step in both schedules counts once.
    return 1 + multiples(intervals[0]) + multiples(intervals[-1]) - multiples(math.lcm(*intervals))
