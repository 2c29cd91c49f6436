"""Finds the token prefixes that the sequences of a training step have in common.

The sequences are sorted by their tokens. This is called the "tree order", because it lists the leaves of their prefix
tree from left to right. A sequence's "link" is the length of the prefix that it shares with the previous sequence in
that order. The links describe the whole tree, because any two sequences share as many tokens as the smallest link
between them.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

# For each sequence in tree order, the number of leading tokens that it shares with the previous sequence.
Links = NDArray[np.int64]
# The shortest prefix worth sharing, in tokens and as a fraction of the sequence. Sharing copies a sequence's attention
# keys in every layer, and a shorter prefix would save less than the copies cost.
MIN_SHARED, _MIN_SHARED_FRACTION = 8, 1 / 64


def tree_order(sequences: list[NDArray[np.int32]]) -> tuple[list[int], Links]:
    """Sort token sequences so that sequences with a common prefix are neighbours.

    Return the sequences' indices in sorted order, and an array of prefix lengths in the same order. Each length says
    how many leading tokens a sequence shares with the previous sequence. It is 0 if that is too few to be worth
    sharing.
    """
    root = _root_length(sequences)
    keys = [sequence[root:].tobytes() for sequence in sequences]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    links, last_prefix, width = [-root], b"", sequences[0].itemsize
    # Sequences that differ within the first `head` bytes after the root share too little to be worth a search. The root
    # is the prefix that all sequences share. If it is long enough by itself, every further shared token counts.
    head = max(1, MIN_SHARED - root) * width
    for before, after in pairwise(order):
        first, second = keys[before], keys[after]
        # Neighbours often diverge at the same token as the previous pair did. Testing for that by comparing bytes is
        # much cheaper than searching for the first difference.
        following = slice(len(last_prefix), len(last_prefix) + width)
        if first.startswith(last_prefix) and second.startswith(last_prefix) and first[following] != second[following]:
            links.append(len(last_prefix) // width)
        elif first[:head] == second[:head]:
            links.append(common_length(sequences[before][root:], sequences[after][root:]))
            last_prefix = first[: links[-1] * width]
        else:
            links.append(0)
    shared, lengths = root + np.array(links), np.array([*map(len, sequences)])[order]
    return order, np.where(shared >= np.maximum(MIN_SHARED, _MIN_SHARED_FRACTION * lengths), shared, 0)


def _root_length(sequences: list[NDArray[np.int32]]) -> int:
    """Return the length of the prefix that all sequences share, so that the sort can skip it."""
    first, length = sequences[0].tobytes(), min(map(len, sequences))
    for sequence in sequences:
        if not first.startswith(sequence[:length].data) and not (
            length := common_length(sequences[0][:length], sequence)
        ):
            break
    return length


def common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """Return the length of the prefix that two sequences share."""
    differs = first[: len(second)] != second[: len(first)]
    if not len(differs):
        return 0
    index = int(differs.argmax())
    return index if differs[index] else len(differs)


def links_within(positions: NDArray[np.int64], links: Links | None) -> Links:
    """Select some of the sorted token sequences, and return how many leading tokens each shares with the previous one.

    `links` has those counts for the full sorted list, as `tree_order` returns them. `positions` gives the selection, as
    ascending positions in the full list. It may also hold several selections one after another. The count for the first
    sequence of each selection is then meaningless.
    """
    if links is None or len(positions) < 2:
        return np.zeros(len(positions), np.int64)
    # A sparse table for range minima: least[level, i] is the minimum of the 2**level links that end at i.
    least = np.tile(links, (len(links).bit_length(), 1))
    for level, (below, above) in enumerate(pairwise(least)):
        np.minimum(below[: -(1 << level)], below[1 << level :], out=above[1 << level :])
    spans = np.maximum(np.diff(positions), 1)
    levels, after = np.frexp(spans)[1] - 1, positions[1:]
    return np.append(0, np.minimum(least[levels, after], least[levels, after - spans + (1 << levels)]))
