"""The Hugging Face Trainer, with one dataloader item as one optimizer step of any number of micro-batches."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import PrinterCallback, ProgressCallback, TrainingArguments

from ds_toolkit.compat.autotp import looking_inside_adapters
from ds_toolkit.compat.block_gather import gathering_by_block
from ds_toolkit.compat.trainer import OpenTrainer, config_left_alone, mark_last_micro_batch, prepare_for_inference
from ds_toolkit.compat.zero3 import gathering_once, outside_training
from ds_toolkit.data.rows import Rows
from ds_toolkit.data.steps import Batch, Position, Step, StepBuilder
from ds_toolkit.distributed import signals
from ds_toolkit.engines import verification
from ds_toolkit.engines.arguments import SchedulerFactory
from ds_toolkit.engines.checkpointing import Checkpointer
from ds_toolkit.engines.early_stopping import EarlyStopping
from ds_toolkit.engines.evaluation import Evaluator
from ds_toolkit.engines.hooks import OwedEvaluation, Supervisor
from ds_toolkit.engines.job import Job
from ds_toolkit.engines.kernels import NO_BLOCKS, Kernels, without_cudnn_attention
from ds_toolkit.engines.loader import StepLoader
from ds_toolkit.engines.meter import Meter
from ds_toolkit.engines.metric_sums import MetricSums
from ds_toolkit.engines.parameter_groups import regroup
from ds_toolkit.engines.passes import ForwardBatches, Tracker
from ds_toolkit.engines.reference import ReferencePass
from ds_toolkit.engines.schedule import Schedule
from ds_toolkit.engines.state import State
from ds_toolkit.errors import StoppedError, ToolkitError
from ds_toolkit.models.blocks import blocks_of
from ds_toolkit.models.experts import release_gathered_experts
from ds_toolkit.parallel.experts import ExpertShards
from ds_toolkit.tasks.base import Obstacles, StepContext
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
        self.stop_signal = 0
        # What it is doing, which says what to change if memory runs out, and the changes so far.
        self.phase, self.recoveries = "start", list[dict[str, Any]]()
        self.kernels, self.metric_sums = Kernels(), MetricSums()
        self._forward_batches: ForwardBatches | None = None
        with config_left_alone(model):
            super().__init__(model, arguments, eval_dataset=job.validation)
        self.checkpointer = Checkpointer(self)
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
        self.stop_signal = 0
        if self.job.resumed and self.job.resumed.state.get("evaluation_due") and self.job.validation is not None:
            # Last, since the other callbacks must have begun.
            self.add_callback(OwedEvaluation(self))
        with self.meter.watching_set_up(), without_cudnn_attention():
            return super().train(*arguments, **options)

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
            gathering_by_block(blocks_of(self.network)) if gathers else nullcontext(),
            looking_inside_adapters() if job.strategy.shards_tensors else nullcontext(),
        ):
            yield
        if self.expert_shards:
            job.world.on_every_rank(partial(self.expert_shards.verify, job.settings.is_rounded_coarsely))
        if gathers and not job.settings.torch_compile:
            release_gathered_experts(self.network)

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
    def in_phase(self, phase: str) -> Iterator[None]:
        """Set `phase` for the block. After an error it stays, for whoever handles that."""
        earlier, self.phase = self.phase, phase
        yield
        self.phase = earlier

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
        budget = job.token_budget(job.train, job.settings.per_device_train_batch_size)
        return StepBuilder(job.train, job.task.collate, lambda: job.layout(budget), job.dims.replica)

    def get_train_dataloader(self) -> StepLoader:
        job, arguments = self.job, self.args
        has_workers = arguments.dataloader_num_workers > 0
        return StepLoader(
            self.step_builder(),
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

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        step: Step = inputs
        self.meter.step, self.phase = step, "passes"
        self.metric_sums.items += step["items"]
        self.position = self.job.step_order().after(self.position, step["rows"])
        # Not the scheduler's word for it, which DeepSpeed's schedulers have wrong after a resume.
        self.learning_rate = float(self.optimizer.param_groups[0]["lr"])
        model.train()
        # The step's loss is sum(replicas' sums) / items. Gradients and logged losses are averaged over the replicas, so
        # each contributes its sum x replicas / items.
        with self.kernels.applied():
            batches = self.job.task.prepare_step(step["micro_batches"], self._context_of(step))
            total = self.run_micro_batches(model, batches, self.job.dims.data / step["items"])
        self.loss_so_far += total
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()
        return total

    def try_step(self, model: nn.Module, step: Step) -> None:
        """Run a step's first micro-batches, which are its largest, with a weight of zero and without an update."""
        sums, self.metric_sums = self.metric_sums, MetricSums()
        model.train()
        with self.kernels.applied():
            batches = self.job.task.prepare_step(step["micro_batches"], self._context_of(step))
            # A second one runs beside the first one's gradients, and a pipeline has one in flight for each stage.
            self.try_micro_batches(model, batches[: self.job.strategy.stage_count + 1])
        model.zero_grad()
        self.metric_sums = sums

    def try_micro_batches(self, model: Any, batches: list[Batch]) -> None:
        mark_last_micro_batch(self, False)
        with nullcontext() if self.is_deepspeed_enabled else self.accelerator.no_sync(model):
            for batch in batches:
                self.accelerator.backward(self.weighted_loss(model, batch, 0.0))

    def _context_of(self, step: Step) -> StepContext:
        indices = np.array(step["indices"])

        def batches_of(rows: Rows) -> list[Batch]:
            if self._forward_batches is None or self._forward_batches.rows is not rows:
                self._forward_batches = ForwardBatches(self.job, rows, training=True)
            return self._forward_batches.of(indices)

        return StepContext(self.job.world, self.job.rows, indices, self.forward_only, batches_of)

    def run_micro_batches(self, model: Any, batches: list[Batch], weight: float) -> Tensor:
        total = torch.zeros((), device=self.job.world.device)
        before_last = gathering_once if self.is_deepspeed_enabled else self.accelerator.no_sync
        coalesces = self.job.coalesces and len(batches) > 1
        with model.coalesce_grad_reduction() if coalesces else nullcontext():
            for number, batch in enumerate(batches, 1):
                is_last = number == len(batches)
                mark_last_micro_batch(self, is_last and not coalesces)
                with nullcontext() if is_last else before_last(model):
                    loss = self.weighted_loss(model, batch, weight)
                    self.accelerator.backward(loss)
                total += loss.detach()
        if coalesces:
            # The gradients were exchanged on leaving that block, within which the engine takes no step.
            mark_last_micro_batch(self, True)
            model.set_gradient_accumulation_boundary(True)
            model.step()
        return total

    def weighted_loss(self, caller: nn.Module, batch: Batch, weight: float) -> Tensor:
        """Run one micro-batch of a step forward, and keep its metrics for the next log line."""
        placed = send_to_device(batch, self.job.world.device, non_blocking=True)
        loss = self.job.task.compute_loss(caller, placed, training=True)
        self.metric_sums.add(loss.metrics, loss.counts)
        return loss.total * weight

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "loss" in logs:
            if self.args.fp16 and self.accelerator.optimizer_step_was_skipped:
                # The loss scaler dropped this step's gradient.
                logs.pop("grad_norm", None)
            self.require_finite()
            tally = self.meter.take_unlogged()
            logs |= {"learning_rate": self.learning_rate, "tokens": tally.tokens, "seconds": tally.seconds}
            logs["computed_tokens"] = tally.computed_tokens
            logs |= {name: mean for name, mean in self.metric_sums.means(self.job).items() if name not in logs}
            self.metric_sums = MetricSums()
        # The Trainer cannot count operations in a step of micro-batches.
        logs.pop("total_flos", None)
        super().log(logs, start_time)

    def require_finite(self) -> None:
        """Stop all ranks if any step so far was not finite. It waits for the device, so only logs and saves ask."""
        with waiting():
            is_finite = math.isfinite(self.loss_so_far.item())
        if self.job.world.maximum(not is_finite):
            advice = "Use --bf16 or fp32 instead of --fp16" if self.args.fp16 else "Lower --learning_rate"
            raise ToolkitError(
                f"The loss or its gradient stopped being finite by step {self.state.global_step}, and no model was "
                f"saved after that. {advice}."
            )

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        assert self.job.validation is not None
        self.require_finite()
        scores, _ = self.assess(self.job.validation, bool(self.job.settings.predict_with_generate))
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def assess(self, rows: Rows, generate: bool) -> tuple[dict[str, float], list[Any]]:
        self.reference.complete(self.job, [rows])
        with self.in_phase("evaluation"), self.inferring():
            verification.verify_lengths(self.job, [rows])
            return self.evaluator.assess(self.network, rows, generate)

    def note_grad_norm(self, norm: Any) -> None:
        # fp16's loss scaler expects a gradient to overflow now and then.
        if norm is not None and not self.args.fp16:
            self.loss_so_far += norm.to(self.loss_so_far.device).sum() if isinstance(norm, Tensor) else norm

    def sync_stop_request(self) -> None:
        """Share any request to stop among all ranks, so that they stop at the same step.

        The hosts agree while the devices work on.
        """
        self.stop_signal = self.job.world.maximum(signals.requested())
        signals.join_in(self.stop_signal)

    def stop_if_asked(self) -> None:
        if self.stop_signal:
            raise StoppedError(f"at step {self.state.global_step}.", self.stop_signal)

    def _stoppable(self, track: Tracker, positions: range, description: str) -> Iterator[int]:
        for position in track(positions, description):
            self.sync_stop_request()
            self.stop_if_asked()
            yield position
