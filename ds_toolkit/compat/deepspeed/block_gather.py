"""ZeRO-3 gathering each block in one collective, from hooks on the block alone.

DeepSpeed's leaf modules do half of that. Its prefetching still cuts through blocks, and it reduces a leaf's gradients
from a module hook, which fires before they exist if the block's input needs none, as under LoRA.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

_GATHER = "_PartitionedParameterCoordinator__all_gather_params"


@contextmanager
def gathering_by_block(blocks: list[nn.Module]) -> Iterator[None]:
    """Make a ZeRO-3 engine that is built within this gather each block in one collective."""
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
    from deepspeed.utils import set_z3_leaf_module, z3_leaf_module

    set_up = DeepSpeedZeRoOffload.setup_zero_stage3_hooks

    def with_blocks_as_leaves(sharding: Any) -> None:
        own_leaves = {p: each for each in filter(z3_leaf_module, sharding.module.modules()) for p in each.parameters()}
        for block in blocks:
            set_z3_leaf_module(block, True)
        set_up(sharding)
        for parameter in (parameter for block in blocks for parameter in block.parameters()):
            # Gradients are reduced as without this: one by one, or by a leaf of DeepSpeed's or the user's choice.
            vars(parameter).pop("ds_z3_leaf_module", None)
            if parameter in own_leaves:
                vars(parameter)["ds_z3_leaf_module"] = own_leaves[parameter]
        _gather_whole(sharding.get_param_coordinator(), blocks)

    with patch.object(DeepSpeedZeRoOffload, "setup_zero_stage3_hooks", with_blocks_as_leaves):
        yield


def _gather_whole(coordinator: Any, blocks: list[nn.Module]) -> None:
    """Round each of the coordinator's gathers up to whole blocks."""
    members: dict[nn.Parameter, list[nn.Parameter]] = {}
    for block in blocks:
        own = list(block.parameters())
        # A weight that blocks share brings none of them along.
        members |= {parameter: [] if parameter in members else own for parameter in own}
    gather = getattr(coordinator, _GATHER)

    def gather_whole(parameters: set[Any], forward: bool) -> None:
        whole = parameters.union(*(members.get(parameter, ()) for parameter in parameters))
        _read_from_nvme(whole)
        gather(whole, forward)

    setattr(coordinator, _GATHER, gather_whole)


def _read_from_nvme(parameters: set[Any]) -> None:
    """Move shards to host memory one at a time. Each would take a swap buffer, and a block has more than there are."""
    swapped = [p for p in parameters if p.ds_tensor.final_location == "nvme" and p.ds_status.name == "NOT_AVAILABLE"]
    if not swapped:
        return
    swapper = swapped[0].nvme_swapper
    swapper.synchronize_reads()
    # Those that were prefetched come first, and free their buffers for the others.
    for parameter in sorted(swapped, key=lambda p: p.ds_tensor.status.name != "AVAILABLE"):
        shard = parameter.ds_tensor
        if shard.status.name != "AVAILABLE":
            swapper.swap_in([parameter], async_op=False)
        # This is the host's memory, which a CPU rank's count of its device's tensors must not see.
        with _disable_current_modes():
            copy, available = shard.data.clone(), shard.status
        swapper.remove_partition_and_release_buffers([parameter])
        shard.data, shard.status = copy, available
