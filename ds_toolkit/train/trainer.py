"""The Hugging Face Trainer, adapted so that one dataloader item is one optimizer step of any number of micro-batches.

The Trainer wraps the model, builds the optimizer and the scheduler, and calls callbacks and trackers.
`StepRunner.train_step` runs each step, `Progress` makes the log lines, and `Checkpointer` saves.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainingArguments

from ds_toolkit.checkpoints.storage import Disk
from ds_toolkit.compat.deepspeed.mixed_precision import allow_fp16_on_cpu
from ds_toolkit.compat.deepspeed.zero3 import outside_training
from ds_toolkit.compat.transformers.recomputation import offload_checkpoints, stop_backward_at_frozen_layers
from ds_toolkit.compat.transformers.trainer import OpenTrainer
from ds_toolkit.data import audio, images
from ds_toolkit.data.rows import Rows
from ds_toolkit.distributed import signals
from ds_toolkit.errors import StoppedError
from ds_toolkit.train.engine.building import adapting_engine
from ds_toolkit.train.engine.kernels import without_cudnn_attention
from ds_toolkit.train.engine.parameter_groups import exempt_from_decay, regroup
from ds_toolkit.train.evaluation.early_stopping import EarlyStopping
from ds_toolkit.train.evaluation.evaluator import Evaluator, Tracker
from ds_toolkit.train.goodput import Goodput
from ds_toolkit.train.job import Job
from ds_toolkit.train.reference import ReferencePass
from ds_toolkit.train.saving.checkpointer import Checkpointer
from ds_toolkit.train.step.loader import StepLoader
from ds_toolkit.train.step.lr_schedule import SchedulerFactory
from ds_toolkit.train.step.meter import Meter
from ds_toolkit.train.step.progress import Progress
from ds_toolkit.train.step.runner import StepRunner
from ds_toolkit.train.step.source import seed_step
from ds_toolkit.train.step.stopping import CollectiveCallback, ErrorsAsItems, HoldingHandler
from ds_toolkit.train.stragglers import Stragglers
from ds_toolkit.utils.host_heap import release_free_memory, tune_for_tensors
from ds_toolkit.utils.out_of_memory import BatchSplitter
from ds_toolkit.utils.urls import at_url, is_url

# These trackers upload checkpoints only if an environment variable asks for it.
_UPLOAD_SWITCHES = {"WandbCallback": "WANDB_LOG_MODEL", "MLflowCallback": "HF_MLFLOW_LOG_ARTIFACTS"}


class StepTrainer(OpenTrainer):
    """The Trainer subclass that trains and evaluates every task, in one process or under DDP or DeepSpeed."""

    optimizer: Any
    reference: ReferencePass

    def __init__(
        self, runner: StepRunner, arguments: TrainingArguments, track: Tracker, scheduler: SchedulerFactory | None
    ) -> None:
        self.runner, self.source, self.rank_model = runner, runner.source, runner.model
        self.network, self.inferring, self.stopping = runner.model.network, runner.model.inferring, self.source.stopping
        self._track, self._scheduler_factory, job = track, scheduler, self.job
        self._splitter = BatchSplitter(may_split=not job.ranks_share_passes)
        self.meter = Meter(runner.devices, self.rank_model.state, job.settings.memory_limit_bytes)
        self.progress = Progress(runner, self.meter)
        self.goodput = Goodput(self.meter)
        storage = Disk(Path(str(arguments.output_dir)))
        self.checkpointer = Checkpointer(self.rank_model, self.progress, self.goodput, storage)
        self.early_stopping = EarlyStopping(job.settings)
        # Tells the user what the run is doing before its first step.
        self.show_phase: Callable[[str], None] = lambda _: None
        # The changes that `Recovery` has made after out-of-memory errors, for run.json.
        self.recoveries: list[dict[str, Any]] = []
        super().__init__(self.rank_model.module, arguments, eval_dataset=job.validation)
        self.rank_model.engine, self.rank_model.autocast = self.model_wrapped, self.accelerator.autocast
        if arguments.fp16 and arguments.use_cpu and not job.strategy.uses_deepspeed:
            allow_fp16_on_cpu(self.accelerator)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        # The checkpointer is first, so that a checkpoint is complete when the other callbacks get `on_save`.
        ours = [self.meter, self.progress, _AtTrainBegin(self._begin), self.early_stopping]
        ours += [self.goodput, Stragglers(job.world)]
        callbacks = [self.checkpointer, *self.callback_handler.callbacks, *ours]
        self.callback_handler = HoldingHandler(self.callback_handler, callbacks, self.stopping)

    @property
    def job(self) -> Job:
        return self.rank_model.job

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.job, self.track, self._splitter)

    def track(self, rounds: range, description: str) -> Iterator[int]:
        """Iterate over `rounds` with a progress bar.

        Before each iteration, all ranks stop together if any rank has failed or has received a stop signal.
        """
        return self.stopping.rounds(self._track(rounds, description), self.state.global_step)

    # Starting.

    def train(self, *arguments: Any, **options: Any) -> Any:
        self.stopping.failure = None
        # Only rank 0 may have a tracker.
        reads = any(_may_read_checkpoints(each) for each in self.callback_handler.callbacks if each is not self.meter)
        self.checkpointer.is_read_on_save = bool(self.job.world.maximum(reads))
        with self.meter.watching_set_up(), without_cudnn_attention(), self.at_train_begin(self._evaluate_if_due):
            try:
                output = super().train(*arguments, **options)
            except Exception as error:
                self.checkpointer.wait_after(error)
                raise
        self.source.end()
        self.checkpointer.wait()
        self.stopping.raise_if_failed()
        return output._replace(training_loss=output.metrics["train_loss"])

    def start_without_training(self) -> None:
        """Build the engine for inference, and run the start-up checks."""
        if not self.rank_model.stage:
            self.prepare_for_inference()
        self.show_phase("checking the model")
        self.runner.verify()

    @contextmanager
    def at_train_begin(self, action: Callable[[], None]) -> Iterator[None]:
        """Within the `with` block, add a callback that calls `action` on `on_train_begin`.

        The callback runs after the callbacks that were added earlier.
        """
        callback = _AtTrainBegin(action)
        # `add_callback` would warn about a second callback of the same class.
        self.callback_handler.callbacks.append(callback)
        try:
            yield
        finally:
            self.remove_callback(callback)

    @contextmanager
    def building_engine(self) -> Iterator[None]:
        self.show_phase("setting up the optimizer and the strategy")
        with adapting_engine(self.rank_model):
            yield
            self.rank_model.engine, self.rank_model.optimizer = self.model_wrapped, self.optimizer

    def restore_state(self) -> None:
        self.progress.restore_state(self.state, self.args)

    def _begin(self) -> None:
        """Check the model, compute the reference model's log-probabilities, and load the checkpoint to resume from."""
        job = self.job
        if job.settings.recomputes and not job.settings.is_reentrant:
            stop_backward_at_frozen_layers(self.network)
        if job.settings.offloads_activations:
            offload_checkpoints(self.network)
        if not self.reuses_engine:
            release_free_memory()
        if job.world.device.type == "cpu":
            tune_for_tensors()
        # ZeRO-3 gathers a small model once for all checks.
        with outside_training(self.rank_model.engine):
            if not self.reuses_engine:
                self.show_phase("checking the model")
                self.runner.verify()
            # Check the validation rows now too. At the first evaluation, the next step's batches are already built.
            self.source.verify_lengths(job.train, job.validation)
        # The next two calls need the starting weights, so they come before the checkpoint is loaded.
        self.source.begin()
        try:
            self.reference.complete(job, [*job.splits.values()])
        except StoppedError:
            # A `Model` can be used after a stop, and its next call continues from the checkpoint's step.
            self.checkpointer.begin()
            raise
        self.checkpointer.begin()

    def _evaluate_if_due(self) -> None:
        """On a resume, run the evaluation that was due when the checkpoint was saved."""
        if self.job.resumed and self.job.resumed.state.get("evaluation_due") and self.job.validation is not None:
            self.control.should_evaluate = True
            self._log_evaluate_and_save()

    # The loop.

    def train_epoch(self, loader: StepLoader, epochs_done: int) -> None:
        # A callback may have stopped the run before its first step.
        if not self.control.should_training_stop:
            for loaded, epochs, ends_epoch in self.source.steps_of_epoch(loader, epochs_done, self._loader_for):
                # Seed for `on_step_begin`, so that callbacks draw the same random numbers after a resume. The runner
                # seeds again for the step's passes.
                seed_step(self.job, self.state.global_step)
                self._notify("on_step_begin")
                # The previous step has been logged and saved by now, so this is where a run can stop cleanly.
                with self.stopping.holding():
                    self.checkpointer.check()
                self.stopping.check(self.state.global_step)
                self.training_step(self.model_wrapped, loaded)
                self._notify("on_optimizer_step")
                self.progress.schedule.after_step()
                self.model_wrapped.zero_grad()
                self.state.global_step += 1
                self.state.epoch = epochs
                self._notify("on_step_end")
                self._log_evaluate_and_save()
                if self.control.should_epoch_stop or self.control.should_training_stop:
                    break
                # The epoch's own evaluation and checkpoint come first.
                if not ends_epoch:
                    self._save_by_clock()
            self._notify("on_epoch_end")
            self._log_evaluate_and_save()
            self._save_by_clock()
        if self.control.should_training_stop:
            self.checkpointer.wait()
        if self.control.should_training_stop and self.args.logging_strategy != "no":
            # If an evaluation has stopped the run, the steps before it may still lack their log line.
            self.control.should_log, self.progress.grad_norm = True, None
            self._log_evaluate_and_save()

    def _save_by_clock(self) -> None:
        if not self.control.should_training_stop and self.checkpointer.save_if_due(not self.args.save_only_model):
            self.meter.restart_clock()

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Run all micro-batches of one optimizer step. Unlike the stock method, this also updates the weights."""

        def before_update() -> None:
            # The update changes the weights, so from here on the last checkpoint no longer has the current weights.
            self.checkpointer.current = None
            self._notify("on_pre_optimizer_step")

        result = self.runner.train_step(inputs, self.state, self.args.max_grad_norm, before_update)
        self.progress.add(result)
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()
        return result.loss

    def _notify(self, event: str) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control)

    def _log_evaluate_and_save(self) -> None:
        """Log, evaluate and save, each only if the callbacks have requested it in `control`."""
        if self.control.should_log and self.state.global_step > self.progress.logged_step:
            self.log(self.progress.take_log(self.args))
        if self.control.should_evaluate:
            metrics = self.evaluate()
            is_best = self.record_if_best(metrics)
            if self.progress.schedule.follows_metric:
                name = str(self.args.metric_for_best_model).removeprefix("eval_")
                self.progress.schedule.after_evaluation(metrics[f"eval_{name}"])
            if self.args.save_strategy == "best":
                self.control.should_save = is_best
            elif is_best and self.args.load_best_model_at_end:
                self.control.should_save = True
        if self.control.should_save:
            self._notify("on_save")

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        is_summary = "train_runtime" in logs
        if is_summary:
            # The stock Trainer has counted neither the operations nor the losses of the runner's steps.
            del logs["total_flos"]
            logs["train_loss"] = self.progress.mean_loss()
        super().log(logs, start_time)
        if is_summary:
            # Raise any held error now, before the best checkpoint's weights replace those of the last step.
            self.stopping.raise_if_failed()

    def load_best_weights(self) -> None:
        name = str(self.state.best_model_checkpoint)
        self.checkpointer.load_weights(at_url(name) if is_url(name) else Path(name))

    # Evaluation.

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Score the job's validation rows, log the scores and pass them to the callbacks."""
        assert self.job.validation is not None
        self.progress.require_finite_loss()
        scores, _ = self.assess(self.job.validation, bool(self.job.settings.predict_with_generate))
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def assess(self, rows: Rows, generate: bool) -> tuple[dict[str, float], list[Any]]:
        """Return the scores and the predictions for any rows, without logging them."""
        job = self.job
        if job.source.processor or job.source.speech:
            # Check first that no image or clip is missing or changed. If that error came inside a batch, other ranks
            # could be stuck in a collective and unable to save.
            column, check = (
                ("clips", audio.require_unchanged) if job.source.speech else ("images", images.require_unchanged)
            )
            files = rows.values(column)[job.world.rank :: job.world.size]
            job.world.on_every_rank(lambda: check(chain.from_iterable(files)))
        self.reference.complete(job, [rows])
        with self.goodput.timing("evaluation"):
            return self.source.assess(self.evaluator, rows, generate, self.state)

    # The dataloader, the optimizer and the scheduler.

    def get_train_dataloader(self) -> StepLoader:
        return self._loader_for(self.source.loader_dataset(), self.job.step_order())

    def _loader_for(self, dataset: Any, steps: Iterable[Any]) -> StepLoader:
        job, arguments = self.job, self.args
        has_workers = arguments.dataloader_num_workers > 0
        return StepLoader(
            ErrorsAsItems(dataset),
            # A plain module's dataset is the user's code. It may draw random numbers, so it must not race with a step.
            ahead_for=job.world.device if job.task.has_tokens else None,
            sampler=steps,
            batch_size=None,
            num_workers=arguments.dataloader_num_workers,
            pin_memory=arguments.dataloader_pin_memory,
            prefetch_factor=arguments.dataloader_prefetch_factor,
            persistent_workers=arguments.dataloader_persistent_workers and has_workers,
            multiprocessing_context="fork" if has_workers else None,
            worker_init_fn=signals.shield_loader_worker,
        )

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        """Return the Trainer's initial values, with the number of epochs and `max_steps` corrected for a resumed run.

        A resumed run may have other rows or another batch size than before. The remaining epochs and steps are
        therefore counted from the current position in the data.
        """
        _, *others, max_steps = super().set_initial_training_values(args, dataloader)
        order, done, began = dataloader.sampler, self.job.steps_done, self.job.began
        done_in_epoch = len(order) - order.steps_from(order.start)
        if args.max_steps > 0:
            left = max_steps - (done - began.step)
        else:
            left = max_steps - (order.start.epoch - began.epoch) * len(order) - done_in_epoch
        # `max_steps` is compared only after a step, so a finished run must have no epoch left to enter.
        epochs = math.ceil((done_in_epoch + left) / len(order)) if left > 0 else 0
        # A stream's epochs have an unknown number of steps. The run ends at `max_steps` in any case.
        epochs = left + 1 if epochs and self.job.stream else epochs
        return epochs, *others, done + max(0, left)

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self.job.step_order().global_batch_size

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        decayed = set(super().get_decay_parameter_names(model))
        exempt = exempt_from_decay(self.rank_model, self.args.weight_decay)
        return [name for name, parameter in model.named_parameters() if name in decayed and parameter not in exempt]

    def create_optimizer(self, model: Any = None) -> Any:
        if self.optimizer is None:
            regroup(super().create_optimizer(model), self.rank_model)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        num_training_steps -= self.job.began.step
        if self._scheduler_factory is not None:
            self.lr_scheduler = self._scheduler_factory(optimizer or self.optimizer, num_training_steps)
        return super().create_scheduler(num_training_steps, optimizer)


def _may_read_checkpoints(callback: TrainerCallback) -> bool:
    """Return whether a tracker or a user's callback may read the new checkpoint in its `on_save`."""
    if variable := _UPLOAD_SWITCHES.get(type(callback).__name__):
        return variable in os.environ
    return not isinstance(callback, CollectiveCallback) and type(callback).on_save is not TrainerCallback.on_save


@dataclass(eq=False)
class TrainerHook(CollectiveCallback):
    """A base class for callbacks that need the `StepTrainer`. Such a callback may run collectives."""

    trainer: StepTrainer


@dataclass(eq=False)
class _AtTrainBegin(CollectiveCallback):
    """Calls a function once the engine exists, before the first step."""

    action: Callable[[], None]

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.action()
