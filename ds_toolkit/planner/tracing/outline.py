"""Prepare a model for tracing its memory use on fake tensors.

This module lists each parameter's shape and dtype on one rank, and copies the model with only a few of its blocks.
"""

import copy
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ds_toolkit.compat.torch.private import FakeTensorMode, parameter_slots
from ds_toolkit.compat.transformers.recomputation import offload_checkpoints, stop_backward_at_frozen_layers
from ds_toolkit.models.experts import expert_parameters
from ds_toolkit.models.inspect.blocks import stacks_of
from ds_toolkit.models.inspect.meta_model import separate_aliases
from ds_toolkit.models.load.build import base_model, is_adapter
from ds_toolkit.parallel.experts import exchange_tokens
from ds_toolkit.parallel.tensor import planned_styles
from ds_toolkit.train.job import Job


class Variant(NamedTuple):
    """The settings and hardware properties that change what a forward and backward pass allocates.

    The model is traced once for each combination of these values.
    """

    # DeepSpeed casts the whole model to half precision. Other engines keep trained weights in fp32, and use autocast.
    is_cast: bool
    autocasts: bool
    # Activation checkpointing recomputes one block in this many, or none if this is 0.
    recomputed_every: int
    # Whether each pipeline stage holds its own copy of a tied weight.
    unties: bool
    tensor_shards: int
    expert_shards: int
    # The GPU's major compute capability, or 0 for a CPU.
    generation: int
    # Whether rows are longer than the model's sliding window, so that attention needs a mask.
    masks_windows: bool
    sequence_shards: int
    is_selective: bool
    is_compiled: bool
    tiles_mlps: bool
    offloads_activations: bool
    # The width and height of the image with the largest input to the vision tower.
    image_size: tuple[int, int] | None


@dataclass(frozen=True)
class Weight:
    """A parameter's shape and dtype on one rank. `width` is the number of bytes per element."""

    # A tied weight has several names.
    names: list[str]
    shape: list[int]
    width: int
    is_trained: bool
    # Whether `shape` covers only this rank's experts, under expert parallelism.
    is_expert_shard: bool = False
    is_embedding: bool = False

    @property
    def elements(self) -> int:
        return torch.Size(self.shape).numel()


def weights_of(model: Any, job: Job, variant: Variant) -> list[Weight]:
    """Return the model's parameters, with the shapes and dtypes that they have under the strategy in `variant`.

    Under expert parallelism, the model's experts must be divided already.
    """
    base = base_model(model)
    plan = planned_styles(base.config) if variant.tensor_shards > 1 else {}
    sharded_dimensions = {pattern: 1 if style == "rowwise" else 0 for pattern, style in plan.items()}
    experts = expert_parameters(base) if variant.expert_shards > 1 else set()
    embeddings = {module.weight for module in base.modules() if isinstance(module, nn.Embedding)}
    weights: dict[nn.Parameter, Weight] = {}
    for name, parameter in base.named_parameters(remove_duplicate=False):
        shape = list(parameter.shape)
        for pattern, dimension in sharded_dimensions.items():
            if dimension < len(shape) and re.fullmatch(pattern, name.rpartition(".")[0]):
                shape[dimension] //= variant.tensor_shards
        is_cast = variant.is_cast or (is_adapter(model) and not parameter.requires_grad)
        width = 2 if is_cast and job.settings.precision != "fp32" else 4
        weight = Weight([], shape, width, parameter.requires_grad, parameter in experts, parameter in embeddings)
        weights.setdefault(parameter, weight).names.append(name)
    return list(weights.values())


def block_paths(model: nn.Module) -> list[str]:
    return [f"{path}.{index}" for path, stack in stacks_of(model).items() for index in range(len(stack))]


def _spared_layers(model: nn.Module, every: int) -> dict[nn.Module, str]:
    """Return the layers that activation checkpointing does not recompute, each mapped to its module path.

    For example, if `every` is 3, layers 0, 3, 6 and so on are recomputed, and all other layers are returned. The layers
    are numbered in the same order as in transformers.
    """
    layers = [
        (module, path) for path, module in model.named_modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    return dict(layer for index, layer in enumerate(layers) if every and index % every)


def _stand_ins(stack: nn.ModuleList, spared: dict[nn.Module, str]) -> list[int]:
    """Choose which transformer blocks to trace. For each block in `stack`, return the index of the block to trace.

    Blocks that allocate the same memory share one trace. For example, five identical blocks give [0, 1, 1, 1, 2]. The
    first and the last block never share a trace with an inner block, because a pass begins and ends in those two.
    """
    # Two blocks allocate the same memory if they have the same parameter names and shapes, and activation checkpointing
    # recomputes both or neither.
    kinds = [(block in spared, [(name, weight.shape) for name, weight in block.named_parameters()]) for block in stack]
    inner = [kinds.index(kind, 1) for kind in kinds[1:-1]]
    return [0, *inner, kinds.index(kinds[-1], max(inner, default=0) + 1)] if len(stack) > 1 else [0]


def cut_down(model: Any, weights: list[Weight], variant: Variant, fakes: FakeTensorMode) -> tuple[Any, dict[str, str]]:
    """Make a copy of the model that is quick to trace: it has only a few transformer blocks, and fake weights.

    Return the copy and a dict. The dict maps the path of each block of the whole model to the path of the equivalent
    block in the copy.
    """
    stacks, spared = stacks_of(base_model(model)), _spared_layers(base_model(model), variant.recomputed_every)
    chosen = {path: _stand_ins(stack, spared) for path, stack in stacks.items()}
    # A vision tower keeps all its layers, since models select its hidden states by layer number.
    tower = set(base_model(model).get_encoder(modality="image").modules()) if variant.image_size else ()
    chosen |= {path: [*range(len(stack))] for path, stack in stacks.items() if stack in tower}
    stand_ins = {
        f"{path}.{index}": f"{path}.{other}" for path, others in chosen.items() for index, other in enumerate(others)
    }
    # Listing the unneeded blocks in deepcopy's memo keeps them from being copied.
    left_out = [block for path, stack in stacks.items() for block in stack[max(chosen[path]) + 1 :]]
    small = copy.deepcopy(model, {id(block): block for block in left_out})
    base = base_model(small)
    for path, stack in stacks_of(base).items():
        del stack[max(chosen[path]) + 1 :]
    separate_aliases(base)
    base.config.use_cache = False
    if variant.expert_shards > 1:
        exchange_tokens(base)
    if variant.masks_windows:
        base.config.get_text_config().sliding_window = 2

    by_name = {name: weight for weight in weights for name in weight.names}
    made: dict[str, nn.Parameter] = {}
    for name, _ in list(base.named_parameters(remove_duplicate=False)):
        weight, (path, _, slot) = by_name[name], name.rpartition(".")
        with fakes:
            blank = torch.empty(weight.shape, dtype=torch.bfloat16 if weight.width == 2 else torch.float32)
            fresh = nn.Parameter(blank, weight.is_trained)
        if weight.is_trained:
            fresh.grad_dtype = torch.float32
        parameter_slots(base.get_submodule(path))[slot] = made.setdefault(
            name if variant.unties else weight.names[0], fresh
        )
    if variant.recomputed_every:
        small.activation_checkpointing_enable()
        stop_backward_at_frozen_layers(small)
        for path, module in base.named_modules():
            if path in spared.values():
                module.gradient_checkpointing = False
    if variant.offloads_activations:
        offload_checkpoints(small)
    return small, stand_ins
