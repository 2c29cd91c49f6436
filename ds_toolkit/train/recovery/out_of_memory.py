"""Recover from an out-of-memory error, by switching to settings that need less memory but give the same model.

A single process without DeepSpeed can retry the step at once with smaller micro-batches. In all other cases, the new
settings are written to the output folder, and the ranks restart with them.
"""

import json
import math
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ds_toolkit.batching.steps import plan_step
from ds_toolkit.checkpoints import folders
from ds_toolkit.checkpoints.output_folder import RECOVERIES
from ds_toolkit.checkpoints.storage import Storage
from ds_toolkit.checkpoints.store import Checkpoint, writing
from ds_toolkit.compat.deepspeed import native_ops
from ds_toolkit.config.flag_words import flag_words
from ds_toolkit.config.parallelism import with_split
from ds_toolkit.config.settings import CHECKPOINTING_FLAGS, Settings
from ds_toolkit.config.strategy import PRESETS, Strategy
from ds_toolkit.distributed import restart
from ds_toolkit.errors import OutOfMemoryError, UserError
from ds_toolkit.ops.attention.ulysses import sequence_sizes
from ds_toolkit.ops.tiled_mlp import mlps_of
from ds_toolkit.train.job import Job, is_budget_open
from ds_toolkit.train.recovery.worst_case import StepsAhead
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.utils.files import write_json
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.out_of_memory import is_out_of_memory

# New values of flags, by name.
Changes = dict[str, Any]
_TRAIN_BATCH, _EVAL_BATCH = "per_device_train_batch_size", "per_device_eval_batch_size"
_BUDGET = "micro_batch_tokens"
_SIZES = {_TRAIN_BATCH, _EVAL_BATCH, _BUDGET}
_IN_A_STEP = ("passes", "trial")
# Options that use more memory in order to run faster.
MEMORY_FOR_SPEED = ("coalesce_grad_reduction", "ds3_gather_for_generation")
_LEANER = ("zero2", "zero3", "zero2-offload", "zero3-offload")
_LAYOUT = ("strategy", "sequence_parallel")
_PLACES = {
    "start": "before the first step",
    "trial": "in a trial of its fullest step",
    "passes": "in step {next}",
    "optimizer": "in step {next}'s update",
    "between steps": "after step {done}",
    "evaluation": "in evaluation or sampling after step {done}",
}


