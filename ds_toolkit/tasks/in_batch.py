"""In-batch negatives drawn from the whole step, wherever its rows are (gradient caching, Gao et al. 2021).

Every row's loss depends on every other row's embedding, so no micro-batch can run backward before all are embedded. A
rank embeds its later micro-batches without a graph, and its first with one. The ranks then exchange embeddings, and the
loss's gradient with respect to them. The later micro-batches run again with the same dropout, and each is handed its
part of that gradient. With one micro-batch a rank, nothing runs twice.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from ds_toolkit.distributed.world import World


def ranking_loss(embeddings: Tensor, anchors: slice, scale: float) -> Tensor:
    """The loss summed over `anchors`: each first text must pick its row's second from the later texts of all rows."""
    unit = normalize(embeddings, dim=-1)
    candidates = unit[:, 1:].transpose(0, 1).flatten(0, 1)
    wanted = torch.arange(len(unit), device=unit.device)[anchors]
    return cross_entropy(scale * unit[anchors, 0] @ candidates.T, wanted, reduction="sum")


class CachedStep:
    """One step's embeddings from all ranks, and the loss's gradient with respect to them."""

    def __init__(self, counts: list[int], world: World, scale: float) -> None:
        """Start a step, on all ranks together. `counts` are the real rows of this rank's micro-batches."""
        self.world, self.scale = world, scale
        totals = world.gather(sum(counts))
        self.row_count = sum(totals)
        starts = accumulate(counts, initial=sum(totals[: world.rank]))
        self.places = [slice(start, start + count) for start, count in zip(starts, counts, strict=False)]
        self.seeds = torch.randint(2**62, (len(counts),)).tolist()
        self.later: list[Tensor] = []

    def embed_later(self, embed: Callable[[int], Tensor], forward_only: AbstractContextManager[None]) -> None:
        if len(self.places) > 1:
            with forward_only:
                self.later = [self._embed(embed, number) for number in range(1, len(self.places))]

    def _embed(self, embed: Callable[[int], Tensor], number: int) -> Tensor:
        torch.manual_seed(self.seeds[number])
        place = self.places[number]
        return embed(number)[: place.stop - place.start]

    def loss(self, embed: Callable[[int], Tensor], number: int) -> Tensor:
        """A tensor with the value of this micro-batch's rows' losses, and the gradient of the whole step's."""
        embeddings = self._embed(embed, number)
        if number == 0:
            self._exchange([embeddings.detach(), *self.later])
        pull = (embeddings * self.gradient[self.places[number]]).sum()
        return pull - pull.detach() + self.losses[number]

    def _exchange(self, own: list[Tensor]) -> None:
        everything = own[0].new_zeros(self.row_count, *own[0].shape[1:])
        everything[self.places[0].start : self.places[-1].stop] = torch.cat(own)
        self.world.all_reduce_sum(everything).requires_grad_()
        self.gradient, self.losses = torch.zeros_like(everything), list[Tensor]()
        # A micro-batch's rows at a time, so that the matrix of all similarities never exists.
        for place in self.places:
            loss = ranking_loss(everything, place, self.scale)
            self.gradient += torch.autograd.grad(loss, everything)[0]
            self.losses.append(loss.detach())
        self.world.all_reduce_sum(self.gradient)
