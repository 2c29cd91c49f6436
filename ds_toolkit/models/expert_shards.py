"""Keep only one rank's share of each layer's experts, for expert parallelism.

A module of fused experts keeps its class, and its tensors keep their names. Each tensor only loses the other ranks'
experts, and so do the matrices of a LoRA adapter on it.
"""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn

from ds_toolkit.compat.deepspeed.expert_parallel import mark_as_expert_shard
from ds_toolkit.compat.deepspeed.zero3 import full_shape
from ds_toolkit.compat.patching import all_entered
from ds_toolkit.compat.torch.private import parameter_slots
from ds_toolkit.models import four_bit
from ds_toolkit.models.experts import SHARD, called_experts, fused_experts


@dataclass(frozen=True)
class ExpertShard:
    """A rank's index among the `size` ranks that divide the experts, and their process group.

    `group` is None when the planner traces a forward pass without other ranks.
    """

    size: int
    index: int = 0
    group: Any = None

    def own_part(self, whole: Tensor, dim: int = 0) -> Tensor:
        """Return a copy of this rank's experts in a tensor whose dimension `dim` goes over all experts."""
        return whole.detach().chunk(self.size, dim)[self.index].clone(memory_format=torch.contiguous_format)

    def mark(self, parameter: Tensor) -> None:
        if self.group is not None:
            mark_as_expert_shard(parameter, self.size)


def divide_experts(model: nn.Module, shard: ExpertShard) -> None:
    """Drop the other ranks' experts from the model and from its adapter, wherever that has not happened yet."""
    for called, experts in called_experts(model):
        if not hasattr(experts, SHARD):
            _divide_weights(experts, shard)
        for wrapper in called.modules():
            if isinstance(wrapper, ParamWrapper) and wrapper.num_experts != experts.num_experts:
                _divide_adapter(wrapper, shard)
        for parameter in called.parameters():
            shard.mark(parameter)


def _divide_weights(experts: Any, shard: ExpertShard) -> None:
    formats, slots = four_bit.formats_of(experts), parameter_slots(experts)
    for name, weight in list(experts.named_parameters(recurse=False)):
        if form := formats.get(slot := name.removesuffix(four_bit.SUFFIX)):
            part, formats[slot] = four_bit.part_of(weight.detach(), form, shard.index, shard.size)
        else:
            part = shard.own_part(weight)
        slots[name] = nn.Parameter(part, weight.requires_grad)
    _note_division(experts, shard)


def _note_division(experts: Any, shard: ExpertShard) -> None:
    experts.num_experts //= shard.size
    vars(experts)[SHARD] = shard


def _divide_adapter(wrapper: Any, shard: ExpertShard) -> None:
    """Cut down peft's matrices. A is (expert x rank, inputs), and B is (outputs, rank x expert)."""
    for layer in wrapper.lora_A.values():
        layer.weight = nn.Parameter(shard.own_part(layer.weight), layer.weight.requires_grad)
    for layer in wrapper.lora_B.values():
        own = shard.own_part(layer.weight.unflatten(1, (-1, wrapper.num_experts)), dim=2).flatten(1)
        layer.weight = nn.Parameter(own, layer.weight.requires_grad)
    wrapper.num_experts //= shard.size


def with_placeholders(model: nn.Module, linear_layers: bool) -> AbstractContextManager[None]:
    """Inside a `with` block, show peft each 4-bit or divided weight as a dummy of the original name and shape.

    peft then builds the adapter that it would build on the original model, from the same random numbers.
    `four_bit.with_placeholders` explains `linear_layers`.
    """
    divided = [module for module in model.modules() if hasattr(module, SHARD)]
    return all_entered([four_bit.with_placeholders(model, linear_layers), *map(_as_undivided, divided)])


@contextmanager
def _as_undivided(experts: nn.Module) -> Iterator[None]:
    slots, size = parameter_slots(experts), getattr(experts, SHARD).size
    own = {name: weight for name, weight in experts.named_parameters(recurse=False) if len(full_shape(weight)) > 1}
    for name, weight in own.items():
        count, *rest = full_shape(weight)
        slots[name] = nn.Parameter(weight.new_full((), torch.nan).expand(count * size, *rest), weight.requires_grad)
    try:
        yield
    finally:
        for name, weight in own.items():
            # peft has frozen the dummy, and not the weight.
            slots[name] = weight.requires_grad_(getattr(experts, name).requires_grad)


class ExpertLoader:
    """Makes `from_pretrained` keep only this rank's experts, so that no rank ever holds the whole model."""

    def __init__(self, shard: ExpertShard, is_quantising: bool) -> None:
        """If `is_quantising`, each tensor loads whole, because its 4-bit values depend on all experts' weights."""
        self.shard, self.is_quantising = shard, is_quantising
        # The names of the experts' tensors, and the number of experts in a layer.
        self._names: set[str] = set()
        self._count = 0

    def prepare(self, model: nn.Module) -> None:
        """Give the meta model's experts the shapes that they will load in."""
        for path in fused_experts(model):
            experts: Any = model.get_submodule(path)
            self._names |= {name for name, _ in experts.named_parameters(path)}
            self._count = experts.num_experts
            if self.is_quantising:
                _note_division(experts, self.shard)
            else:
                _divide_weights(experts, self.shard)

    def is_elsewhere(self, key: str) -> bool:
        """Whether the tensor with this key in the model's files is of one expert only, and of another rank's."""
        found = None if self.is_quantising else re.search(r"\.experts\.(\d+)\.", key)
        return found is not None and int(found[1]) * self.shard.size // self._count != self.shard.index

    def select(self, name: str, values: Tensor) -> Tensor:
        """Return the values to give the tensor `name`. Some files stack all of a layer's experts in one tensor."""
        is_whole = name in self._names and len(values) == self._count
        return self.shard.own_part(values) if is_whole and not self.is_quantising else values

    def holds_experts(self, name: str) -> bool:
        return name in self._names

    def finish(self, name: str, parameter: nn.Parameter) -> None:
        """Complete a parameter that has just loaded, and has been quantised if it is to be."""
        if name in self._names:
            # A bias is not quantised, and is still whole.
            if self.is_quantising and parameter.dim() > 1:
                parameter.data = self.shard.own_part(parameter)
            self.shard.mark(parameter)
