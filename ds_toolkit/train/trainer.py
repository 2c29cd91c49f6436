"""The Hugging Face Trainer, with one dataloader item as one optimizer step of any number of micro-batches."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import PrinterCallback, ProgressCallback, TrainingArguments

from ds_toolkit.batching.steps import Batch, Position, Step, StepBuilder
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.checks.comparison import Comparison
from ds_toolkit.compat.deepspeed.autotp import looking_inside_adapters
from ds_toolkit.compat.deepspeed.block_gather import gathering_by_block
from ds_toolkit.compat.deepspeed.mixed_precision import allow_fp16_on_cpu, sum_gradients_in_fp32
from ds_toolkit.compat.deepspeed.zero3 import outside_training
from ds_toolkit.compat.transformers.trainer import OpenTrainer, config_left_alone, prepare_for_inference
from ds_toolkit.data.images import require_unchanged
from ds_toolkit.data.rows import Rows
from ds_toolkit.distributed import signals
from ds_toolkit.errors import NotFiniteError, StoppedError, is_shared
from ds_toolkit.models.experts import release_gathered_experts
from ds_toolkit.models.inspect.blocks import blocks_of
from ds_toolkit.parallel.experts import ExpertShards
from ds_toolkit.tasks.task import Obstacles, StepContext
from ds_toolkit.train import verification
from ds_toolkit.train.arguments import SchedulerFactory
from ds_toolkit.train.checkpointing import Checkpointer
from ds_toolkit.train.early_stopping import EarlyStopping
from ds_toolkit.train.evaluation import Evaluator
from ds_toolkit.train.fp32_weights import keeping_fp32_weights
from ds_toolkit.train.hooks import OwedEvaluation, Supervisor
from ds_toolkit.train.job import Job
from ds_toolkit.train.kernels import NO_BLOCKS, Kernels, without_cudnn_attention
from ds_toolkit.train.loader import StepLoader
from ds_toolkit.train.loss_scale import LossScale
from ds_toolkit.train.lr_schedule import Schedule
from ds_toolkit.train.meter import Meter
from ds_toolkit.train.metric_sums import MetricSums
from ds_toolkit.train.optimizer_shards import optimizer_shards
from ds_toolkit.train.parameter_groups import regroup
from ds_toolkit.train.passes import ForwardBatches, Tracker
from ds_toolkit.train.phase import Phase
from ds_toolkit.train.reference import ReferencePass
from ds_toolkit.train.runner import StepRunner, TorchRunner, ZeroRunner
from ds_toolkit.train.state import State
from ds_toolkit.train.stopping import ErrorsAsItems, HoldingHandler, Stopping, raised_if_error
from ds_toolkit.utils.out_of_memory import Splitter
from ds_toolkit.utils.waiting import waiting


class StepTrainer(OpenTrainer):
    """Trains a job one step of rows at a time, under DDP, ZeRO or in one process."""

    model: Any
    optimizer: Any
    schedule: Schedule
    checkpointer: Checkpointer
    reference: ReferencePass
    expert_shards: ExpertShards | None = None

    def __init__(
        self, model: Any, arguments: TrainingArguments, job: Job, track: Tracker, scheduler: SchedulerFactory | None
    ) -> None:
        self.job, self.scheduler_factory = job, scheduler
        self.evaluator = Evaluator(job, partial(self._stoppable, track), Splitter(may_split=not job.ranks_share_passes))
        self.meter = Meter(job.devices, self.rank_state, job.settings.memory_limit_bytes)
        # Losses and gradient norms, never reset, so that one non-finite step leaves it non-finite.
        self.loss_so_far = torch.zeros((), device=job.world.device)
        self.learning_rate = 0.0
        self.position = Position()
        self.stopping = Stopping(job.world)
        self.phase = Phase()
        # What was changed because memory ran out.
        self.recoveries: list[dict[str, Any]] = []
        self.loss_scale = LossScale.from_config((job.ds_config or {}).get("fp16", {})) if arguments.fp16 else None
        self.kernels, self.metric_sums = Kernels(), MetricSums()
        self._forward_batches: ForwardBatches | None = None
        with config_left_alone(model):
            super().__init__(model, arguments, eval_dataset=job.validation)
        if arguments.fp16 and arguments.use_cpu and not job.strategy.uses_deepspeed:
            allow_fp16_on_cpu(self.accelerator)
        self.checkpointer = Checkpointer(self)
        self.callback_handler = HoldingHandler(self.callback_handler, self.stopping)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.add_callback(self.meter)
        self.add_callback(Supervisor(self))
        self.early_stopping = EarlyStopping(job.settings)
        self.add_callback(self.early_stopping)

    @property
    def network(self) -> Any:
        """The Hugging Face model, without any engine's wrapping."""
        return self.model

    def whole_network(self) -> AbstractContextManager[None]:
        """A context in which `network` lists every parameter, though perhaps without its data."""
        return nullcontext()

    def rank_state(self) -> State:
        return State(self.network, self.optimizer, self.job.strategy)

    def set_job(self, job: Job) -> None:
        """Go on with other rows or other batch sizes. The engine and the optimizer's state stay."""
        self.job, self.evaluator = job, replace(self.evaluator, job=job)
        self.eval_dataset, self._forward_batches = job.validation, None

    def train(self, *arguments: Any, **options: Any) -> Any:
        self.stopping.failure = None
        if self.job.resumed and self.job.resumed.state.get("evaluation_due") and self.job.validation is not None:
            # Last, since the other callbacks must have begun.
            self.add_callback(OwedEvaluation(self))
        with self.meter.watching_set_up(), without_cudnn_attention():
            output = super().train(*arguments, **options)
        self.stopping.raise_if_failed()
        return output

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        """Count epochs and steps from where the run stands. A resumed one may have other rows or another batch."""
        _, *others, max_steps = super().set_initial_training_values(args, dataloader)
        order, done, began = dataloader.sampler, self.job.steps_done, self.job.began
        self.position = order.start
        passed = (order.start.epoch + 1) * len(order) - order.steps_from(order.start)
        left = max_steps - (done - began.step if args.max_steps > 0 else passed - began.epoch * len(order))
        # The Trainer looks at `max_steps` only after a step, so a finished run must have no epoch to enter.
        return (-(-(passed + left) // len(order)) if left > 0 else 0, *others, done + max(0, left))

    def start_position(self) -> tuple[int, int]:
        self.state.global_step = self.job.steps_done
        if self.job.resumed:
            self.checkpointer.restore_progress(self.job.resumed)
        order = self.job.step_order()
        return order.start.epoch, len(order) - order.steps_from(order.start)

    @contextmanager
    def making_engine(self) -> Iterator[None]:
        job, gathers = self.job, self.job.strategy.shards_parameters
        self.expert_shards = ExpertShards(self.network) if job.strategy.shards_experts else None
        with (
            keeping_fp32_weights(self),
            gathering_by_block(blocks_of(self.network)) if gathers else nullcontext(),
            looking_inside_adapters() if job.strategy.shards_tensors else nullcontext(),
        ):
            yield
        if self.expert_shards:
            job.world.on_every_rank(partial(self.expert_shards.verify, Comparison(job.settings, job.world)))
        if gathers and not job.settings.torch_compile:
            release_gathered_experts(self.network)

    def prepare_engine_for_training(self) -> None:
        if self.job.strategy.uses_deepspeed and self.job.settings.precision != "fp32":
            sum_gradients_in_fp32(self.model_wrapped)

    def start_without_training(self) -> None:
        with self.making_engine():
            prepare_for_inference(self)
        self.verify_task()

    def verify_task(self) -> None:
        """Check the task's loss and fast paths on the real model.

        This needs the engine, since sharded weights cannot run without it.
        """
        with self.inferring():
            verification.verify_task(self.job, self.network)
            self.kernels.choose(self.job, self.network)

    def verify_lengths(self, *splits: Rows | None) -> None:
        """Check the model at the sizes of these rows. Sizes that have passed are not tried again."""
        with self.inferring():
            verification.verify_lengths(self.job, [rows for rows in splits if rows is not None])

    def fast_paths(self) -> Obstacles:
        gathering = None if blocks_of(self.network) else NO_BLOCKS
        if not self.job.strategy.shards_parameters:
            gathering = "only ZeRO-3 gathers parameters"
        coalescing = None if self.job.coalesces else "it was not asked for, and no plan shows both room and a gain"
        if not self.job.strategy.shards_gradients:
            coalescing = "only ZeRO-2 and ZeRO-3 would exchange gradients for each micro-batch"
        engine = {"block_gather": gathering, "coalesced_reduction": coalescing}
        return self.job.task.fast_paths() | self.kernels.obstacles | engine

    @contextmanager
    def forward_only(self) -> Iterator[None]:
        with torch.no_grad(), outside_training(self.model_wrapped):
            yield

    @contextmanager
    def inferring(self) -> Iterator[None]:
        self.model.eval()
        with self.accelerator.autocast(), self.forward_only(), without_cudnn_attention(), self.kernels.tiled():
            yield

    @contextmanager
    def as_reference(self) -> Iterator[Job]:
        """A context in which the model runs with the weights that training started from."""
        with self.checkpointer.at_start(), self.inferring():
            yield self.job

    def leave_start(self) -> None:
        """Keep what is needed of the weights that training starts from, and take up any checkpoint."""
        self.checkpointer.leave_start()
        if checkpoint := self.job.resumed:
            self.checkpointer.restore(checkpoint)

    def own_state(self) -> dict[str, Any]:
        """What a subclass adds to a checkpoint's state. All ranks call this together."""
        return {}

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skip no batches, since the sampler knows where it starts."""
        return dataloader

    def step_builder(self) -> Any:
        """What the loader asks for each step, by the indices of its rows."""
        job = self.job
        assert job.train is not None
        budget = job.token_budget(job.train)
        return StepBuilder(job.train, job.task.collate, lambda: job.layout(budget), job.dims.replica)

    def get_train_dataloader(self) -> StepLoader:
        job, arguments = self.job, self.args
        has_workers = arguments.dataloader_num_workers > 0
        return StepLoader(
            ErrorsAsItems(self.step_builder()),
            ahead_for=None if job.task.reads_through_user_code else job.world.device,
            sampler=job.step_order(),
            batch_size=None,
            num_workers=arguments.dataloader_num_workers,
            pin_memory=arguments.dataloader_pin_memory,
            prefetch_factor=arguments.dataloader_prefetch_factor,
            persistent_workers=arguments.dataloader_persistent_workers and has_workers,
            multiprocessing_context="fork" if has_workers else None,
            worker_init_fn=signals.shield_loader_worker,
        )

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        try:
            return super().get_batch_samples(map(raised_if_error, epoch_iterator), num_batches, device)
        except Exception as error:
            # The ranks that have their step come to the same check before they begin it.
            self.stopping.hold(error)
            self.stopping.raise_if_failed()
            raise

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self.job.step_order().global_batch_size

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        # The Trainer knows norms by a few names, and would decay one that is called `norm_f`.
        exempt = [module for module in model.modules() if type(module).__name__.endswith("Norm")]
        kept = {parameter for module in exempt for parameter in module.parameters(recurse=False)}
        if (self.is_deepspeed_enabled or self.job.source.processor) and self.args.weight_decay:
            # PyTorch passes over a parameter without a gradient. ZeRO gives it one of zeros, and would decay it.
            kept.update(self.job.task.unreached_parameters(self.network))
        decayed = set(super().get_decay_parameter_names(model))
        return [name for name, parameter in model.named_parameters() if name in decayed and parameter not in kept]

    def create_optimizer(self, model: Any = None) -> Any:
        if self.optimizer is None:
            regroup(super().create_optimizer(model), self.network, self.job)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        num_training_steps -= self.job.began.step
        if self.scheduler_factory is not None:
            self.lr_scheduler = self.scheduler_factory(optimizer or self.optimizer, num_training_steps)
        return super().create_scheduler(num_training_steps, optimizer)

    def runner_class(self) -> type[StepRunner]:
        return ZeroRunner if self.job.strategy.uses_deepspeed else TorchRunner

    def runner(self) -> StepRunner:
        """A runner for the job as it is now."""
        return self.runner_class()(
            self.job,
            self.model_wrapped,
            self.rank_state().outer,
            self.args.max_grad_norm,
            self.kernels,
            self.phase,
            self.loss_scale,
            self.announce_update,
        )

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        step: Step = inputs
        self.meter.step, self.checkpointer.current = step, None
        # Not the scheduler's word for it, which DeepSpeed's schedulers have wrong after a resume.
        self.learning_rate = float(self.optimizer.param_groups[0]["lr"])
        result = self.runner().run(step, self._context_of(step), self.state.global_step)
        self.note_update(result.grad_norm)
        self.position = self.job.step_order().after(self.position, step["rows"])
        self.metric_sums.merge(result.metrics)
        self.loss_so_far += result.loss + result.grad_norm.to(self.loss_so_far)
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()
        return result.loss

    def try_step(self, model: nn.Module, step: Step) -> None:
        """Take the memory that this step would, and learn nothing."""
        self.runner().rehearse(step, self._context_of(step))

    def _context_of(self, step: Step) -> StepContext:
        indices = np.array(step["indices"])

        def batches_of(rows: Rows) -> list[Batch]:
            if self._forward_batches is None or self._forward_batches.rows is not rows:
                self._forward_batches = ForwardBatches(self.job, rows, training=True)
            return self._forward_batches.of(indices)

        return StepContext(self.job.world, self.job.rows, indices, self.forward_only, batches_of)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "loss" in logs:
            self._require_finite_loss()
            tally = self.meter.take_unlogged()
            logs |= {"learning_rate": self.learning_rate, "tokens": tally.tokens, "seconds": tally.seconds}
            logs["computed_tokens"] = tally.computed_tokens
            if self.loss_scale:
                logs |= self.loss_scale.take_log()
            logs |= {name: mean for name, mean in self.metric_sums.means(self.job).items() if name not in logs}
            self.metric_sums = MetricSums()
        # The Trainer cannot count operations in a step of micro-batches.
        logs.pop("total_flos", None)
        super().log(logs, start_time)
        if "train_runtime" in logs:
            # Next, the best weights may take the place of the last ones.
            self.stopping.raise_if_failed()

    def require_finite(self) -> None:
        """Stop all ranks unless the weights are sound enough to save. An update may overflow after a finite step."""
        self._require_finite_loss()
        sums = [
            shard.master.detach().reshape(-1)[at : at + length].sum()
            for shards in optimizer_shards(self.rank_state(), changes_them=False)
            for shard in shards
            for _, _, at, length in shard.fragments
        ]
        self._stop_unless(all(each.isfinite() for each in sums), "The weights")

    def _require_finite_loss(self) -> None:
        """Stop all ranks if any step so far was not finite. It waits for the device, so only logs and saves ask."""
        with waiting():
            is_finite = math.isfinite(self.loss_so_far.item())
        self._stop_unless(is_finite, "The loss or its gradient")

    def _stop_unless(self, is_finite: bool, what: str) -> None:
        if self.job.world.maximum(not is_finite):
            advice = "Lower --learning_rate, or train without --fp16" if self.args.fp16 else "Lower --learning_rate"
            raise NotFiniteError(
                f"{what} stopped being finite by step {self.state.global_step}, and no model was saved after that. "
                f"{advice}."
            )

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        assert self.job.validation is not None
        self._require_finite_loss()
        scores, _ = self.assess(self.job.validation, bool(self.job.settings.predict_with_generate))
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def assess(self, rows: Rows, generate: bool) -> tuple[dict[str, float], list[Any]]:
        if self.job.source.processor:
            # Within a batch, the other ranks may be waiting for this one in a pass, and could not save.
            own = rows.values("images")[self.job.world.rank :: self.job.world.size]
            self.job.world.on_every_rank(lambda: require_unchanged(chain.from_iterable(own)))
        self.reference.complete(self.job, [rows])
        with self.evaluating(rounds_have_collectives=self.job.ranks_share_passes):
            verification.verify_lengths(self.job, [rows])
            return self.evaluator.assess(self.network, rows, generate)

    @contextmanager
    def evaluating(self, rounds_have_collectives: bool) -> Iterator[None]:
        """A context for an evaluation's passes, after whose error the ranks stay in step if they can."""
        with self.phase.during("evaluation"), self.inferring(), self.stopping.sharing_errors(rounds_have_collectives):
            yield

    def _stoppable(self, track: Tracker, positions: range, description: str) -> Iterator[int]:
        return self.stopping.rounds(track(positions, description), self.state.global_step)

    def has_work_to_save(self, error: Exception) -> bool:
        """Whether this error has left all ranks between two steps, with weights that a checkpoint should keep."""
        if isinstance(error, StoppedError):
            return bool(self.state.global_step)
        # Before its first step, a resumed run may not have read its checkpoint yet.
        has_trained = self.state.global_step > self.job.steps_done
        return has_trained and is_shared(error) and not isinstance(error, NotFiniteError)

    def save_after(self, error: Exception) -> Checkpoint | None:
        """Save the work that an error has left. If that fails too, the error gets a note of it."""
        if (current := self.checkpointer.current) and current.step != self.state.global_step:
            # Training is over, and these are the best step's weights.
            return current
        try:
            return self.checkpointer.save(with_optimizer=True)
        except Exception as failure:
            if isinstance(error, StoppedError) or not (is_shared(failure) or isinstance(failure, NotFiniteError)):
                raise
            if str(failure) != str(error):
                error.add_note(f"The steps since the last checkpoint could not be saved. {failure}")
            return None
