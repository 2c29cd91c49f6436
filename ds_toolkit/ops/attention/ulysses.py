"""Sequence parallelism with DeepSpeed's Ulysses: the ranks of a group each take a part of one pack's tokens.

Only attention mixes tokens. Around it the ranks trade tokens for heads, so that each attends over the whole pack with
some of the heads. The pack's rows and paths are then as in one process.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from ds_toolkit.errors import UserError

# The place of a token that another rank has.
ELSEWHERE = -1


def sequence_sizes(config: Any) -> list[int]:
    """The sizes of a group that suit a model: each rank gets as many heads, and keys that lie with their queries."""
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
    """One rank's place in a group that splits tokens. Without a process group it is only traced."""

    size: int
    index: int = 0
    group: Any = None

    def own_part(self, tokens: Tensor) -> Tensor:
        """This rank's part of a (1, token) input whose length the group divides."""
        return tokens.chunk(self.size, dim=1)[self.index].clone()

    def own_places(self, places: NDArray[np.int64], length: int) -> NDArray[np.int64]:
        """Places in a pack, as places in this rank's part of that length."""
        return np.where(places // length == self.index, places % length, ELSEWHERE)

    # Traced into a graph, the exchange would lose its backward pass.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Run an attention over all ranks' tokens. Its states are (1, head, token, width), and its result by token."""
        from deepspeed.sequence.layer import DistributedAttention

        if (copies := self.size // key.shape[1]) > 1:
            key, value = (each.repeat_interleave(copies, dim=1) for each in (key, value))

        def over_all_tokens(*states: Tensor) -> Tensor:
            return attention(*(each.transpose(1, 2) for each in states))

        exchanging = DistributedAttention(over_all_tokens, self.group, scatter_idx=2, gather_idx=1)
        output: Tensor = exchanging(*(each.transpose(1, 2) for each in (query, key, value)), batch_dim_idx=0)
        return output

    def total(self, values: Tensor) -> Tensor:
        """The sum over the group, from which every rank must go on alike."""
        total: Tensor = _Total.apply(values, self)  # type: ignore[no-untyped-call]
        return total

    def joined(self, states: Tensor) -> Tensor:
        """The (1, token, width) states of the whole pack, without a gradient."""
        whole = states.new_empty(self.size * states.shape[1], states.shape[2])
        dist.all_gather_into_tensor(whole, states[0].contiguous(), self.group)
        return whole[None]


class _Total(torch.autograd.Function):
    """Each rank gets the gradient of all the group's equal losses, which the engine's mean over ranks divides again."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, shard: SequenceShard) -> Tensor:
        ctx.size, total = shard.size, values.clone()
        if shard.group is not None:
            dist.all_reduce(total, group=shard.group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.size, None
