"""Going on after running out of memory, with settings that take less of it and train the same model."""

import json
import logging
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn

from ds_toolkit.batching.steps import plan_step
from ds_toolkit.checkpoints import folders
from ds_toolkit.checkpoints.output_folder import RECOVERIES
from ds_toolkit.checkpoints.store import Checkpoint, is_checkpoint
from ds_toolkit.compat.deepspeed import native_ops
from ds_toolkit.config.parallelism import with_split
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS, Strategy
from ds_toolkit.distributed import restart
from ds_toolkit.errors import OutOfMemoryError, UserError
from ds_toolkit.ops.attention.ulysses import sequence_sizes
from ds_toolkit.ops.tiled_mlp import mlps_of
from ds_toolkit.train.job import Job, is_budget_open
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.train.worst_case import StepsAhead
from ds_toolkit.utils.files import write_json
from ds_toolkit.utils.out_of_memory import is_out_of_memory

logger = logging.getLogger(__name__)

Changes = dict[str, Any]
_TRAIN_BATCH, _EVAL_BATCH = "per_device_train_batch_size", "per_device_eval_batch_size"
_BUDGET = "micro_batch_tokens"
_SIZES = {_TRAIN_BATCH, _EVAL_BATCH, _BUDGET}
_IN_A_STEP = ("passes", "trial")
# Options that spend memory on speed.
MEMORY_FOR_SPEED = ("coalesce_grad_reduction", "ds3_gather_for_generation")
_LEANER = ("zero2", "zero3", "zero2-offload", "zero3-offload")
_RECOMPUTATION = {"activation_checkpointing", "gradient_checkpointing"}
_LAYOUT = ("strategy", "sequence_parallel")
_PLACES = {
    "start": "before the first step",
    "trial": "in a trial of its fullest step",
    "passes": "in step {next}",
    "optimizer": "in step {next}'s update",
    "between steps": "after step {done}",
    "evaluation": "in evaluation or sampling after step {done}",
}


def is_wanted(settings: Settings) -> bool:
    """--auto_find_batch_size, which is on where the user has left both the strategy and the micro-batch open."""
    if settings.auto_find_batch_size is None:
        return settings.strategy == "auto" and is_budget_open(settings)
    return settings.auto_find_batch_size and bool(settings.do_train)


