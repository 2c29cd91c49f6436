"""Use the parts of DeepSpeed's AutoEP on a model's own experts: its process groups, its all-to-all and ZeRO's support.

AutoEP as a whole is not used. It replaces each layer's router and experts with its own, after every rank has loaded all
experts. Its layers know neither adapters nor 4-bit weights, and exist for only a few architectures.
"""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor

from ds_toolkit.compat.patching import patched
from ds_toolkit.compat.startup import init_deepspeed

_FAMILY = "autoep_expert"


def group_name(size: int) -> str:
    return f"ep_size_{size}"


def expert_process_group(size: int) -> Any:
    """Return the group of `size` consecutive ranks that divide the experts among them. All ranks call this together."""
    init_deepspeed()
    from deepspeed.utils import groups

    if group_name(size) not in groups._get_expert_parallel_group_dict():
        groups._create_expert_and_data_parallel(size)
    return groups._get_expert_parallel_group(group_name(size))


def mark_as_expert_shard(parameter: Tensor, size: int) -> None:
    """Tell ZeRO to shard, broadcast and reduce this parameter only among the ranks that hold the same experts."""
    from deepspeed.utils import groups

    name = group_name(size)
    # ZeRO-1 and ZeRO-2 read the first two attributes, and ZeRO-3 reads the others.
    vars(parameter).update(
        allreduce=False,
        group_name=name,
        ds_zero_placement_family=_FAMILY,
        ds_zero_partition_group_name=name,
        ds_zero_partition_process_group=groups._get_expert_data_parallel_group(name),
    )


def is_expert_shard(tensor: Tensor) -> bool:
    return getattr(tensor, "ds_zero_placement_family", None) == _FAMILY


def noticing_trained_experts() -> AbstractContextManager[None]:
    """Tell a ZeRO-1 or ZeRO-2 engine that is built inside the `with` block whether it trains divided experts.

    DeepSpeed recognises only its own classes of layers. ZeRO-3 reads the parameters' marks, and needs no telling.
    """
    from deepspeed import DeepSpeedEngine

    configure = DeepSpeedEngine._configure_distributed_model

    def configure_and_notice(engine: Any, model: Any) -> None:
        configure(engine, model)
        engine.has_moe_layers = any(is_expert_shard(weight) and weight.requires_grad for weight in model.parameters())

    return patched(DeepSpeedEngine, "_configure_distributed_model", configure_and_notice)


class Traffic(NamedTuple):
    """How many tokens this rank sends to each rank of its group, and receives from each."""

    sent: list[int]
    received: list[int]
    # The received tokens again, as (rank, this rank's expert).
    by_expert: Tensor


def count_traffic(chosen: Tensor, experts: int, size: int, group: Any) -> Traffic:
    """Exchange the numbers of tokens for each expert. `chosen` has the indices of each token's experts."""
    from deepspeed.module_inject.auto_ep_layer import compute_split_plan

    plan = compute_split_plan(chosen, experts, size, experts // size, group)
    return Traffic(plan.input_splits, plan.output_splits, plan.local_counts_by_source)


def all_to_all(tokens: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    """Send consecutive rows of `tokens` to each rank of the group. The backward pass sends their gradients back."""
    from deepspeed.module_inject.auto_ep_layer import _AllToAllV

    return _AllToAllV.apply(group, tokens, sent, received)  # type: ignore[no-any-return]
