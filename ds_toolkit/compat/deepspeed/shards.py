"""Find the parts of the parameters and of the optimizer state that a rank holds.

DeepSpeed has no public interface for this, so these functions read the attributes of ZeRO's optimizers and of AutoTP's
layers. In this module, `zero` is the ZeRO optimizer, and a "master" is the fp32 tensor that the optimizer updates.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ds_toolkit.compat.torch.private import tree_leaves

# The attributes in which DeepSpeed keeps tensors, as dotted paths for `tensors_at`. Each ZeRO stage has only some of
# these attributes. On the ZeRO optimizer:
MASTERS = ("fp32_partitioned_groups_flat", "single_partition_of_fp32_groups")
OPTIMIZER_OFFLOAD_BUFFERS = (
    "grad_partitions_flat_buffers",
    "accumulated_grads_in_cpu",
    "param_buffer_of_bit16_for_cpu_offload_groups",
    "temp_grad_buffer_for_cpu_offload",
    "optimizer_swapper.swap_buffer_manager.all_buffers",
)
PARAMETER_OFFLOAD_BUFFERS = ("param_groups_fp16_flat_cpu_memory",)
# On any ZeRO-3 parameter:
NVME_BUFFERS = ("nvme_swapper.buffers", "nvme_swapper.partitioned_swap_buffer")


class Fragment(NamedTuple):
    """The part of one parameter that lies in this rank's flat tensor of fp32 master weights.

    The part has `length` elements. It begins at index `start` of the flattened parameter, and at index `offset` of the
    master tensor.
    """

    parameter: Tensor
    start: int
    offset: int
    length: int


class OptimizerShard(NamedTuple):
    """One tensor that this rank's optimizer updates (`master`), and the parts of parameters that it contains.

    Under ZeRO, `master` is a flat fp32 tensor with parts of several parameters. Otherwise it is a single parameter.
    """

    master: Tensor
    optimizer: Any
    fragments: list[Fragment]

    @property
    def state(self) -> Any:
        """The optimizer's state for the tensor `master`, such as Adam's moments, by name."""
        return self.optimizer.state[self.master]


def zero12_shards(zero: Any) -> Iterator[OptimizerShard]:
    """Yield this rank's partition of each parameter group, under ZeRO-1 or ZeRO-2."""
    # DeepSpeed's own `_hp_mapping` ignores the order of "round_robin_gradients", and would be wrong with that option.
    for index, group in enumerate(zero.optimizer.param_groups):
        ranks, fragments = zero.real_dp_process_group[index], []
        size = zero.bit16_groups_flat[index].numel() // dist.get_world_size(ranks)
        first = size * dist.get_rank(ranks)
        placed = zip(zero.round_robin_bit16_groups[index], zero.round_robin_bit16_offsets[index], strict=True)
        for parameter, offset in placed:
            start, stop = max(offset, first), min(offset + parameter.numel(), first + size)
            if start < stop:
                fragments.append(Fragment(parameter, start - offset, start - first, stop - start))
        yield OptimizerShard(group["params"][0], zero.optimizer, fragments)


def zero3_shards(zero: Any, for_writing: bool) -> Iterator[list[OptimizerShard]]:
    """Yield this rank's fp32 master weights and optimizer state under ZeRO-3, in lists of `OptimizerShard`s.

    Each `OptimizerShard` is one of ZeRO-3's sub-groups. Finish with a list before asking for the next list, because the
    earlier list's tensors may be swapped out to NVMe. If `for_writing` is true, the caller may change the master
    weights, and the changes are copied to the model's parameters.
    """
    resident = []
    if for_writing:
        zero.checkpoint_event_prologue()
    for index, parameters in enumerate(zero.fp16_groups):
        # An expert's weights are sharded only among the ranks that hold that expert.
        fragments, rank = [], dist.get_rank(zero._get_sub_group_process_group(index))
        for parameter in parameters:
            # All ranks' partitions have the same size, so those of the last ranks end in padding.
            _, offset, size = zero.grad_position[zero.get_param_id(parameter)]
            if (length := min(size, parameter.ds_numel - rank * size)) > 0:
                fragments.append(Fragment(parameter, rank * size, offset, length))
        shard = OptimizerShard(zero.fp32_partitioned_groups_flat[index], zero._sub_group_optimizer(index), fragments)
        is_on_disk = zero._swappable_optimizer_subgroup(index)
        if not (is_on_disk or for_writing):
            resident.append(shard)
            continue
        # Swap in and out in the same order as an optimizer step, because the NVMe swapper prefetches in that order.
        if is_on_disk:
            zero._optimizer_states_and_gradient_swap_in(index, set())
        try:
            yield [shard]
        finally:
            if for_writing:
                zero._reassign_or_swap_out_partitioned_parameters(index)
            if is_on_disk:
                zero._optimizer_states_and_gradient_swap_out(index, set())
    yield resident


def autotp_slice(layer: Any) -> tuple[int, tuple[int, ...]]:
    """Return (start, full shape) for the weight of a layer that AutoTP has split among the ranks.

    `start` is the index at which this rank's slice begins, along the dimension that is split.
    """
    return sum(layer._partition_sizes[: layer.tp_index]), tuple(layer._orig_weight_shape)


def tensors_at(owner: Any, paths: tuple[str, ...]) -> Iterator[Tensor]:
    """Yield the tensors under these dotted attribute paths of `owner`. A path that `owner` lacks is skipped."""
    for path in paths:
        value = owner
        for name in path.split("."):
            value = getattr(value, name, None)
        yield from tensors_in(value)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested dicts, lists and tuples."""
    return (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
