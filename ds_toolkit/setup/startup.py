"""Load a job's model, distribute it as the strategy requires, and build the trainer.

All commands and the Python interface get their trainer from this module.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ds_toolkit.checkpoints import output_folder
from ds_toolkit.checkpoints.export import unpack_checkpoint
from ds_toolkit.checkpoints.store import is_checkpoint, writing
from ds_toolkit.compat.deepspeed.autotp import sum_partial_results_in_fp32
from ds_toolkit.compat.deepspeed.expert_parallel import expert_process_group
from ds_toolkit.compat.deepspeed.pipeline import allow_ddp_over_several_devices
from ds_toolkit.compat.startup import init_deepspeed, init_lone_group
from ds_toolkit.compat.torch.cuda_allocator import can_pin_exact_sizes, pin_exact_sizes
from ds_toolkit.compat.torch.grouped_mm import autocast_grouped_products
from ds_toolkit.compat.transformers.loading import turn_off_hub_kernels
from ds_toolkit.config import exclusions
from ds_toolkit.config.deepspeed.generate import Config, Sizing, generate
from ds_toolkit.config.deepspeed.resolve import nvme_parent, resolve
from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import UserError
from ds_toolkit.models.expert_shards import ExpertShard, divide_experts
from ds_toolkit.models.experts import give_every_expert_a_gradient
from ds_toolkit.models.identity import model_identity
from ds_toolkit.models.inspect.noise import turn_off_noise
from ds_toolkit.models.inspect.vision import tower_calls
from ds_toolkit.models.load.build import build_meta_model, build_model, write_random_weights
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.attention.ulysses import SequenceShard
from ds_toolkit.ops.lookups import watch_lookups
from ds_toolkit.parallel.dispatch import place
from ds_toolkit.parallel.experts import require_divisible_experts
from ds_toolkit.parallel.stage import Stage
from ds_toolkit.parallel.tensor import partition_config
from ds_toolkit.planner.forecast import Forecast, resolve_strategy
from ds_toolkit.report.completions import CompletionsReport
from ds_toolkit.report.progress import ProgressReport
from ds_toolkit.report.records import MetricsFile
from ds_toolkit.report.samples import SampleReport
from ds_toolkit.report.screen import Screen
from ds_toolkit.setup.arguments import compile_ops, file_scheduler, training_arguments
from ds_toolkit.setup.job import build_job
from ds_toolkit.setup.rank import RunContext
from ds_toolkit.train.engine.rank_model import RankModel
from ds_toolkit.train.job import Job
from ds_toolkit.train.reference import ReferencePass
from ds_toolkit.train.second_model import SecondModel
from ds_toolkit.train.step.grpo import RolloutSource
from ds_toolkit.train.step.on_policy import OnPolicySource
from ds_toolkit.train.step.runner import StepRunner, TorchRunner, ZeroRunner
from ds_toolkit.train.step.source import StepSource
from ds_toolkit.train.step.streaming import StreamSource
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.utils import hardware

RunnerFactory = Callable[[StepSource], StepRunner]


def open_trainer(
    context: RunContext,
    job: Job,
    cleanup: ExitStack,
    predicts: bool = False,
    on_resolved: Callable[[Job], None] = lambda _: None,
    **options: Any,
) -> tuple[StepTrainer, Forecast | None]:
    """Have the planner resolve `--strategy auto`, load the model, and build the trainer.

    Return the trainer and the planner's prediction of memory and speed. The prediction is None if the planner did not
    run. Set `predicts` to run the planner even if the user has named a strategy.

    `on_resolved` is a callback that receives the job with its final settings, before any weights load. `options` are
    passed to `build_trainer`. If the job has no training rows, the trainer is started for inference only.
    """
    template = context.ds_template
    if job.strategy != context.strategy:
        # Recovery from an out-of-memory error has changed the strategy.
        template = generate(job.strategy)
        init_lone_group(job.world.device)
    if job.train is not None and (predicts or job.settings.strategy == "auto"):
        context.screen.phase("planning memory and speed")
    job, ds_template, forecast = resolve_strategy(job, template, predicts=predicts)
    on_resolved(job)
    pins_buffers = job.world.device.type == "cuda" and job.strategy.offloads
    if pins_buffers and can_pin_exact_sizes(job.settings.offloads_activations):
        pin_exact_sizes()
    context.screen.phase("loading the model")
    trainer = build_trainer(job, ds_template, context.screen, cleanup, **options)
    trainer.show_phase = context.screen.phase
    if job.train is None:
        trainer.start_without_training()
    return trainer, forecast


def open_for_inference(context: RunContext, job: Job, cleanup: ExitStack) -> StepTrainer:
    """Load the model of a job that neither trains nor writes files, and return its trainer."""
    settings = replace(job.settings, output_dir=cleanup.enter_context(tempfile.TemporaryDirectory()))
    return open_trainer(context, replace(job, settings=settings), cleanup)[0]


@contextmanager
def temporary_trainer(
    context: RunContext,
    make_runner: RunnerFactory | None = None,
    choose_rows: Callable[[Rows], Rows] | None = None,
    on_forecast: Callable[[Forecast], None] | None = None,
) -> Iterator[StepTrainer]:
    """Yield the trainer that a real run would use, for taking measurements. Its output folder is temporary.

    If `on_forecast` is given, the planner predicts the job's memory and speed, and `on_forecast` is called with the
    prediction.
    """
    if context.settings.auto_find_batch_size:
        raise UserError("--auto_find_batch_size would change what is being measured. Drop it.")
    with ExitStack() as cleanup:
        settings = replace(context.settings, output_dir=cleanup.enter_context(tempfile.TemporaryDirectory()))
        job = build_job(settings, context.strategy, context.world)
        job = replace(job, train=choose_rows(job.rows)) if choose_rows else job
        trainer, forecast = open_trainer(
            context, job, cleanup, predicts=on_forecast is not None, make_runner=make_runner
        )
        if on_forecast and forecast:
            on_forecast(forecast)
        yield trainer
        context.world.barrier()


def add_reports(trainer: StepTrainer, screen: Screen, folder: Path | None) -> None:
    """Add the callbacks that show training progress and generated examples, and write metrics.jsonl to `folder`.

    If `folder` is None, no file is written.
    """
    trainer.add_callback(SampleReport(trainer, screen))
    if trainer.job.world.is_main:
        if folder:
            trainer.add_callback(MetricsFile(folder))
        trainer.add_callback(ProgressReport(screen, trainer.meter))
        if isinstance(trainer.source, OnPolicySource):
            trainer.add_callback(CompletionsReport(trainer.source, screen, folder))


def build_trainer(
    job: Job,
    ds_template: Config,
    screen: Screen,
    cleanup: ExitStack,
    make_runner: RunnerFactory | None = None,
    model: Any = None,
) -> StepTrainer:
    """Load the model and build the job's trainer.

    Resources that must last until training ends are registered with `cleanup`. Pass `make_runner` to replace the
    `StepRunner` that executes the training steps. Pass `model` to use a model that is already loaded, which is then
    changed in place.
    """
    settings, world, strategy = job.settings, job.world, job.strategy
    if world.device.type == "cuda" and settings.memory_limit:
        for gpu in job.devices:
            torch.cuda.set_per_process_memory_fraction(job.capacity(gpu) / hardware.memory_bytes(gpu, 1), gpu)
            cleanup.callback(torch.cuda.set_per_process_memory_fraction, 1.0, gpu)
    ds_config = _deepspeed_config(job, ds_template, cleanup) if strategy.uses_deepspeed else None
    job, placement = replace(job, ds_config=ds_config), job.placement
    job.loaded.replays_decoding = job.can_replay_decoding and not strategy.shards_parameters
    if job.needs_image_in_each_batch:
        _keep_towers_in_step(job)
    if strategy.splits_tokens:
        _split_tokens(job)
    if strategy.shards_tensors:
        sum_partial_results_in_fp32()
    if settings.precision != "fp32" and not strategy.uses_deepspeed:
        autocast_grouped_products()
    if job.stream:
        cleanup.enter_context(job.stream.running())
    is_stored = bool(job.second_model or (model is None and job.source.weights))
    with ExitStack() as loaded:
        # Write any model files first. Once `TrainingArguments` exist, ZeRO-3 shards every model that is built.
        source = _with_files(job, loaded) if model is None else job.source
        arguments = training_arguments(settings, strategy, ds_config, world)
        block = ds_template.get("scheduler")
        scheduler = file_scheduler(block, arguments, str(settings.deepspeed)) if block else None
        compile_ops(strategy, settings, world)
        reference = ReferencePass(partial(_second_model, job), screen.track, is_stored)
        if job.task.teacher and job.second_model:
            _load_second_model(job.second_model)
            if reason := job.loaded.second.paths.disabled_reasons["chunked_loss"]:
                raise UserError(f"The teacher's logits cannot be made in chunks: {reason}. Give another teacher.")
        elif job.second_model:
            # Score the rows now, so that the reference model is freed before the trained model loads.
            with screen.showing_bars():
                reference.complete(job, [*job.splits.values()])
        expert_shard = _expert_shard(job, model) if strategy.shards_experts else None
        if model is None:
            model = _load(job, source, expert_shard)
        else:
            _upcast_trained_weights(model, job)
            turn_off_hub_kernels(model)
        if expert_shard:
            divide_experts(model, expert_shard)
        world.barrier()

    if job.task.is_deterministic:
        turn_off_noise(model)
    if job.task.has_tokens:
        give_every_expert_a_gradient(model)
    if job.task.has_tokens or (strategy.uses_deepspeed and settings.precision != "fp32"):
        watch_lookups(model)
    rank_model = RankModel(job, network=model, module=model)
    runner_class: RunnerFactory = ZeroRunner if strategy.uses_deepspeed else TorchRunner
    if placement and strategy.is_in_process:
        allow_ddp_over_several_devices()
        place(model, placement, job.devices)
    elif placement:
        # Imported here, since it imports DeepSpeed.
        from ds_toolkit.train.step.pipeline import PipelineRunner, StagedModel

        stage = Stage(model, placement, job.dims.stage, world.device)
        rank_model, runner_class = RankModel(job, model, StagedModel(stage), stage), PipelineRunner
    runner = (make_runner or runner_class)(_step_source(rank_model))
    trainer = StepTrainer(runner, arguments, screen.track, scheduler)
    open_model = (lambda: _second_model(trainer.job)) if job.second_model else partial(_own_reference, trainer)
    trainer.reference = replace(reference, open_model=open_model, track=trainer.track)
    return trainer


def _step_source(model: RankModel) -> StepSource:
    job = model.job
    if job.task.sampling:
        return RolloutSource(model) if job.task.rewarded else OnPolicySource(model)
    return StreamSource(model) if job.stream else StepSource(model)


@contextmanager
def _own_reference(trainer: StepTrainer) -> Iterator[Job]:
    """Within the `with` block, make the trained model act as its own reference model, such as DPO needs.

    To do so, the model temporarily gets back the weights that it had before training.
    """
    with trainer.checkpointer.with_starting_weights(), trainer.inferring():
        yield trainer.job


def _keep_towers_in_step(job: Job) -> None:
    """Make every rank run the vision tower exactly once in each forward pass, even for a batch without images.

    Under ZeRO-3, refuse a model that runs its tower once for each image, because ranks with different numbers of images
    would wait for each other.
    """
    images = job.task.encoder.images
    assert images
    job.loaded.needs_image = job.loaded.second.needs_image = True
    is_gathered = job.strategy.shards_parameters and job.world.size > 1
    if is_gathered and tower_calls(job.meta_model(), dict(images.call([2 * images.blank_row["images"]]))) > 1:
        exclusions.refuse_conflicts(
            {feature: feature.name for feature in (exclusions.ZERO_3, exclusions.TOWER_PER_IMAGE)}
        )


def _split_tokens(job: Job) -> None:
    """Set up sequence parallelism: tell the model which part of each sequence this rank computes.

    A teacher or reference model gets the same part.
    """
    init_deepspeed()
    group, _ = dist.new_subgroups(job.dims.sequence)
    job.loaded.sequence_shard = job.loaded.second.sequence_shard = SequenceShard(
        job.dims.sequence, job.dims.shard, group
    )


def _expert_shard(job: Job, model: nn.Module | None) -> ExpertShard:
    """Set up expert parallelism, or refuse a model that cannot have it. `model` is None if it is yet to be loaded."""
    size = job.strategy.expert_size
    require_divisible_experts(build_meta_model(job.source, job.settings) if model is None else model, size)
    return ExpertShard(size, job.dims.expert_shard, expert_process_group(size))


def _with_files(job: Job, cleanup: ExitStack) -> ModelSource:
    """Return the job's `ModelSource`, after making sure that it points at files which transformers can load.

    Two kinds of model have no such files: a randomly initialised model, and a training checkpoint of this toolkit.
    Their weights are first written to a temporary folder.
    """
    source = job.source
    if source.weights is None:
        return replace(source, weights=_written(job, cleanup, partial(write_random_weights, source, job.settings)))
    if is_checkpoint(name := str(source.adapter or source.weights)):
        unpacked = _unpacked(job, name, cleanup)
        return replace(source, adapter=unpacked) if source.adapter else replace(source, weights=unpacked)
    return source


def _load(job: Job, source: ModelSource, expert_shard: ExpertShard | None = None) -> Any:
    # Remote code may change while the model's files do not, and a temporary folder would never be seen again.
    if source is job.source and not job.settings.trust_remote_code:
        job.loaded.files_identity = job.world.on_main_without_timeout(lambda: model_identity(source))
    absent = job.placement.blocks_outside(job.dims.stage) if job.placement and not job.strategy.is_in_process else []
    return build_model(
        source,
        job.settings,
        engine_keeps_masters=job.strategy.uses_deepspeed,
        absent_blocks=absent,
        device=job.world.device,
        expert_shard=expert_shard,
    )


def _load_second_model(job: Job) -> SecondModel:
    with ExitStack() as loaded:
        model = _load(job, _with_files(job, loaded))
        job.world.barrier()
    return SecondModel(job, model)


@contextmanager
def _second_model(job: Job) -> Iterator[Job]:
    """Load the job's teacher or reference model for the duration of the `with` block.

    Yield a copy of the job that has this model in place of the model being trained.
    """
    assert job.second_model
    second_model = _load_second_model(job.second_model)
    with second_model.inferring():
        yield second_model.job
    second_model.release()


def _upcast_trained_weights(model: nn.Module, job: Job) -> None:
    """Cast the trainable weights of a user's model object to fp32, because bf16 would round small updates away.

    A half-precision run under DeepSpeed needs no cast, because DeepSpeed keeps fp32 master weights.
    """
    if job.settings.precision == "fp32":
        model.float()
    elif job.train is not None and not job.strategy.uses_deepspeed:
        for parameter in (weight for weight in model.parameters() if weight.requires_grad):
            parameter.data = parameter.data.float()


def _unpacked(job: Job, name: str, cleanup: ExitStack) -> str:
    """Convert the training checkpoint `name` to a temporary model folder on each machine, and return that folder."""
    if job.settings.lora_rank:
        exclusions.refuse_conflicts(
            {exclusions.LORA: "--lora_rank", exclusions.CHECKPOINT_BASE: f"the checkpoint {name} as its base model"}
        )
    trusted = job.settings.trust_remote_code
    return _written(job, cleanup, lambda folder: unpack_checkpoint(name, folder, trusted, torch.float32))


def _written(job: Job, cleanup: ExitStack, write: Callable[[Path], None]) -> str:
    """Call `write` with a new temporary folder on the first rank of each machine, and return that folder's path."""

    def fill() -> str:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ds_toolkit-model-")))
        with writing("the model to train", folder):
            write(folder)
        return str(folder)

    return job.world.on_each_machine(fill)


