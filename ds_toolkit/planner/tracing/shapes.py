"""Describe a micro-batch by its sizes, such as its number of rows and their length.

Every tensor in a forward or backward pass is proportional in size to some product of those sizes, such as rows x
length. This module calls such a product a *term*.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.ops.attention.recurrent.layout import padded_length

# These constants are indices into `Shape.terms`. LARGEST_OF maps each term that sums a product of lengths over the
# packed rows to the term that has the same product for the largest row only.
LARGEST_OF = {3: 15, 4: 16, 5: 17}
# The number of rows, and the tokens that a recurrent layer computes after rounding each row up to whole chunks.
ROWS, SCANNED = 6, 18
# The positions in the loss's first chunk, and in its second.
CHUNKS = slice(13, 15)
# The elements of the vision tower's input.
VALUES = 19
# The number of terms.
TERMS = VALUES + 1


class Shape(NamedTuple):
    """The sizes of a micro-batch that decide its memory use, such as the number of rows and their length.

    Rows that are packed into one sequence count as a single row of their total length.
    """

    rows: int
    source: int
    target: int
    # The square of the source length. For packed rows, the sum of the squares of their lengths.
    square: int
    # The number of positions on which the loss is computed.
    items: int
    # Like `square`, for the square of the target length, and for the source length times the target length.
    target_square: int = 0
    product: int = 0
    # The tokens that are saved by computing common prefixes once.
    shared: int = 0
    # For packed rows, the largest `square`, `target_square` and `product` of any single row.
    largest: tuple[int, int, int] = (0, 0, 0)
    # For packed rows, how many tokens each adds to the pack.
    own_lengths: tuple[int, ...] = ()
    # The elements in the micro-batch's image tensors.
    values: int = 0
    # Whether this is the last micro-batch of a step that uses the prefix cache, which consists of the cached prefixes.
    is_prefix_pass: bool = False

    @property
    def tokens(self) -> int:
        return self.rows * (self.source + self.target)

    def terms(self, chunk: int, scan_chunk: int) -> NDArray[np.float64]:
        """Return every product of the micro-batch's sizes, such as rows x length, that a tensor can grow with.

        `chunk` is the number of positions on which the loss is computed at a time. `scan_chunk` is the number of tokens
        that a recurrent layer processes at a time.
        """
        of_lengths = (1, self.source, self.target, self.square, self.target_square, self.product)
        # Only the loss's first two chunks get a term, because the loss reaches its peak memory within them.
        first = min(self.items, chunk)
        chunks = (self.items, first, min(self.items - first, chunk))
        scanned = self.rows * (self.source + -self.source % (scan_chunk or 1))
        if scan_chunk and self.own_lengths:
            # A row counts as half a chunk even if it is far shorter, which allows for the state that it starts from.
            scanned = sum(padded_length(max(length, scan_chunk // 2), scan_chunk) for length in self.own_lengths)
        return np.array(
            [*of_lengths, *(self.rows * term for term in of_lengths), *chunks, *self.largest, scanned, self.values],
            dtype=np.float64,
        )


def shape_of(sizes: list[tuple[int, int]], items: int, is_packed: bool, shared: Sequence[int] = ()) -> Shape:
    """Return the `Shape` of a micro-batch. `sizes` has the source length and the target length of each sequence.

    `items` is the number of positions on which the loss is computed. `shared` has the length of each sequence's
    prefix that needs no computing, because another sequence starts with the same tokens.

    If `sizes` is empty, return the shape of the dummy batch that a rank runs when it has no rows.
    """
    sources, targets = zip(*sizes or [(2, 0)], strict=True)
    if is_packed:
        tokens, square = sum(sources) - sum(shared), sum(n**2 for n in sources) - sum(n**2 for n in shared)
        # A supervised token in a shared prefix reaches the loss only once.
        items = min(items, sum(targets) or tokens)
        products = [source * target for source, target in zip(sources, targets, strict=True)]
        largest = max(sources) ** 2, max(targets) ** 2, max(products)
        own = tuple(length - count for length, count in zip_longest(sources, shared, fillvalue=0) if length > count)
        target_square = sum(n**2 for n in targets)
        return Shape(1, tokens, sum(targets), square, items, target_square, sum(products), sum(shared), largest, own)
    source, target = max(sources), max(targets)
    return Shape(len(sources), source, target, source**2, items, target**2, source * target)
