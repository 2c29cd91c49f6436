"""Count a model's parameters, also when they are sharded, quantised or on the meta device."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ds_toolkit.compat.deepspeed.zero3 import full_shape
from ds_toolkit.models import four_bit
from ds_toolkit.models.experts import expert_count, expert_parameters, expert_ranks, experts_per_token


class Census(NamedTuple):
    """A model's parameter counts: in total, trained, active for one token, in experts, and quantised."""

    total: int
    trained: int
    # The parameters that one token uses: the total, minus the experts that the token is not routed to.
    active: int
    experts: int
    quantised: int
    # The same as `experts` if no expert is quantised, and otherwise 0.
    plain_experts: int


def census(model: Any) -> Census:
    quantised, experts = four_bit.stored_weights(model), expert_parameters(model)

    # Under expert parallelism, each rank has an equal share of every expert's tensor.
    ranks = expert_ranks(model)

    def count(parameters: Iterable[Tensor]) -> int:
        shapes = {
            weight: quantised[weight].shape if weight in quantised else full_shape(weight) for weight in parameters
        }
        return sum(math.prod(shape) * (ranks if weight in experts else 1) for weight, shape in shapes.items())

    total, routed, choices = count(model.parameters()), count(experts), expert_count(model)
    idle = routed - routed * min(choices, experts_per_token(model.config)) // choices if choices else 0
    trained = count(weight for weight in model.parameters() if weight.requires_grad)
    return Census(total, trained, total - idle, routed, count(quantised), 0 if quantised.keys() & experts else routed)


def weight_bytes(model: nn.Module, bytes_per_weight: int) -> int:
    """Return the size in bytes of a meta model's weights.

    Quantised weights count at their 4-bit size. Each element of any other weight counts as `bytes_per_weight` bytes.
    """
    quantised = four_bit.stored_weights(model)
    return sum(
        quantised[weight].nbytes if weight in quantised else bytes_per_weight * weight.numel()
        for weight in model.parameters()
    )
