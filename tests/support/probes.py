"""Functions that tests run on each rank of a job."""

import contextlib
import json
import math
import os
import weakref

import deepspeed
import torch
import transformers

from ds_toolkit.bench.suite import Cell, Suite
from ds_toolkit.bench.trial import time_cell, trainer_for
from ds_toolkit.compat.deepspeed.expert_parallel import expert_process_group
from ds_toolkit.compat.deepspeed.zero3 import outside_training
from ds_toolkit.compat.torch.tensor_memory import TensorLedger
from ds_toolkit.config.deepspeed.generate import generate
from ds_toolkit.config.deepspeed.resolve import resolve
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.distributed.launch import join_world
from ds_toolkit.models.census import census
from ds_toolkit.models.expert_shards import ExpertShard
from ds_toolkit.models.four_bit import stored_weights
from ds_toolkit.models.load.build import base_model, build_model
from ds_toolkit.models.source import open_model
from ds_toolkit.setup.arguments import training_arguments
from ds_toolkit.train.engine.state import RankState


def say(value):
    os.write(1, f"{value}\n".encode())


def sharded_model(folder, around=contextlib.nullcontext(), **flags):  # noqa: B008
    settings, strategy = Settings(model_name_or_path=folder, **flags), PRESETS["zero3"]
    world = join_world(settings, strategy)
    arguments = training_arguments(settings, strategy, resolve(generate(strategy), settings, strategy, None, ""), world)
    with around:
        return build_model(open_model(settings), settings, engine_keeps_masters=True), arguments


def quantised_bytes(folder):
    """What a rank holds of the blocks, its peak while it loads them, and their largest weight in fp32."""
    ledger = TensorLedger()
    model, _ = sharded_model(folder, ledger, load_in_4bit=True, bf16=True, do_train=False)
    blocks, sizes = model.model.layers, [4 * math.prod(form.shape) for form in stored_weights(model).values()]
    held, others = (sum(p.ds_tensor.nbytes for p in each.parameters()) for each in (blocks, model))
    peak = ledger.peak_bytes(without=()) - (others - held)
    say(json.dumps([size / (sum(sizes) / 2) for size in (held, peak, max(sizes))]))


def loaded_bytes(folder):
    """The share of the model that this rank holds before any engine exists."""
    model, _ = sharded_model(folder)
    say(RankState(model, None, PRESETS["zero3"]).byte_counts()["parameter_bytes"] / (4 * census(model).total))


def cell_losses(flags, strategy):
    suite = Suite({"mine": flags}, [strategy], [1], on_gpus=False, steps=1, eval_rows=0)
    say(json.dumps(time_cell(suite, Cell("mine", strategy, 1))["losses"]))


def stock_world_size():
    say(transformers.TrainingArguments(output_dir="unused").world_size)


def head_size_after_a_pass(folder, is_held):
    """Within the block, and after it."""
    model, arguments = sharded_model(folder)
    config = arguments.hf_deepspeed_config.config
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    engine = deepspeed.initialize(model=model, config=config)[0]
    with torch.no_grad(), outside_training(engine) if is_held else contextlib.nullcontext():
        # A nested block must leave the parameters to the outer one.
        with outside_training(engine) if is_held else contextlib.nullcontext():
            model(torch.tensor([[5, 6]]))
        say(model.lm_head.weight.numel())
    say(model.lm_head.weight.numel())


def gathers_by_micro_batch(flags):
    """Of one sharded weight in the last step, and how much of it is left afterwards."""
    with trainer_for(flags) as trainer:
        block, seen = trainer.network.model.layers[0].mlp, []

        def note(module, *_):
            if module.training:
                seen.append((trainer.state.global_step, module.weight.untyped_storage()))

        block.up_proj.register_forward_hook(note, prepend=True)
        trainer.train()
        last = [storage for step, storage in seen if step == seen[-1][0]]
        say(json.dumps([len(last), len(set(map(id, last))), block.up_proj.weight.numel()]))


def teachers_gathers_in_a_step(flags):
    """How many passes of the last step used one of the teacher's sharded weights, and how many copies they used."""
    with trainer_for(flags) as trainer:
        layer, seen = trainer.job.loaded.second.module.model.layers[0].mlp.up_proj, []
        layer.register_forward_hook(
            lambda *_: seen.append((trainer.state.global_step, layer.weight.untyped_storage())), prepend=True
        )
        trainer.train()
        last = [storage for step, storage in seen if step == seen[-1][0]]
        say(json.dumps([len(last), len(set(map(id, last))), layer.weight.numel()]))


def block_gathers(flags):
    """The shares of a block that single collectives carried, and how often a released block's memory lived on."""
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator

    name, shares, storages, kept = "_PartitionedParameterCoordinator__all_gather_params_", set(), [], []
    gather = getattr(Coordinator, name)
    with trainer_for(flags) as trainer:
        base = base_model(trainer.network)
        blocks = base.model.layers

        def noting(coordinator, parameters, *arguments, **options):
            missing = {each for each in parameters if each.ds_status.name == "NOT_AVAILABLE"}
            for own in (set(block.parameters()) for block in blocks if trainer.network.training):
                shares.add(len(own & missing) / len(own))
            gather(coordinator, parameters, *arguments, **options)

        def note_storage(block, *_):
            storages[:] = [weakref.ref(block.mlp.up_proj.weight.untyped_storage())]

        def note_if_alive(*_):
            kept.append(storages[0]() is not None and storages[0]().nbytes() > 0)

        setattr(Coordinator, name, noting)
        blocks[0].register_forward_hook(note_storage, prepend=True)
        base.lm_head.register_forward_pre_hook(lambda head, _: note_if_alive() if head.training else None)
        trainer.train()
    assert kept
    say(json.dumps([sorted(shares - {0}), sum(kept)]))


def own_experts_bytes(folder, strategy, flags):
    """What a rank holds with its share of the experts, and its peak while it loads them."""
    settings, ledger = Settings(model_name_or_path=folder, bf16=True, do_train=False, **flags), TensorLedger()
    strategy = PRESETS[strategy]
    world = join_world(settings, strategy)
    arguments = training_arguments(settings, strategy, resolve(generate(strategy), settings, strategy, None, ""), world)
    shard = ExpertShard(world.size, world.rank, expert_process_group(world.size))
    with ledger:
        model = build_model(open_model(settings), settings, engine_keeps_masters=bool(arguments), expert_shard=shard)
    held = RankState(model, None, strategy).byte_counts()["parameter_bytes"]
    say(json.dumps([held, ledger.peak_bytes(without=()), census(model).total]))
