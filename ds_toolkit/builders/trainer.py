"""From a job to its trainer. This is where a task meets a strategy."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ds_toolkit.checkpoints import output_folder
from ds_toolkit.checkpoints.export import unpack_checkpoint
from ds_toolkit.checkpoints.store import is_checkpoint, writing
from ds_toolkit.compat.pipeline import allow_ddp_over_several_devices
from ds_toolkit.config.deepspeed.generate import Config, Sizing
from ds_toolkit.config.deepspeed.resolve import nvme_parent, resolve
from ds_toolkit.engines.arguments import compile_ops, file_scheduler, training_arguments
from ds_toolkit.engines.job import Job
from ds_toolkit.engines.trainer import StepTrainer
from ds_toolkit.errors import UserError
from ds_toolkit.models.build import build_model, write_random_weights
from ds_toolkit.models.experts import give_every_expert_a_gradient
from ds_toolkit.parallel.dispatch import place
from ds_toolkit.parallel.experts import autoep_config
from ds_toolkit.parallel.stage import Stage
from ds_toolkit.parallel.tensor import partition_config
from ds_toolkit.report.screen import Screen
from ds_toolkit.tasks.text import TextTask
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
    placement = job.placement
    with ExitStack() as loaded:
        source = job.source
        if model is None and source.weights is None:
            # Before the arguments exist, since they turn on sharded construction.
            source = replace(source, weights=_written(job, loaded, partial(write_random_weights, source, settings)))
        elif model is None and is_checkpoint(name := str(source.adapter or source.weights)):
            unpacked = _unpacked(job, name, loaded)
            source = replace(source, adapter=unpacked) if source.adapter else replace(source, weights=unpacked)
        arguments = training_arguments(settings, strategy, ds_config, world)
        block = ds_template.get("scheduler")
        scheduler = file_scheduler(block, arguments, str(settings.deepspeed)) if block else None
        compile_ops(strategy, settings, world)
        absent = placement.blocks_outside(job.dims.stage) if placement and not strategy.is_in_process else []
        if model is None:
            model = build_model(
                source,
                settings,
                engine_keeps_masters=strategy.uses_deepspeed,
                absent_blocks=absent,
                device=world.device,
            )
        else:
            _upcast_trained_weights(model, job)
        world.barrier()

    if isinstance(job.task, TextTask):
        give_every_expert_a_gradient(model)
    if placement and strategy.is_in_process:
        allow_ddp_over_several_devices()
        place(model, placement, job.devices)
    elif placement:
        # Imported here, since it imports DeepSpeed.
        from ds_toolkit.engines.pipeline import PipelineTrainer, StagedModel

        trainer_class, model = PipelineTrainer, StagedModel(Stage(model, placement, job.dims.stage, world.device))
    return trainer_class(model, arguments, replace(job, ds_config=ds_config), screen.track, scheduler)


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
        config["tensor_parallel"]["partition_config"] = partition_config(job.meta_model(), strategy.group_size)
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
