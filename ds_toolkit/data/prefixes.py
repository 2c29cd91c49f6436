"""Finds the token prefixes that the sequences of a training step have in common.

The sequences are sorted by their tokens, like words in a dictionary. This is called the "tree order", because it lists
the leaves of their prefix tree from left to right.

A sequence's "link" is the number of leading tokens that it shares with the previous sequence in that order. The links
also give the shared prefix of sequences that are not neighbours. For example, if B shares 20 tokens with A, and C
shares 12 with B, then C shares min(20, 12) = 12 with A.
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


def common_length(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    """Return the length of the prefix that two sequences share."""
    differs = first[: len(second)] != second[: len(first)]
    if not len(differs):
        return 0
    index = int(differs.argmax())
    return index if differs[index] else len(differs)


def links_within(positions: NDArray[np.int64], links: Links | None) -> Links:
    """For a subset of sorted token sequences, return how many leading tokens each shares with the one before it.

    `links` holds the same counts for the full sorted list. `positions` holds the subset's indices in the full list, in
    ascending order. For example, `links=[0, 20, 12]` and `positions=[0, 2]` give `[0, 12]`.

    Several subsets may be concatenated in `positions`. The caller must then ignore the first count of each subset.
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
