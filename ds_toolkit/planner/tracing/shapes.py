"""A micro-batch's sizes, and the products of them that every tensor's size is a multiple of."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Among a shape's terms: those that add up a product of lengths over packed rows, each with that of the largest row.
LARGEST_OF = {3: 15, 4: 16, 5: 17}
# The term of rows alone, and that of the tokens which a recurrent layer computes: each row in whole chunks.
ROWS, SCANNED = 6, 18
# The term of what the vision tower is given.
VALUES = 19


class Shape(NamedTuple):
    """A micro-batch's sizes. Packed rows count as one, of their total length."""

    rows: int
    source: int
    target: int
    # Of the source's length, or for packed rows the sum of their squares.
    square: int
    # Positions that reach the loss.
    items: int
    # As `square`: of the target's length, and the product of the two.
    target_square: int = 0
    product: int = 0
    # Tokens that common prefixes save.
    shared: int = 0
    # Of packed rows, the largest single `square`, `target_square` and `product`.
    largest: tuple[int, int, int] = (0, 0, 0)
    # The elements of its images' tensors.
    values: int = 0

    @property
    def tokens(self) -> int:
        return self.rows * (self.source + self.target)

    def terms(self, chunk: int, scan_chunk: int) -> NDArray[np.float64]:
        """The products of sizes that tensors grow with.

        The loss takes `chunk` positions at a time, and the first two chunks show all that it holds.
        """
        of_lengths = (1, self.source, self.target, self.square, self.target_square, self.product)
        first = min(self.items, chunk)
        chunks = (self.items, first, min(self.items - first, chunk))
        scanned = self.rows * (self.source + -self.source % (scan_chunk or 1))
        return np.array(
            [*of_lengths, *(self.rows * term for term in of_lengths), *chunks, *self.largest, scanned, self.values],
            dtype=np.float64,
        )


def shape_of(sizes: list[tuple[int, int]], items: int, is_packed: bool, shared: Sequence[int] = ()) -> Shape:
    """A micro-batch's shape. No rows make the stand-in batch of an idle rank."""
    sources, targets = zip(*sizes or [(2, 0)], strict=True)
    if is_packed:
        tokens, square = sum(sources) - sum(shared), sum(n**2 for n in sources) - sum(n**2 for n in shared)
        # A learnt token that is shared reaches the loss once.
        items = min(items, sum(targets) or tokens)
        products = [source * target for source, target in zip(sources, targets, strict=True)]
        largest = max(sources) ** 2, max(targets) ** 2, max(products)
        return Shape(
            1, tokens, sum(targets), square, items, sum(n**2 for n in targets), sum(products), sum(shared), largest
        )
    source, target = max(sources), max(targets)
    return Shape(len(sources), source, target, source**2, items, target**2, source * target)
