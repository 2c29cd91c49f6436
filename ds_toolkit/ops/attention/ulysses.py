"""Sequence parallelism with DeepSpeed's Ulysses: each rank of a group takes a part of one pack's tokens.

Only attention mixes tokens. An all-to-all before it gives each rank all tokens for some of the heads, and an all-to-all
after it undoes that. So attention sees the same rows and shared prefixes as in a single process.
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
    """Return the group sizes that suit a model.

    The size must divide the number of query heads, and each rank must be able to hold the key heads of its query heads.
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
    """One rank's place in a sequence-parallel group. `group` is None when the planner only traces a pass."""

    size: int
    index: int = 0
    group: Any = None

    def own_part(self, tokens: Tensor) -> Tensor:
        """Return this rank's part of a (1, token) input, whose length must be a multiple of the group's size."""
        return tokens.chunk(self.size, dim=1)[self.index].clone()

    def own_places(self, places: NDArray[np.int64], length: int) -> NDArray[np.int64]:
        """Convert indices in the pack to indices in this rank's part, which has `length` tokens, or to `ELSEWHERE`."""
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
        """All-reduce `values` over the group. Every rank must then compute the same loss from the sum."""
        return cast(Tensor, _Total.apply(values, self))  # type: ignore[no-untyped-call]

    def joined(self, states: Tensor) -> Tensor:
        """All-gather the hidden states of the whole pack as (1, token, width), without a gradient."""
        whole = states.new_empty(self.size * states.shape[1], states.shape[2])
        dist.all_gather_into_tensor(whole, states[0].contiguous(), self.group)
        return whole[None]


class _Total(torch.autograd.Function):
    """A differentiable all-reduce.

    All ranks of the group compute the same loss, so the backward pass multiplies the gradient by the group's size. The
    engine's average over ranks divides by that size again.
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
