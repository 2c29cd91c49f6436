"""Make ZeRO-3 fetch each transformer block in one all-gather, with hooks on the block and none on its children.

Marking the blocks as DeepSpeed's "leaf modules" is not enough, for two reasons. First, DeepSpeed's prefetching still
splits blocks. Second, DeepSpeed reduces a leaf module's gradients from a backward hook on the module. If the block's
input needs no gradient, as under LoRA, that hook fires before the gradients exist.
"""

from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from ds_toolkit.compat.patching import patch_for_good, patched

_GATHER = "_PartitionedParameterCoordinator__all_gather_params"


def gathering_by_block(blocks: list[nn.Module]) -> AbstractContextManager[None]:
    """Make a ZeRO-3 engine that is built inside the `with` block fetch each of `blocks` in one all-gather."""
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
    from deepspeed.utils import set_z3_leaf_module, z3_leaf_module

    set_up = DeepSpeedZeRoOffload.setup_zero_stage3_hooks

    def with_blocks_as_leaves(sharding: Any) -> None:
        leaves = filter(z3_leaf_module, sharding.module.modules())
        earlier_leaf_of = {parameter: leaf for leaf in leaves for parameter in leaf.parameters()}
        for block in blocks:
            set_z3_leaf_module(block, True)
        set_up(sharding)
        for parameter in (parameter for block in blocks for parameter in block.parameters()):
            # Do not reduce gradients by block. Reduce them one by one, or by a leaf module that DeepSpeed or the user
            # chose.
            vars(parameter).pop("ds_z3_leaf_module", None)
            if parameter in earlier_leaf_of:
                vars(parameter)["ds_z3_leaf_module"] = earlier_leaf_of[parameter]
        _gather_whole(sharding.get_param_coordinator(), blocks)

    return patched(DeepSpeedZeRoOffload, "setup_zero_stage3_hooks", with_blocks_as_leaves)


def _gather_whole(coordinator: Any, blocks: list[nn.Module]) -> None:
    """Patch ZeRO-3's parameter coordinator, so that gathering any parameter of a block gathers the whole block."""
    members: dict[nn.Parameter, list[nn.Parameter]] = {}
    for block in blocks:
        parameters = list(block.parameters())
        # A weight that several blocks share gets an empty list, so that gathering it gathers none of those blocks.
        members |= {parameter: [] if parameter in members else parameters for parameter in parameters}
    gather = getattr(coordinator, _GATHER)

    def gather_whole(parameters: set[Any], forward: bool) -> None:
        whole = parameters.union(*(members.get(parameter, ()) for parameter in parameters))
        _read_from_nvme(whole)
        gather(whole, forward)

    patch_for_good(coordinator, _GATHER, gather_whole)


def _read_from_nvme(parameters: set[Any]) -> None:
    """Move the parameters' shards from NVMe to host memory, one at a time.

    Otherwise DeepSpeed would take one swap buffer for each shard, and a block has more parameters than there are
    buffers.
    """
    swapped = [p for p in parameters if p.ds_tensor.final_location == "nvme" and p.ds_status.name == "NOT_AVAILABLE"]
    if not swapped:
        return
    swapper = swapped[0].nvme_swapper
    swapper.synchronize_reads()
    # Shards that were prefetched come first, which frees their buffers for the other shards.
    for parameter in sorted(swapped, key=lambda p: p.ds_tensor.status.name != "AVAILABLE"):
        shard = parameter.ds_tensor
        if shard.status.name != "AVAILABLE":
            swapper.swap_in([parameter], async_op=False)
        # The copy is host memory. Hide it from `TensorLedger`, which on a CPU rank counts device memory.
        with _disable_current_modes():
            copy, available = shard.data.clone(), shard.status
        swapper.remove_partition_and_release_buffers([parameter])
        shard.data, shard.status = copy, available
