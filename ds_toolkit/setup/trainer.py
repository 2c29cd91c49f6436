"""From a job to its trainer. This is where a task meets a strategy."""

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
from ds_toolkit.compat.deepspeed.pipeline import allow_ddp_over_several_devices
from ds_toolkit.compat.startup import init_deepspeed
from ds_toolkit.compat.torch.grouped_mm import autocast_grouped_products
from ds_toolkit.config.deepspeed.generate import Config, Sizing
from ds_toolkit.config.deepspeed.resolve import nvme_parent, resolve
from ds_toolkit.errors import UserError
from ds_toolkit.models.experts import give_every_expert_a_gradient
from ds_toolkit.models.inspect.noise import turn_off_noise
from ds_toolkit.models.inspect.vision import tower_calls
from ds_toolkit.models.load.build import build_meta_model, build_model, write_random_weights
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.attention.ulysses import SequenceShard
from ds_toolkit.ops.lookups import sum_table_gradients_in_fp32
from ds_toolkit.parallel.dispatch import place
from ds_toolkit.parallel.experts import autoep_config
from ds_toolkit.parallel.stage import Stage
from ds_toolkit.parallel.tensor import partition_config
from ds_toolkit.report.screen import Screen
from ds_toolkit.rl.sampling import SampledTask
from ds_toolkit.tokenize.encoder import TextTask
from ds_toolkit.train.arguments import compile_ops, file_scheduler, training_arguments
from ds_toolkit.train.grpo import GrpoTrainer
from ds_toolkit.train.job import Job
from ds_toolkit.train.reference import ReferencePass
from ds_toolkit.train.second_model import FrozenModel
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.utils import hardware


def build_trainer(
    job: Job,
    ds_template: Config,
    screen: Screen,
    cleanup: ExitStack,
    trainer_class: type[StepTrainer] = StepTrainer,
    model: Any = None,
) -> StepTrainer:
    """Load the model and build the job's trainer.

    What goes on `cleanup` must outlive the training. A given `model` is used in place of the job's, and is consumed.
    """
    settings, world, strategy = job.settings, job.world, job.strategy
    for gpu in job.devices if world.device.type == "cuda" and settings.memory_limit else []:
        torch.cuda.set_per_process_memory_fraction(job.capacity(gpu) / hardware.memory_bytes(gpu, 1), gpu)
        cleanup.callback(torch.cuda.set_per_process_memory_fraction, 1.0, gpu)
    ds_config = _deepspeed_config(job, ds_template, cleanup) if strategy.uses_deepspeed else None
    job, placement = replace(job, ds_config=ds_config), job.placement
    if job.needs_image_in_each_batch:
        _keep_towers_in_step(job)
    if strategy.splits_tokens:
        _split_tokens(job)
    if strategy.shards_tensors:
        sum_partial_results_in_fp32()
    if settings.precision != "fp32" and not strategy.uses_deepspeed:
        autocast_grouped_products()
    is_stored = bool(job.frozen or (model is None and job.source.weights))
    with ExitStack() as loaded:
        # Before the arguments exist, since they turn on sharded construction.
        source = _with_files(job, loaded) if model is None else job.source
        arguments = training_arguments(settings, strategy, ds_config, world)
        block = ds_template.get("scheduler")
        scheduler = file_scheduler(block, arguments, str(settings.deepspeed)) if block else None
        compile_ops(strategy, settings, world)
        reference = ReferencePass(partial(_second_model, job), screen.track, is_stored)
        if job.frozen and job.task.references is None:
            _load_frozen(job.frozen)
        elif job.frozen:
            # It is gone again before the model to train takes any memory.
            with screen.showing_bars():
                reference.complete(job, [*job.splits.values()])
        if model is None:
            model = _load(job, source)
        else:
            _upcast_trained_weights(model, job)
        world.barrier()

    if job.task.is_deterministic:
        turn_off_noise(model)
    if isinstance(job.task, TextTask):
        give_every_expert_a_gradient(model)
    if strategy.uses_deepspeed and settings.precision != "fp32":
        sum_table_gradients_in_fp32(model)
    if placement and strategy.is_in_process:
        allow_ddp_over_several_devices()
        place(model, placement, job.devices)
    elif placement:
        # Imported here, since it imports DeepSpeed.
        from ds_toolkit.train.pipeline import PipelineTrainer, StagedModel

        trainer_class, model = PipelineTrainer, StagedModel(Stage(model, placement, job.dims.stage, world.device))
    if isinstance(job.task, SampledTask):
        trainer_class = GrpoTrainer
    trainer = trainer_class(model, arguments, job, screen.track, scheduler)
    open_model = (lambda: _second_model(trainer.job)) if job.frozen else trainer.as_reference
    trainer.reference = replace(reference, open_model=open_model, track=trainer.evaluator.track)
    return trainer