class Recovery:
    """Chooses which settings to change after an out-of-memory error, such as the micro-batch size.

    The changes are saved in the output folder, so that restarted ranks use them too.
    """

    def __init__(self, settings: Settings, storage: Storage) -> None:
        self.storage, self.path = storage, storage.root / RECOVERIES
        self.may_shard = settings.strategy == "auto"
        self.may_split = self.may_shard and settings.sequence_parallel is None
        # Without --auto_find_batch_size, recovery is on if the planner chooses the micro-batch size. If the user has
        # also named a strategy, recovery changes only the micro-batch size.
        is_on_by_default = settings.auto_find_batch_size is None and is_budget_open(settings)
        self.only_lowers_budget = is_on_by_default and not self.may_shard
        self.is_on = is_on_by_default or bool(settings.auto_find_batch_size and settings.do_train)
        self.entries: list[dict[str, Any]] = []
        # `follow` and `attach` set these as start-up proceeds.
        self._planned: Job | None = None
        self._trainer: StepTrainer | None = None
        self._longest_predicted: int | None = None

    def recall(self, job: Job) -> Job:
        """Return the job with any settings that were changed after an earlier out-of-memory error in this run.

        The changes are read from the output folder. All ranks call this together.
        """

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
            notify(f"This run ran out of memory before, so it takes {_as_flags(changes)}. See {self.path}.")
        return job

    def follow(self, job: Job) -> None:
        """Enable recovery from out-of-memory errors for `job`, if it is a training job.

        Call this once the planner has chosen the job's strategy and micro-batch size.
        """
        self._planned = job if job.train is not None else None

    def _changed(self, job: Job, changes: Changes) -> Job:
        values = {name: value for name, value in changes.items() if name not in _LAYOUT or self.may_shard}
        values |= {
            name: min(values[name], getattr(job.settings, name) or values[name]) for name in values.keys() & _SIZES
        }
        # Mark the flags as given by the user, so that the planner keeps them. The evaluation batch size is the
        # exception: if it counted as given, evaluation would lose its token budget.
        settings = replace(job.settings.updated(values), given=job.settings.given | (values.keys() - {_EVAL_BATCH}))
        if "strategy" not in values:
            return replace(job, settings=settings)
        strategy = with_split(PRESETS[values["strategy"]].with_sizes_of(job.strategy), settings)
        return replace(job, settings=settings, strategy=strategy)

    def attach(self, trainer: StepTrainer, longest_predicted: int | None) -> None:
        """Give this object the run's trainer, so that it can shrink micro-batches and save checkpoints.

        `longest_predicted` is the length of the longest row that the planner expects to fit in memory.
        """
        self._trainer, self._longest_predicted = trainer, longest_predicted
        if self.is_on:
            trainer.runner.shrink_micro_batches = lambda: self._shrink_micro_batches(trainer)

    def _shrink_micro_batches(self, trainer: StepTrainer) -> None:
        """After an out-of-memory error, give the running job smaller micro-batches.

        If smaller micro-batches are not the remedy, the run cannot continue in this process. In that case, save a
        checkpoint, and raise an error so that the run can restart with other settings.
        """
        changes = self._next_changes()
        if changes and changes.keys() <= _SIZES:
            notify(f"{self._what_happened()}. Going on with {self._describe(changes)}")
            self._record(changes, restarts=False)
            trainer.rank_model.job = self._changed(self._job, changes)
            return
        trainer.checkpointer.wait()
        saved = Checkpoint(folders.path_of(self.storage.root, self._steps_done))
        if self._steps_done > self._job.steps_done and (saved.damage() or not saved.state["resumable"]):
            trainer.checkpointer.save(with_optimizer=True)
        raise self._restart_error(changes)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """If the `with` block runs out of memory, save the settings to try next, and raise an error to restart."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            may_recover = self.is_on and (self._phase in _IN_A_STEP or not self.only_lowers_budget)
            if not (may_recover and self._planned and is_out_of_memory(error)):
                raise
            raise self._restart_error(self._next_changes()) from error

    def _restart_error(self, changes: Changes) -> Exception:
        """Save the changed settings, and return the error that ends this attempt at the run.

        The error restarts the ranks if that is possible, and otherwise tells the user how to resume. If `changes` is
        empty, the error says that the run does not fit.
        """
        if not changes and self.only_lowers_budget:
            return OutOfMemoryError(
                f"{self._what_happened()}, and smaller micro-batches would not help. Add --auto_find_batch_size to try "
                f"activation checkpointing and the like, which change no result. {self._what_would_fit()}"
            )
        if not changes:
            return OutOfMemoryError(f"{self._what_happened()}, and nothing is left to try. {self._what_would_fit()}")
        self._record(changes, restarts=True)
        if restart.may_restart():
            return restart.RestartError(
                f"{self._what_happened()}. Restarting with {self._describe(changes)}", self.storage.local
            )
        return OutOfMemoryError(
            f"{self._what_happened()}. Go on with the same command and --resume_from_checkpoint latest --output_dir "
            f"{shlex.quote(str(self.storage.root))}, which will take {self._describe(changes)}"
        )

    @property
    def _job(self) -> Job:
        assert self._planned
        return self._trainer.job if self._trainer else self._planned

    @property
    def _phase(self) -> str:
        return self._trainer.rank_model.phase if self._trainer else "start"

    @property
    def _steps_done(self) -> int:
        return max(self._trainer.progress.state.global_step if self._trainer else 0, self._job.steps_done)

    @property
    def _failed_rows(self) -> list[int]:
        """The row indices of the step that ran out of memory. Empty unless a forward or backward pass failed."""
        return self._trainer.runner.step_rows if self._trainer and self._phase in _IN_A_STEP else []

    def _what_happened(self) -> str:
        place = _PLACES[self._phase].format(done=self._steps_done, next=self._steps_done + 1)
        return f"Rank {self._job.world.rank} ran out of memory {place}"

    def _describe(self, changes: Changes) -> str:
        is_inexact = self._job.settings.is_rounded_coarsely or self._job.loaded.paths.is_noisy
        caveat = ", up to rounding and dropout's draws" if is_inexact else ""
        return f"{_as_flags(changes)}. The model will be the same{caveat}."

    def _next_changes(self) -> Changes:
        """Return the flag values to try after an out-of-memory error, or an empty dict if nothing is left to try.

        The usual order is smaller batches, then activation checkpointing, then more sharding. Sharding comes first if
        memory ran out while the model loaded or in the optimizer's update, because no activations exist at those times.
        """
        job, phase = self._job, self._phase
        settings, sharding = job.settings, self._more_sharding()
        speed_options_off = {
            name: False for name in MEMORY_FOR_SPEED if settings.value(name) and job.strategy.shards_gradients
        }
        # Before the first step, the reference model may be scoring validation or test rows.
        evaluates = phase == "evaluation" or (phase == "start" and bool(job.validation or job.test))
        smaller = {_EVAL_BATCH: settings.per_device_eval_batch_size // 2} if evaluates else {}
        if phase != "evaluation":
            smaller |= self._half_the_micro_batch()
        smaller = speed_options_off | {name: size for name, size in smaller.items() if size}
        if self.only_lowers_budget:
            return smaller
        if phase == "optimizer" or self._trainer is None:
            return sharding or smaller or self._more_recomputation()
        if phase == "evaluation":
            return smaller or self._turning_on("tiled_mlp") or sharding or self._more_splitting()
        offloading = self._turning_on("activation_offloading") if settings.recomputes else {}
        return smaller or self._more_recomputation() or sharding or offloading or self._more_splitting()

    def _half_the_micro_batch(self) -> dict[str, int]:
        """Return `{flag: value}`, a setting that makes the largest micro-batch half as large.

        The flag is --per_device_train_batch_size if the user has set the size in rows, and otherwise
        --micro_batch_tokens. The value is 0 if halving would not lower the peak memory.
        """
        job = self._job.with_training_rows()
        if _TRAIN_BATCH in job.settings.given and not job.settings.micro_batch_tokens:
            # The largest micro-batch may have fewer rows than the flag allows.
            row_tokens = job.token_budget(job.rows) // job.settings.per_device_train_batch_size
            return {_TRAIN_BATCH: math.ceil(job.most_tokens(job.rows, training=True) / row_tokens) // 2}
        layout = job.layout(job.token_budget(job.rows))
        # If steps sample their rows, `job` has worst-case rows, to which the failed step's indices do not apply.
        if self._failed_rows and job is self._job:
            steps = [np.array(self._failed_rows)]
        else:
            steps = StepsAhead(job, job.step_count()).worst(layout)
        planned = [batch for step in steps for share in plan_step(job.rows, step, layout) for batch in share]
        of_several_rows = [batch for batch in planned if len(batch.sequences) > job.task.sequences_per_row]
        largest = max((batch.computed_tokens for batch in of_several_rows), default=0)
        # A smaller budget would not lower the peak if a single row has twice the tokens of the largest micro-batch of
        # several rows, because a row cannot be split.
        would_help = 2 * largest > max(batch.computed_tokens for batch in planned)
        return {_BUDGET: largest // 2 if would_help else 0}

    def _more_recomputation(self) -> Changes:
        job = self._job
        is_open = job.settings.recomputed_every != 1 and not job.settings.given & CHECKPOINTING_FLAGS
        if not (is_open and job.meta_model().supports_gradient_checkpointing):
            return self._turning_on("tiled_mlp")
        # Go straight to recomputing every block, because each attempt costs a restart.
        return {"activation_checkpointing": True}

    def _turning_on(self, flag: str) -> Changes:
        """Return the change that turns on a memory-saving flag, which is `{flag: True}`.

        Return an empty dict if the flag already has a value, or if the model or the strategy does not support it.
        """
        job = self._job
        would_help = flag != "tiled_mlp" or mlps_of(job.meta_model())
        # The run restarts, and its planner then compiles the blocks only if this flag allows that.
        values = {flag: True} if "torch_compile" in job.settings.given else {flag: True, "torch_compile": False}
        if getattr(job.settings, flag) is None and would_help and _is_accepted(job, job.strategy, values):
            return {flag: True}
        return {}

    def _more_splitting(self) -> Changes:
        """Return the flag values that raise --sequence_parallel to the next size that the run supports.

        Return an empty dict if there is no such size.
        """
        job = self._job
        if not (self.may_split and job.task.is_causal and job.loaded.paths.packs):
            return {}
        for size in sequence_sizes(job.source.config):
            is_next = size > job.strategy.sequence_size and job.world.size % size == 0
            if is_next and _is_accepted(job, replace(job.strategy, sequence_size=size), {}):
                return {"strategy": job.strategy.name, "sequence_parallel": size}
        return {}

    def _more_sharding(self) -> Changes:
        """Return `{"strategy": name}` for the next strategy that shards or offloads more than the current one.

        Return an empty dict if there is no such strategy, or if --strategy is not `auto`.
        """
        job = self._job
        if not self.may_shard:
            return {}
        for name in _LEANER:
            other = PRESETS[name].with_sizes_of(job.strategy)
            # Offloading needs a compiler for the CPU optimizer, and sharding needs more than one rank.
            would_help = bool(native_ops.compiler()) if other.offloads else job.world.size > 1
            if would_help and _is_leaner(other, job.strategy) and _is_accepted(job, other, {}):
                return {"strategy": name}
        return {}

    def _record(self, changes: Changes, restarts: bool) -> None:
        job = self._job
        entry = {"step": self._steps_done, "phase": self._phase, "rank": job.world.rank, "restarted": restarts}
        self.entries.append(entry | {"changes": changes})
        # Several ranks may fail at once. Each writes the list with its own new entry, and the last write wins.
        temporary = (self.storage.local / RECOVERIES).with_suffix(f".{job.world.rank}.partial")
        with writing(RECOVERIES, self.storage.root):
            write_json(temporary, self.entries)
            temporary.replace(self.storage.local / RECOVERIES)
            self.storage.push()

    def _what_would_fit(self) -> str:
        job, advice = self._job, "`ds-toolkit plan` with the same flags lists what would fit, such as --lora_rank."
        rows = (job.validation or job.test or job.rows) if self._phase == "evaluation" else job.rows
        sizes, trained = rows.sequences.row_tokens, self._trainer.runner.longest_trained_row if self._trainer else 0
        indices = np.array(self._failed_rows) if self._failed_rows else np.arange(len(rows))
        longest = int(indices[sizes[indices].argmax()])
        text = f"The longest row is {rows.place_of(longest)}, with {sizes[longest]:,} tokens."
        if 0 < trained < sizes[longest]:
            text += f" Rows of {trained:,} have trained, so that --max_length should fit."
        elif self._longest_predicted:
            text += f" --max_length {self._longest_predicted} is predicted to fit."
        return f"{text} {advice}"


def _is_accepted(job: Job, strategy: Strategy, values: Changes) -> bool:
    """Return whether this strategy and these flags are compatible with the job."""
    try:
        replace(job, strategy=strategy, settings=job.settings.updated(values))
    except UserError:
        return False
    return True


def _is_leaner(other: Strategy, strategy: Strategy) -> bool:
    """Return whether the strategy `other` needs less device memory than `strategy`.

    If `strategy` uses pipeline or tensor parallelism, the result is true only if `other` uses ZeRO-3.
    """
    is_sharded_as_far = other.zero_stage >= (3 if strategy.is_split else strategy.zero_stage)
    return is_sharded_as_far and (other.offloads, other.zero_stage) > (strategy.offloads, strategy.zero_stage)


def _as_flags(changes: Changes) -> str:
    return " ".join(word for name, value in changes.items() for word in flag_words(name, value))
