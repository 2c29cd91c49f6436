"""The job's model without weights: its parameters as an engine will hold them, and a few blocks of it to trace."""

import copy
import re
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ds_toolkit.compat.torch.private import FakeTensorMode, parameter_slots
from ds_toolkit.compat.transformers.recomputation import offload_checkpoints, stop_backward_at_frozen_layers
from ds_toolkit.models.experts import expert_parameters, fused_experts
from ds_toolkit.models.inspect.blocks import stacks_of
from ds_toolkit.models.inspect.meta_model import separate_aliases
from ds_toolkit.models.load.build import base_model, is_adapter
from ds_toolkit.parallel.tensor import planned_styles
from ds_toolkit.planner.tracing.kernels import divided_experts
from ds_toolkit.train.job import Job


class Variant(NamedTuple):
    """What, beyond the job's own flags, changes a pass."""

    # DeepSpeed casts the whole model. Elsewhere trained weights stay in fp32.
    is_cast: bool
    autocasts: bool
    recomputed_every: int
    # Stages hold a copy each of a tied weight.
    unties: bool
    tensor_shards: int
    expert_shards: int
    # Of the GPU, or 0 for a CPU.
    generation: int
    # Whether rows outgrow a sliding window, and so need a mask.
    masks_windows: bool
    sequence_shards: int
    tiles_mlps: bool
    offloads_activations: bool
    # The width and height of the rows' costliest image.
    image_size: tuple[int, int] | None


@dataclass(frozen=True)
class Weight:
    """A parameter's shape, and its width in bytes."""

    # Tied weights have several.
    names: list[str]
    shape: list[int]
    width: int
    is_trained: bool
    # Whether `shape` is that of a rank's own experts.
    is_divided: bool = False
    is_embedding: bool = False

    @property
    def elements(self) -> int:
        return torch.Size(self.shape).numel()


def weights_of(model: Any, job: Job, variant: Variant) -> list[Weight]:
    base = base_model(model)
    plan = planned_styles(base.config) if variant.tensor_shards > 1 else {}
    cuts = {pattern: int(style == "rowwise") for pattern, style in plan.items()}
    divided = expert_parameters(base) if variant.expert_shards > 1 else set()
    embeddings = {module.weight for module in base.modules() if isinstance(module, nn.Embedding)}
    weights: dict[nn.Parameter, Weight] = {}
    for name, parameter in base.named_parameters(remove_duplicate=False):
        shape = list(parameter.shape)
        for pattern, dimension in cuts.items():
            if dimension < len(shape) and re.fullmatch(pattern, name.rpartition(".")[0]):
                shape[dimension] //= variant.tensor_shards
        if parameter in divided:
            shape[0] //= variant.expert_shards
        is_cast = variant.is_cast or (is_adapter(model) and not parameter.requires_grad)
        width = 2 if is_cast and job.settings.precision != "fp32" else 4
        kinds = parameter.requires_grad, parameter in divided, parameter in embeddings
        weights.setdefault(parameter, Weight([], shape, width, *kinds)).names.append(name)
    return list(weights.values())


def block_paths(model: nn.Module) -> list[str]:
    return [f"{path}.{index}" for path, stack in stacks_of(model).items() for index in range(len(stack))]


def _spared_layers(model: nn.Module, every: int) -> dict[nn.Module, str]:
    """The layers that keep their activations where only one in `every` is recomputed, counted as transformers does."""
    layers = [
        (module, path) for path, module in model.named_modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    return dict(layer for at, layer in enumerate(layers) if every and at % every)


def _stand_ins(stack: nn.ModuleList, spared: dict[nn.Module, str]) -> list[int]:
    """For each block, the one that is traced in its place.

    The first and the last block stand apart, since passes begin and end there. The others go by what they hold.
    """
    kinds = [(block in spared, [(name, each.shape) for name, each in block.named_parameters()]) for block in stack]
    inner = [kinds.index(kind, 1) for kind in kinds[1:-1]]
    return [0, *inner, kinds.index(kinds[-1], max(inner, default=0) + 1)] if len(stack) > 1 else [0]


def cut_down(model: Any, weights: list[Weight], variant: Variant, fakes: FakeTensorMode) -> tuple[Any, dict[str, str]]:
    """A copy with few blocks and fake weights, and for each of the model's blocks the one that stands for it."""
    stacks, spared = stacks_of(base_model(model)), _spared_layers(base_model(model), variant.recomputed_every)
    chosen = {path: _stand_ins(stack, spared) for path, stack in stacks.items()}
    # A tower stays whole, since models pick its layers' states by their numbers.
    tower = set(base_model(model).get_encoder(modality="image").modules()) if variant.image_size else ()
    chosen |= {path: [*range(len(stack))] for path, stack in stacks.items() if stack in tower}
    stand_ins = {
        f"{path}.{at}": f"{path}.{other}" for path, others in chosen.items() for at, other in enumerate(others)
    }
    # The blocks that are left out are not copied first.
    left_out = [block for path, stack in stacks.items() for block in stack[max(chosen[path]) + 1 :]]
    small = copy.deepcopy(model, {id(block): block for block in left_out})
    base = base_model(small)
    for path, stack in stacks_of(base).items():
        del stack[max(chosen[path]) + 1 :]
    separate_aliases(base)
    base.config.use_cache = False
    for path in fused_experts(base) if variant.expert_shards > 1 else ():
        base.get_submodule(path).forward = partial(divided_experts, base.get_submodule(path))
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
