"""What groups of a step's rows cost, counted for all groups at once: a large run has thousands in each step."""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.data.prefixes import Links, links_within

# Of each row, its tokens in a model's first stack and in its second, which a decoder lacks.
Sizes = NDArray[np.int64]
# The rows of one micro-batch, by their places in the step.
Group = list[int]


class Groups:
    """Groups laid end to end. With `links`, the rows are in tree order, and so is each group."""

    def __init__(self, groups: Sequence[Group], links: Links | None = None) -> None:
        self.rows = np.fromiter(chain.from_iterable(groups), np.int64)
        self.counts = np.fromiter(map(len, groups), np.int64)
        self._starts = (self.counts.cumsum() - self.counts)[self.counts > 0]
        # Of each row, the tokens that it shares with the one before it in its group.
        self.shared = links_within(self.rows, links)
        self.shared[self._starts] = 0

    def computed_tokens(self, sizes: Sizes, packed: bool) -> NDArray[np.int64]:
        """Of each group, its tokens less those that it shares, or with its padding."""
        tokens, has_rows = np.zeros_like(self.counts), self.counts > 0
        if packed:
            tokens[has_rows] = np.add.reduceat(np.add(*sizes[self.rows].T) - self.shared, self._starts)
        else:
            tokens[has_rows] = self.counts[has_rows] * np.add(*np.maximum.reduceat(sizes[self.rows], self._starts).T)
        return tokens

    def spans(self, each: int = 1) -> list[slice]:
        """Where each group lies in an array that has so many entries for each row."""
        return [slice(*ends) for ends in pairwise([0, *(each * self.counts.cumsum()).tolist()])]
