"""Sequence parallelism with DeepSpeed's Ulysses: each rank of a group computes a part of a packed sequence's tokens.

Only attention needs the other ranks' tokens. An all-to-all before attention gives each rank all tokens for some of the
heads, and a second all-to-all afterwards restores the split by tokens. So attention sees the same rows and shared
prefixes as in a single process.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from ds_toolkit.errors import UserError

# The index given to a token that is on another rank.
ELSEWHERE = -1


def sequence_sizes(config: Any) -> list[int]:
    """Return the values of --sequence_parallel that this model's attention heads allow.

    A value must divide the number of query heads. It must also divide the number of key heads or be a multiple of that
    number, so that each rank gets the key heads that its query heads need.
    """
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 0
    shared = getattr(config, "num_key_value_heads", None) or heads
    return [size for size in range(2, heads + 1) if heads % size == 0 and (shared % size == 0 or size % shared == 0)]


def require_divisible_heads(config: Any, size: int) -> None:
    if size not in (sizes := sequence_sizes(config)):
        heads = getattr(config.get_text_config(), "num_attention_heads", 0)
        remedy = f"Give one of {', '.join(map(str, sizes))}." if sizes else "Drop it."
        raise UserError(
            f"--sequence_parallel {size} cannot divide this model's {heads} attention heads and their keys. {remedy}"
        )


def splitting_error(reason: str) -> UserError:
    return UserError(
        f"--sequence_parallel cannot split this model's rows: {reason}. Drop it. --activation_offloading and "
        "--tiled_mlp make room for long rows on one device."
    )


@dataclass(frozen=True)
class SequenceShard:
    """A rank's index in its sequence-parallel group, with the group's size and process group.

    `group` is None when the planner traces a forward pass without other ranks.
    """

    size: int
    index: int = 0
    group: Any = None

    def own_part(self, tokens: Tensor) -> Tensor:
        """Return this rank's part of a (1, token) input, whose length must be a multiple of the group's size."""
        return tokens.chunk(self.size, dim=1)[self.index].clone()

    def own_places(self, places: NDArray[np.int64], length: int) -> NDArray[np.int64]:
        """Convert token indices in the whole packed sequence to indices in this rank's part, which has `length` tokens.

        A token that is on another rank gets the index `ELSEWHERE`.
        """
        return np.where(places // length == self.index, places % length, ELSEWHERE)

    # This method is not compiled, because the all-to-all would lose its backward pass in a compiled graph.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Run `attention` over all ranks' tokens.

        Inputs are (1, head, token, width), and the output is (1, token, head, width).
        """
        from deepspeed.sequence.layer import DistributedAttention

        if (copies := self.size // key.shape[1]) > 1:
            key, value = (tensor.repeat_interleave(copies, dim=1) for tensor in (key, value))

        def over_all_tokens(*states: Tensor) -> Tensor:
            return attention(*(tensor.transpose(1, 2) for tensor in states))

        exchanging = DistributedAttention(over_all_tokens, self.group, scatter_idx=2, gather_idx=1)
        return cast(Tensor, exchanging(*(tensor.transpose(1, 2) for tensor in (query, key, value)), batch_dim_idx=0))

    def total(self, values: Tensor) -> Tensor:
        """Sum `values` over the sequence-parallel group, differentiably.

        The gradient is correct only if every rank of the group computes the same loss from the sum.
        """
        return cast(Tensor, _Total.apply(values, self))  # type: ignore[no-untyped-call]

    def joined(self, states: Tensor) -> Tensor:
        """All-gather the ranks' hidden states into one tensor of shape (1, token, width), without a gradient."""
        whole = states.new_empty(self.size * states.shape[1], states.shape[2])
        dist.all_gather_into_tensor(whole, states[0].contiguous(), self.group)
        return whole[None]


class _Total(torch.autograd.Function):
    """A differentiable all-reduce (sum) over a sequence-parallel group.

    All ranks of the group compute the same loss from the sum, so the backward pass needs no communication: it
    multiplies the gradient by the group's size. That factor cancels when DDP or ZeRO averages the gradients over the
    ranks.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, shard: SequenceShard) -> Tensor:
        ctx.size, total = shard.size, values.clone()
        if shard.group is not None:
            dist.all_reduce(total, group=shard.group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.size, None
