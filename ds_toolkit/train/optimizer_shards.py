"""Which elements of which parameters this rank's optimizer steps, under any engine."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from ds_toolkit.checkpoints.pieces import Window
from ds_toolkit.compat.deepspeed.autoep import is_expert_shard
from ds_toolkit.compat.deepspeed.zero3 import full_shape
from ds_toolkit.config.strategy import ParallelDims
from ds_toolkit.train.state import State


class Fragment(NamedTuple):
    """A run of a parameter within a master weight.

    `length` of a parameter's elements, from its `start`, lie `at` this offset of a master.
    """

    parameter: Tensor
    start: int
    at: int
    length: int


@dataclass(frozen=True)
class OptimizerShard:
    """A tensor that an optimizer steps: a parameter itself, or under ZeRO a flat run of several."""

    master: Tensor
    optimizer: Any
    fragments: list[Fragment]

    @property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.optimizer.state[self.master]
        return state


def optimizer_shards(state: State, *, changes_them: bool) -> Iterator[list[OptimizerShard]]:
    """Yield the shards that this rank's optimizer steps, a list at a time.

    Each list is in memory until the next is asked for. Where masters change, `publish` must follow.
    """
    if state.strategy.shards_parameters:
        yield from _sub_groups(state.outer, changes_them)
    elif state.strategy.uses_deepspeed:
        masters = (group["params"][0] for group in state.inner.param_groups)
        yield [OptimizerShard(master, state.inner, _mapped(state.outer, at)) for at, master in enumerate(masters)]
    else:
        parameters = (parameter for group in state.inner.param_groups for parameter in group["params"])
        yield [OptimizerShard(each, state.inner, [Fragment(each, 0, 0, each.numel())]) for each in parameters]


def _mapped(zero: Any, group: int) -> list[Fragment]:
    """The fragments of this rank's partition of a parameter group, under ZeRO-1 or ZeRO-2."""
    # DeepSpeed's `_hp_mapping` would be wrong with "round_robin_gradients", whose order it does not follow.
    ranks, fragments = zero.real_dp_process_group[group], []
    size = zero.bit16_groups_flat[group].numel() // dist.get_world_size(ranks)
    first = size * dist.get_rank(ranks)
    for each, offset in zip(zero.round_robin_bit16_groups[group], zero.round_robin_bit16_offsets[group], strict=True):
        start, stop = max(offset, first), min(offset + each.numel(), first + size)
        if start < stop:
            fragments.append(Fragment(each, start - offset, start - first, stop - start))
    return fragments


def _sub_groups(zero: Any, changes_them: bool) -> Iterator[list[OptimizerShard]]:
    resident = []
    if changes_them:
        zero.checkpoint_event_prologue()
    for index, parameters in enumerate(zero.fp16_groups):
        # Experts are sharded among the ranks that hold the same ones.
        fragments, rank = [], dist.get_rank(zero._get_sub_group_process_group(index))
        for parameter in parameters:
            # Every rank's share is equally long, so the last ones end in padding.
            _, at, share = zero.grad_position[zero.get_param_id(parameter)]
            if (length := min(share, parameter.ds_numel - rank * share)) > 0:
                fragments.append(Fragment(parameter, rank * share, at, length))
        shard = OptimizerShard(zero.fp32_partitioned_groups_flat[index], zero._sub_group_optimizer(index), fragments)
        is_on_disk = zero._swappable_optimizer_subgroup(index)
        if not (is_on_disk or changes_them):
            resident.append(shard)
            continue
        # In and out as in a step, since the swapper reads ahead and writes behind in that order.
        if is_on_disk:
            zero._optimizer_states_and_gradient_swap_in(index, set())
        try:
            yield [shard]
        finally:
            if changes_them:
                zero._reassign_or_swap_out_partitioned_parameters(index)
            if is_on_disk:
                zero._optimizer_states_and_gradient_swap_out(index, set())
    yield resident


def publish(state: State) -> None:
    """Bring the model's parameters up to date with the masters, on all ranks together."""
    if state.strategy.shards_parameters:
        state.outer.checkpoint_event_epilogue()
    elif state.strategy.uses_deepspeed:
        state.outer.update_lp_params()


def window_of(tensor: Tensor, owner: nn.Module, dims: ParallelDims) -> Window:
    """Where this rank's tensor lies in the whole one.

    `owner` is the module that holds the tensor, which AutoTP or AutoEP may have replaced.
    """
    layer: Any = owner
    if is_expert_shard(tensor):
        # w1 and w3 are the halves of each expert's `gate_up_proj`, and w2 is its `down_proj`.
        count, outputs, inputs = full_shape(tensor)
        whole = (count * dims.expert, outputs * (1 if tensor is layer.w2 else 2), inputs)
        return Window(whole, count * dims.expert_shard, outputs * inputs * (tensor is layer.w3), outputs * inputs)
    if not hasattr(tensor, "gather_params"):
        return Window.over(full_shape(tensor))
    sizes = layer._partition_sizes
    offset, shape = sum(sizes[: layer.tp_index]), tuple(layer._orig_weight_shape[: tensor.dim()])
    if len(tensor) == shape[0]:
        return Window(shape, 0, offset * (tensor.shape != shape), tensor[0].numel())
    return Window(shape, offset, 0, tensor[0].numel())