def _keep_towers_in_step(job: Job) -> None:
    """Have every rank run the vision tower once in each pass, whatever images it has."""
    assert isinstance(job.task, TextTask) and job.task.images
    images = job.task.images
    for task in filter(None, (job.task, job.task.frozen)):
        task.needs_image_in_each_batch = True
    is_gathered = job.strategy.shards_parameters and job.world.size > 1
    if is_gathered and tower_calls(job.meta_model(), dict(images.call([2 * images.blank_row["images"]]))) > 1:
        raise UserError(
            "This model runs its vision tower once for each image, so under ZeRO-3 ranks with fewer images would "
            "leave the others waiting. Use --strategy zero2."
        )


def _split_tokens(job: Job) -> None:
    """Give the task, and that of any second model, this rank's place among those that split its micro-batches."""
    init_deepspeed()
    group, _ = dist.new_subgroups(job.dims.sequence)
    for task in filter(None, (job.task, job.task.frozen)):
        task.sequence_shard = SequenceShard(job.dims.sequence, job.dims.shard, group)


def _with_files(job: Job, cleanup: ExitStack) -> ModelSource:
    """The job's model as files that transformers loads, which random weights and a checkpoint are not."""
    source = job.source
    if source.weights is None:
        return replace(source, weights=_written(job, cleanup, partial(write_random_weights, source, job.settings)))
    if is_checkpoint(name := str(source.adapter or source.weights)):
        unpacked = _unpacked(job, name, cleanup)
        return replace(source, adapter=unpacked) if source.adapter else replace(source, weights=unpacked)
    return source


def _load(job: Job, source: ModelSource) -> Any:
    is_staged = job.placement and not job.strategy.is_in_process
    absent = job.placement.blocks_outside(job.dims.stage) if job.placement and is_staged else []
    keeps_masters, device = job.strategy.uses_deepspeed, job.world.device
    return build_model(source, job.settings, engine_keeps_masters=keeps_masters, absent_blocks=absent, device=device)


def _load_frozen(job: Job) -> FrozenModel:
    with ExitStack() as loaded:
        model = _load(job, _with_files(job, loaded))
        job.world.barrier()
    return FrozenModel(job, model)


@contextmanager
def _second_model(job: Job) -> Iterator[Job]:
    """A context in which the job's second model is in memory, and runs."""
    assert job.frozen
    frozen = _load_frozen(job.frozen)
    with frozen.running():
        yield frozen.job
    frozen.release()


def _upcast_trained_weights(model: nn.Module, job: Job) -> None:
    """Give a caller's model fp32 master weights, unless DeepSpeed keeps them. In bf16 most updates would round away."""
    if job.settings.precision == "fp32":
        model.float()
    elif job.train is not None and not job.strategy.uses_deepspeed:
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.data = parameter.data.float()


def _unpacked(job: Job, name: str, cleanup: ExitStack) -> str:
    """Unpack a checkpoint that is given as the model into a plain folder, on each machine."""
    if job.settings.lora_rank:
        raise UserError(
            f"An adapter must find its base again, and {name} is a checkpoint. `ds-toolkit export` it first."
        )
    trusted = job.settings.trust_remote_code
    return _written(job, cleanup, lambda folder: unpack_checkpoint(name, folder, trusted, torch.float32))


def _written(job: Job, cleanup: ExitStack, write: Callable[[Path], None]) -> str:
    """A temporary folder with a model in it, which each machine's first rank writes."""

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
        # DeepSpeed clears its folder at the start and leaves it full at the end, so each run gets one of its own.
        swap_folder = world.on_each_machine(lambda: output_folder.swap_folder(nvme_parent(template, settings)))
        cleanup.callback(shutil.rmtree, swap_folder, ignore_errors=True)
    memory = min(world.gather(job.capacity(world.device)))
    config = resolve(template, settings, strategy, Sizing.of(job.source.config.to_dict(), memory), swap_folder)
    if strategy.shards_tensors:
        outline = build_meta_model(job.source, settings)
        config["tensor_parallel"]["partition_config"] = partition_config(outline, strategy.group_size)
    if strategy.shards_experts:
        config["expert_parallel"] = autoep_config(
            job.meta_model(), strategy.expert_size, world.device, settings.precision
        )
    if job.source.quantisation and config["zero_optimization"].get("stage3_use_all_reduce_for_fetch_params"):
        raise UserError(
            f'{settings.deepspeed}: "stage3_use_all_reduce_for_fetch_params" adds weights up, which destroys those in '
            "4 bits. Remove it."
        )
    return config
