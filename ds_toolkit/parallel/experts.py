"""Expert parallelism: each token goes to the ranks that hold its experts, and their outputs come back.

The model keeps its own routers and experts. transformers calls every module of fused experts in the same way, with the
tokens, their chosen experts and the routers' weights. Only that call is wrapped here. `models/expert_shards.py` removes
the other ranks' experts from the module.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from ds_toolkit.compat.deepspeed import expert_parallel
from ds_toolkit.compat.transformers.private import takes_experts_interface
from ds_toolkit.config.exclusions import DENSE, EXPERTS, refuse_conflicts
from ds_toolkit.errors import UserError
from ds_toolkit.models import four_bit
from ds_toolkit.models.expert_shards import ExpertShard
from ds_toolkit.models.experts import SHARD, called_experts, expert_count

_REMEDY = "Use --expert_parallel 1: ZeRO-3 shards the experts too."


def division_disabled_reason(model: nn.Module) -> str | None:
    """Return why the experts of this mixture cannot be divided among ranks, or None if they can."""
    modules = [experts for _, experts in called_experts(model)]
    if not modules or not all(map(takes_experts_interface, modules)):
        return "its layers do not call their experts in transformers' usual way"
    if any(any(True for _ in child.parameters()) for experts in modules for child in experts.children()):
        return "its experts have weights in common"
    copied = {
        module for layer in model.modules() if isinstance(layer, ModulesToSaveWrapper) for module in layer.modules()
    }
    return "the adapter trains a copy of them" if copied.intersection(modules) else None


def require_divisible_experts(model: Any, size: int) -> None:
    """Raise a `UserError` unless the model's experts can be divided among `size` ranks. It may be a meta model."""
    count = expert_count(model)
    if not count:
        refuse_conflicts({EXPERTS: EXPERTS.name, DENSE: f"a {model.config.model_type} model"})
    if reason := division_disabled_reason(model):
        raise UserError(f"This model's experts cannot be divided among ranks: {reason}. {_REMEDY}")
    if count % size:
        raise UserError(f"The model has {count} experts in a layer. Give an --expert_parallel that divides that.")
    formats = (form for _, experts in called_experts(model) for form in four_bit.formats_of(experts).values())
    if any(sum(form.pieces) % (size * form.block) for form in formats):
        raise UserError(f"A rank's experts would not fill whole blocks of 4-bit weights. {_REMEDY}")


def exchange_tokens(model: nn.Module) -> None:
    """Make each layer's divided experts compute the tokens of all ranks in their group.

    Call this after anything else that replaces the experts' `forward`, so that recomputing them sends no token again.
    """
    for called, experts in called_experts(model):
        called.forward = partial(_through_all_ranks, called.forward, getattr(experts, SHARD), experts.num_experts)


def _through_all_ranks(
    own_experts: Callable[..., Tensor], shard: ExpertShard, own_count: int, *arguments: Tensor, **options: Tensor
) -> Tensor:
    """Return the weighted sum of the chosen experts' outputs, as (token, width)."""
    # `states` is (token, width). The others are (token, experts per token).
    states, chosen, weights = *arguments, *options.values()
    order = chosen.flatten().argsort(stable=True)
    if shard.group is None:
        # The planner assumes that a rank receives as many tokens as it sends.
        send, numbers, send_back = torch.clone, chosen.flatten() % own_count, torch.clone
    else:
        traffic = expert_parallel.count_traffic(chosen, own_count * shard.size, shard.size, shard.group)
        send = partial(expert_parallel.all_to_all, sent=traffic.sent, received=traffic.received, group=shard.group)
        send_back = partial(expert_parallel.all_to_all, sent=traffic.received, received=traffic.sent, group=shard.group)
        by_rank = torch.arange(own_count, device=states.device).repeat(shard.size)
        numbers = by_rank.repeat_interleave(traffic.by_expert.flatten(), output_size=sum(traffic.received))
    received, count = send(states.index_select(0, order // chosen.shape[1])), len(numbers)
    if not count:
        # The experts need a gradient on every rank, or ZeRO's collectives would not match.
        received, numbers = torch.cat([received, received.new_zeros(1, received.shape[1])]), numbers.new_zeros(1)
    # Each received token has one expert, with a weight of 1. The routers' weights apply on the tokens' own rank.
    outputs = own_experts(received, numbers[:, None], received.new_ones(len(received), 1))
    returned = send_back(outputs if count else outputs[:0]).index_select(0, order.argsort())
    return (returned.view(*chosen.shape, -1) * weights[..., None]).sum(dim=1).to(states.dtype)


def expert_group(model: nn.Module, size: int) -> tuple[set[nn.Parameter], dict[str, Any]]:
    """Return the experts' parameters, and the options for their parameter group in the optimizer.

    The options tell ZeRO that the group holds experts that are divided among `size` ranks.
    """
    divided = set(filter(expert_parallel.is_expert_shard, model.parameters()))
    return divided, {"moe": True, "name": expert_parallel.group_name(size)}
