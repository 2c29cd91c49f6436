"""Counts the tokens that each group (the rows of one micro-batch) computes.

The code is vectorised, because a large step has thousands of groups.
"""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.data.prefixes import Links, links_within

# Shape (rows, 2): each row's source tokens and target tokens. Only an encoder-decoder has target tokens.
Sizes = NDArray[np.int64]
# The rows of one micro-batch, as indices into the step's rows.
Group = list[int]


class Groups:
    """Several groups, each the rows of one micro-batch, concatenated into flat arrays.

    `links` gives the number of leading tokens that each row shares with the previous row. If it is given, the step's
    rows and the rows of each group must be in tree order, which `data/prefixes.py` explains.
    """

    def __init__(self, groups: Sequence[Group], links: Links | None = None) -> None:
        self.rows = np.fromiter(chain.from_iterable(groups), np.int64)
        self.counts = np.fromiter(map(len, groups), np.int64)
        self._starts = (self.counts.cumsum() - self.counts)[self.counts > 0]
        # For each row, the number of leading tokens that it shares with the previous row of its group.
        self.shared = links_within(self.rows, links)
        self.shared[self._starts] = 0

    def computed_tokens(self, sizes: Sizes, packed: bool) -> NDArray[np.int64]:
        """Return the number of tokens that each micro-batch computes.

        If it is `packed`, a shared prefix counts only once. Otherwise the padding counts too.
        """
        tokens, has_rows = np.zeros_like(self.counts), self.counts > 0
        if packed:
            tokens[has_rows] = np.add.reduceat(np.add(*sizes[self.rows].T) - self.shared, self._starts)
        else:
            tokens[has_rows] = self.counts[has_rows] * np.add(*np.maximum.reduceat(sizes[self.rows], self._starts).T)
        return tokens

    def spans(self, per_row: int = 1) -> list[slice]:
        """Return each group's slice of a flat array that has `per_row` entries for each row."""
        return [slice(*ends) for ends in pairwise([0, *(per_row * self.counts.cumsum()).tolist()])]