def _deepspeed_config(job: Job, template: Config, cleanup: ExitStack) -> Config:
    settings, world, strategy = job.settings, job.world, job.strategy
    swap_folder = ""
    if strategy.uses_nvme:
        # DeepSpeed empties its swap folder at the start and never cleans up, so each run gets a new folder.
        swap_folder = world.on_each_machine(lambda: output_folder.swap_folder(nvme_parent(template, settings)))
        cleanup.callback(shutil.rmtree, swap_folder, ignore_errors=True)
    memory = min(world.gather(job.capacity(world.device)))
    config = resolve(template, settings, strategy, Sizing.of(job.source.config.to_dict(), memory), swap_folder)
    if strategy.shards_tensors:
        meta_model = build_meta_model(job.source, settings)
        config["tensor_parallel"]["partition_config"] = partition_config(meta_model, strategy.group_size)
    if strategy.shards_experts and config["zero_optimization"].get("zero_hpz_partition_size", 1) > 1:
        raise UserError(
            f'ZeRO-3 cannot keep secondary shards of divided experts. Drop "zero_hpz_partition_size" from '
            f"{settings.deepspeed}, or drop --expert_parallel."
        )
    if job.source.quantisation and config["zero_optimization"].get("stage3_use_all_reduce_for_fetch_params"):
        key = f'"stage3_use_all_reduce_for_fetch_params" in {settings.deepspeed}'
        exclusions.refuse_conflicts({exclusions.FOUR_BITS: "weights in 4 bits", exclusions.ALL_REDUCE_FETCH: key})
    return config
