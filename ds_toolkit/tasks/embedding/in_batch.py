"""Computes the in-batch negatives loss over a whole step, on all ranks (gradient caching, Gao et al. 2021).

Every row's loss depends on every other row's embedding, so no backward pass can start until all rows are embedded. Each
rank first embeds all its micro-batches, and keeps an autograd graph only for the first micro-batch. The ranks then
exchange the embeddings, and the loss's gradient with respect to the embeddings. Finally each later micro-batch runs
again, with a graph and the same dropout, and backpropagates its part of that gradient.

A text that any row of the step lists as a positive for a query is never used as a negative for that query.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from ds_toolkit.distributed.world import World


@dataclass(frozen=True)
class RowTexts:
    """Identifies a row's texts by checksums of their tokens, so that copies of a text in other rows can be found.

    The order is the anchor (the query), then the positives, then the negatives. `positives` counts the positives.
    """

    checksums: tuple[int, ...]
    positives: int

    @classmethod
    def of(cls, texts: list[list[int]], positives: int) -> "RowTexts":
        return cls(tuple(xxhash.xxh3_64_intdigest(np.array(text, np.int32).tobytes()) for text in texts), positives)


class Ranking:
    """Computes the in-batch negatives loss for a set of rows, whose texts serve as each other's negatives.

    A row's first text is its anchor (the query). The remaining texts of all rows form one pool of candidates. Each
    anchor must pick out its positives from that pool.

    The methods take `embeddings` of shape (texts, width), which has the first row's texts, then the second row's, and
    so on.
    """

    def __init__(self, rows: Sequence[RowTexts]) -> None:
        self.rows = rows
        # Where each row's texts start, followed by the count of all texts.
        self.starts = np.cumsum([0, *(len(row.checksums) for row in rows)])
        self.candidates = np.delete(np.arange(self.starts[-1]), self.starts[:-1])
        # For each anchor, the texts that match it: itself, and its positives in any row.
        self.matches: dict[int, set[int]] = defaultdict(set)
        for row in rows:
            self.matches[row.checksums[0]].update(row.checksums[: 1 + row.positives])
        # For each text, its places among the candidates.
        self.places: dict[int, list[int]] = defaultdict(list)
        for place, checksum in enumerate(chain.from_iterable(row.checksums[1:] for row in rows)):
            self.places[checksum].append(place)

    def _matching_places(self, row: RowTexts) -> list[int]:
        return [place for checksum in self.matches[row.checksums[0]] for place in self.places.get(checksum, ())]

    def has_copies(self) -> bool:
        """Whether a text that matches some row's anchor (its query) also occurs elsewhere among the candidate texts.

        For example, the result is true if two rows have the same positive text.
        """
        return any(len(self._matching_places(row)) > row.positives for row in self.rows)

    def loss(self, embeddings: Tensor, rows: slice, scale: float) -> Tensor:
        """Return the in-batch negatives loss, summed over the slice `rows`.

        For each positive text of a row, the cross-entropy of picking that text from among all negatives is computed. A
        row's loss is the mean of these cross-entropies. The logits are cosine similarities times `scale`.
        """
        numbers = range(len(self.rows))[rows]
        terms = [(number, positive) for number in numbers for positive in range(self.rows[number].positives)]
        anchors = np.array([self.starts[number] for number, _ in terms], np.int64)
        targets = np.array([self.starts[number] - number + positive for number, positive in terms], np.int64)
        weights = np.array([1 / self.rows[number].positives for number, _ in terms], np.float32)
        is_left_out = np.zeros((len(terms), len(self.candidates)), bool)
        for term, (number, _) in enumerate(terms):
            is_left_out[term, self._matching_places(self.rows[number])] = True
        is_left_out[np.arange(len(terms)), targets] = False

        def placed(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(embeddings.device)

        unit = normalize(embeddings, dim=-1)
        logits = scale * unit[placed(anchors)] @ unit[placed(self.candidates)].T
        losses = cross_entropy(logits.masked_fill(placed(is_left_out), -torch.inf), placed(targets), reduction="none")
        return (losses * placed(weights)).sum()

    def hits(self, embeddings: Tensor) -> list[bool]:
        """Return, for each row, whether its anchor is nearer to one of its positives than to all of its negatives.

        Only the negatives that the row itself lists count, and rows that list no negatives are left out.
        """
        unit, hits = normalize(embeddings, dim=-1), []
        for row, (start, stop) in zip(self.rows, pairwise(self.starts), strict=True):
            negatives = [
                index for index, text in enumerate(row.checksums) if text not in self.matches[row.checksums[0]]
            ]
            if negatives:
                cosines = unit[start:stop] @ unit[start]
                hits.append(bool(cosines[1 : 1 + row.positives].max() >= cosines[negatives].max()))
        return hits


class CachedStep:
    """Holds one optimizer step's embeddings from all ranks, and the loss's gradient with respect to them.

    With this cached gradient, each micro-batch can run its backward pass separately.
    """

    def __init__(self, batches: list[list[RowTexts]], world: World, scale: float) -> None:
        """Gather the checksums of the step's texts from all ranks. All ranks must call this together.

        `batches` has one list for each of this rank's micro-batches. A list holds the text checksums of each real row
        in that micro-batch.
        """
        self.world, self.scale = world, scale
        shares = world.gather([*chain.from_iterable(batches)])
        self.ranking = Ranking([*chain.from_iterable(shares)])
        ends = list(accumulate(map(len, batches), initial=sum(map(len, shares[: world.rank]))))
        # For each micro-batch: where its rows lie among the step's rows, and its texts among the step's texts.
        self.rows = [slice(*span) for span in pairwise(ends)]
        self.places = [slice(*span) for span in pairwise(self.ranking.starts[ends].tolist())]
        self.seeds = torch.randint(2**62, (len(batches),)).tolist()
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
        """Embed micro-batch `number` by calling `embed`, and return a scalar to backpropagate.

        The scalar's value is the loss of this micro-batch's rows. Its gradient with respect to this micro-batch's
        embeddings is the gradient of the whole step's loss.
        """
        embeddings = self._embed(embed, number)
        if number == 0:
            self._exchange([embeddings.detach(), *self.later])
        pull = (embeddings * self.gradient[self.places[number]]).sum()
        return pull - pull.detach() + self.losses[number]

    def _exchange(self, own: list[Tensor]) -> None:
        everything = own[0].new_zeros(int(self.ranking.starts[-1]), own[0].shape[1])
        everything[self.places[0].start : self.places[-1].stop] = torch.cat(own)
        self.world.all_reduce_sum(everything).requires_grad_()
        self.gradient, self.losses = torch.zeros_like(everything), list[Tensor]()
        # Compute the loss for one micro-batch's rows at a time, so that the matrix of all similarities never exists.
        for rows in self.rows:
            loss = self.ranking.loss(everything, rows, self.scale)
            self.gradient += torch.autograd.grad(loss, everything)[0]
            self.losses.append(loss.detach())
        self.world.all_reduce_sum(self.gradient)
