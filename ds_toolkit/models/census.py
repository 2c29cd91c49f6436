"""Counts of a model's parameters, whether they are whole, sharded, quantised or on the meta device."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ds_toolkit.compat.deepspeed.zero3 import full_shape
from ds_toolkit.models import four_bit
from ds_toolkit.models.experts import expert_count, expert_parameters, experts_per_token


class Census(NamedTuple):
    """How many parameters a model has, of each kind."""

    total: int
    trained: int
    # Those that one token passes through.
    active: int
    experts: int
    quantised: int
    # Of the experts, where none of them is quantised.
    plain_experts: int


def census(model: Any) -> Census:
    quantised, experts = four_bit.stored_weights(model), expert_parameters(model)

    def count(parameters: Iterable[Tensor]) -> int:
        return sum(math.prod(quantised[each].shape if each in quantised else full_shape(each)) for each in parameters)

    total, routed, choices = count(model.parameters()), count(experts), expert_count(model)
    idle = routed - routed * min(choices, experts_per_token(model.config)) // choices if choices else 0
    trained = count(each for each in model.parameters() if each.requires_grad)
    return Census(total, trained, total - idle, routed, count(quantised), 0 if quantised.keys() & experts else routed)


def weight_bytes(model: nn.Module, width: int) -> int:
    """The bytes of a meta model's weights, at this width for those that are not quantised."""
    quantised = four_bit.stored_weights(model)
    return sum(quantised[each].nbytes if each in quantised else width * each.numel() for each in model.parameters())
