"""A micro-batch's sizes, and the products of them that every tensor's size is a multiple of."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Shape(NamedTuple):
    """A micro-batch's sizes. Packed rows count as one, of their total length."""

    rows: int
    source: int
    target: int
    # Of the source's length, or for packed rows the sum of their squares.
    square: int
    # Positions that reach the loss.
    items: int

    @property
    def tokens(self) -> int:
        return self.rows * (self.source + self.target)

    def terms(self, chunk: int) -> NDArray[np.float64]:
        """The products of sizes that tensors grow with.

        The loss takes `chunk` positions at a time, and the first two chunks show all that it holds.
        """
        of_lengths = (1, self.source, self.target, self.square, self.target**2, self.source * self.target)
        first = min(self.items, chunk)
        chunks = (self.items, first, min(self.items - first, chunk))
        return np.array([*of_lengths, *(self.rows * term for term in of_lengths), *chunks], dtype=np.float64)


def shape_of(sizes: list[tuple[int, int]], items: int, is_packed: bool) -> Shape:
    """A micro-batch's shape. No rows make the stand-in batch of an idle rank."""
    sources, targets = zip(*sizes or [(2, 0)], strict=True)
    if is_packed:
        return Shape(1, sum(sources), 0, sum(length**2 for length in sources), items)
    return Shape(len(sources), max(sources), max(targets), max(sources) ** 2, items)