class Recovery:
    """A run's changes for want of memory. They are kept in its folder until it has finished."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.folder, self.path = folder, folder / RECOVERIES
        self.may_shard = settings.strategy == "auto"
        # A budget that the planner chose is lowered under a named strategy too, where nothing else is changed.
        self.only_lowers_budget = (
            settings.auto_find_batch_size is None and is_budget_open(settings) and not self.may_shard
        )
        self.is_on = is_wanted(settings) or self.only_lowers_budget
        self.may_split = self.may_shard and settings.sequence_parallel is None
        self.entries: list[dict[str, Any]] = []
        # As far as the run has come.
        self.job: Job | None = None
        self.trainer: StepTrainer | None = None
        self._step_rows: list[int] = []
        self._longest_trained = 0
        self._longest_predicted: int | None = None
        # The loader goes on building steps for the first budget, so after a change in place this builds them again.
        self.builder: Any = None

    def recall(self, job: Job) -> Job:
        """The job with all that earlier tries of this run have changed. All ranks call this together."""

        def read() -> list[dict[str, Any]]:
            if self.is_on and self.path.exists():
                with suppress(ValueError):
                    return list(json.loads(self.path.read_bytes()))
                raise UserError(f"{self.path} is damaged. Delete it, and the run will find again what fits.")
            return []

        self.entries = job.world.on_main(read)
        for entry in self.entries:
            job = self._changed(job, entry["changes"])
        if self.entries and not restart.restarted_folder():
            changes = {name: value for entry in self.entries for name, value in entry["changes"].items()}
            logger.info(f"This run ran out of memory before, so it takes {_as_flags(changes)}. See {self.path}.")
        return job

    def follow(self, job: Job) -> None:
        """Take the job as the planner has settled it."""
        self.job = job if job.train is not None else None

    def _changed(self, job: Job, changes: Changes) -> Job:
        values = {name: value for name, value in changes.items() if name not in _LAYOUT or self.may_shard}
        values |= {
            name: min(values[name], getattr(job.settings, name) or values[name]) for name in values.keys() & _SIZES
        }
        # As if the user had given them, so that the planner leaves them alone. An evaluation's batch that counted as
        # given would lose its budget of tokens.
        settings = replace(job.settings.updated(values), given=job.settings.given | (values.keys() - {_EVAL_BATCH}))
        if "strategy" not in values:
            return replace(job, settings=settings)
        strategy = with_split(PRESETS[values["strategy"]].with_sizes_of(job.strategy), settings)
        return replace(job, settings=settings, strategy=strategy)

    def attach(self, trainer: StepTrainer, longest_predicted: int | None) -> None:
        """Watch a trainer's steps. Where its plan says that they do not fit, it also says which row would."""
        self.trainer, trainer.recoveries, self._longest_predicted = trainer, self.entries, longest_predicted
        for name in ("training_step", "try_step") if self.is_on else ():
            vars(trainer)[name] = _retrying(self, trainer, getattr(trainer, name))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """After running out of memory, leave the next settings in the folder, and end the ranks for a restart."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not (self.is_on and self.job and is_out_of_memory(error)):
                raise
            if self.only_lowers_budget and self._phase not in _IN_A_STEP:
                raise
            raise self.restart_error(self.next_changes()) from error

    def restart_error(self, changes: Changes) -> Exception:
        if not changes and self.only_lowers_budget:
            return OutOfMemoryError(
                f"{self._what()}, and smaller micro-batches would not help. Add --auto_find_batch_size to try "
                f"activation checkpointing and the like, which change no result. {self._what_would_fit()}"
            )
        if not changes:
            return OutOfMemoryError(f"{self._what()}, and nothing is left to try. {self._what_would_fit()}")
        self.record(changes, restarts=True)
        if restart.may_restart():
            return restart.RestartError(f"{self._what()}. Restarting with {self._promise(changes)}", self.folder)
        return OutOfMemoryError(
            f"{self._what()}. Go on with the same command and --resume_from_checkpoint latest --output_dir "
            f"{shlex.quote(str(self.folder))}, which will take {self._promise(changes)}"
        )

    @property
    def _current(self) -> Job:
        assert self.job
        return self.trainer.job if self.trainer else self.job

    @property
    def _phase(self) -> str:
        return self.trainer.phase.name if self.trainer else "start"

    @property
    def _steps_done(self) -> int:
        return max(self.trainer.state.global_step if self.trainer else 0, self._current.steps_done)

    def _what(self) -> str:
        place = _PLACES[self._phase].format(done=self._steps_done, next=self._steps_done + 1)
        return f"Rank {self._current.world.rank} ran out of memory {place}"

    def _promise(self, changes: Changes) -> str:
        rounding = self._current.settings.is_rounded_coarsely or self._current.task.is_noisy
        return (
            f"{_as_flags(changes)}. The model will be the same"
            + ", up to rounding and dropout's draws" * rounding
            + "."
        )

    def next_changes(self) -> Changes:
        """Smaller batches, then recomputation, then more sharding. Where activations are no part of it, that first."""
        job, phase = self._current, self._phase
        settings, sharding = job.settings, self._more_sharding()
        spare = {name: False for name in MEMORY_FOR_SPEED if settings.value(name) and job.strategy.shards_gradients}
        # Before the first step, a reference model may be scoring the rows of an evaluation.
        evaluates = phase == "evaluation" or (phase == "start" and bool(job.validation or job.test))
        smaller = {_EVAL_BATCH: settings.per_device_eval_batch_size // 2} if evaluates else {}
        smaller |= {} if phase == "evaluation" else self._half_the_micro_batch()
        smaller = spare | {name: size for name, size in smaller.items() if size}
        if self.only_lowers_budget:
            return smaller
        if phase == "optimizer" or self.trainer is None:
            return sharding or smaller or self._more_recomputation()
        if phase == "evaluation":
            return smaller or self._turning_on("tiled_mlp") or sharding or self._more_splitting()
        offloading = self._turning_on("activation_offloading") if settings.recomputes else {}
        return smaller or self._more_recomputation() or sharding or offloading or self._more_splitting()

    def _half_the_micro_batch(self) -> dict[str, int]:
        """Half of the fullest micro-batch, in rows if the user gave it so. It is 0 where that would save nothing."""
        job = self._current.as_trained()
        if _TRAIN_BATCH in job.settings.given and not job.settings.micro_batch_tokens:
            return {_TRAIN_BATCH: _fullest_batch(job) // 2}
        layout = job.layout(job.token_budget(job.rows))
        # The rows of a step that samples are not known here.
        if self._phase in _IN_A_STEP and self._step_rows and job is self._current:
            steps = [np.array(self._step_rows)]
        else:
            steps = StepsAhead(job, job.step_count()).worst(layout)
        planned = [each for step in steps for share in plan_step(job.rows, step, layout) for each in share]
        of_several = [each for each in planned if len(each.sequences) > job.task.sequences_per_row]
        fullest = max((each.computed_tokens for each in of_several), default=0)
        # A row cannot be divided. Beside a much longer one, a smaller budget would leave the peak as it is.
        is_of_use = 2 * fullest > max(each.computed_tokens for each in planned)
        return {_BUDGET: fullest // 2 if is_of_use else 0}

    def _more_recomputation(self) -> Changes:
        job = self._current
        is_open = not (job.settings.recomputes or job.settings.given & _RECOMPUTATION)
        may_recompute = is_open and job.meta_model().supports_gradient_checkpointing
        return {"activation_checkpointing": True} if may_recompute else self._turning_on("tiled_mlp")

    def _turning_on(self, flag: str) -> Changes:
        """That way to long rows, if the user left it open and it goes with the run."""
        job = self._current
        is_of_use = flag != "tiled_mlp" or mlps_of(job.meta_model())
        if getattr(job.settings, flag) is None and is_of_use and _is_accepted(job, job.strategy, {flag: True}):
            return {flag: True}
        return {}

    def _more_splitting(self) -> Changes:
        job = self._current
        sizes = sequence_sizes(job.source.config) if job.task.can_split_tokens and job.task.packs else []
        for size in sizes if self.may_split else ():
            is_next = size > job.strategy.sequence_size and job.world.size % size == 0
            if is_next and _is_accepted(job, replace(job.strategy, sequence_size=size), {}):
                return {"strategy": job.strategy.name, "sequence_parallel": size}
        return {}

    def _more_sharding(self) -> Changes:
        job = self._current
        for name in _LEANER if self.may_shard else ():
            other = PRESETS[name].with_sizes_of(job.strategy)
            # One rank has nobody to shard with.
            is_of_use = bool(native_ops.compiler()) if other.offloads else job.world.size > 1
            if is_of_use and _is_leaner(other, job.strategy) and _is_accepted(job, other, {}):
                return {"strategy": name}
        return {}

    def record(self, changes: Changes, restarts: bool) -> None:
        job = self._current
        entry = {"step": self._steps_done, "phase": self._phase, "rank": job.world.rank, "restarted": restarts}
        self.entries.append(entry | {"changes": changes})
        # Several ranks may fail at once. Each adds one entry, and the last one's file stays.
        write_json(own := self.path.with_suffix(f".{job.world.rank}"), self.entries)
        own.replace(self.path)

    def go_on_in_place(self, changes: Changes) -> None:
        assert self.trainer
        logger.info(f"{self._what()}. Going on with {self._promise(changes)}")
        self.record(changes, restarts=False)
        self.trainer.set_job(self._changed(self.trainer.job, changes))
        self.builder = self.trainer.step_builder()

    def note_step(self, indices: list[int], has_run: bool) -> None:
        self._step_rows = indices
        if has_run and self._phase != "trial":
            sizes = self._current.rows.sequences.row_tokens
            self._longest_trained = max(self._longest_trained, int(sizes[indices].max()))

    def _what_would_fit(self) -> str:
        job, advice = self._current, "`ds-toolkit plan` with the same flags lists what would fit, such as --lora_rank."
        rows = (job.validation or job.test or job.rows) if self._phase == "evaluation" else job.rows
        sizes, is_in_step = rows.sequences.row_tokens, self._phase in _IN_A_STEP and self._step_rows
        indices = np.array(self._step_rows) if is_in_step else np.arange(len(rows))
        longest = int(indices[sizes[indices].argmax()])
        text = f"The longest row is {rows.place_of(longest)}, with {sizes[longest]:,} tokens."
        if 0 < self._longest_trained < sizes[longest]:
            text += f" Rows of {self._longest_trained:,} have trained, so that --max_length should fit."
        elif self._longest_predicted:
            text += f" --max_length {self._longest_predicted} is predicted to fit."
        return f"{text} {advice}"


def _retrying(recovery: Recovery, trainer: StepTrainer, training_step: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A training step that tries again with smaller micro-batches, where that is sound.

    That takes one process without DeepSpeed, whose passes change nothing but the gradients. Elsewhere a failed pass
    leaves collectives and buckets half done, and a failed update leaves the weights half changed.
    """
    is_alone = trainer.job.world.size == 1 and not trainer.job.strategy.uses_deepspeed

    def step(model: nn.Module, inputs: Any, *_: Any) -> Tensor:
        recovery.note_step(inputs["indices"], has_run=False)
        while True:
            inputs = inputs if recovery.builder is None else recovery.builder[np.array(inputs["indices"])]
            try:
                loss = training_step(model, inputs)
                recovery.note_step(inputs["indices"], has_run=True)
                return loss
            except (RuntimeError, MemoryError) as error:
                if not (is_alone and is_out_of_memory(error)) or trainer.phase.name == "optimizer":
                    raise
            model.zero_grad()
            clear_device_cache(garbage_collection=True)
            changes = recovery.next_changes()
            if changes and changes.keys() <= _SIZES:
                recovery.go_on_in_place(changes)
                continue
            done = trainer.state.global_step
            if done > trainer.job.steps_done and not _is_resumable(folders.path_of(recovery.folder, done)):
                trainer.checkpointer.save(with_optimizer=True)
            raise recovery.restart_error(changes)

    return step


def _is_resumable(path: Path) -> bool:
    return is_checkpoint(path) and bool(Checkpoint(path).state["resumable"])


def _fullest_batch(job: Job) -> int:
    """The --per_device_train_batch_size that the fullest micro-batch amounts to, which may be less than was allowed."""
    row = job.token_budget(job.rows) // job.settings.per_device_train_batch_size
    return -(-job.most_tokens(job.rows, training=True) // row)


def _is_accepted(job: Job, strategy: Strategy, values: Changes) -> bool:
    """Whether the job would be accepted with this strategy and these flags."""
    try:
        replace(job, strategy=strategy, settings=job.settings.updated(values))
    except UserError:
        return False
    return True


def _is_leaner(other: Strategy, strategy: Strategy) -> bool:
    is_sharded_as_far = other.zero_stage >= (3 if strategy.is_split else strategy.zero_stage)
    return is_sharded_as_far and (other.offloads, other.zero_stage) > (strategy.offloads, strategy.zero_stage)


def _as_flags(changes: Changes) -> str:
    return " ".join(f"--{name}" + f" {str(value).lower()}" * (value is not True) for name, value in changes.items())
