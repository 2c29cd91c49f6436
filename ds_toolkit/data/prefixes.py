"""The prefixes that a step's sequences have in common.

Sorted by their tokens, sequences are the leaves of their prefix tree from left to right. Any two then share the least
that neighbours between them share, so one number for each sequence describes the tree.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

# For each sequence in tree order, the tokens that it shares with the one before it.
Links = NDArray[np.int64]
# A sequence that shares anything has its keys copied in every layer, which a shorter prefix would not pay for.
LEAST_SHARED, _LEAST_SHARE = 8, 1 / 64


def tree_order(sequences: list[NDArray[np.int32]]) -> tuple[list[int], Links]:
    """The sequences' indices in tree order, and their links."""
    root = _root_length(sequences)
    keys = [each[root:].tobytes() for each in sequences]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    links, stem, width = [-root], b"", sequences[0].itemsize
    # Sequences that part within these bytes share too little. Past a root, every token counts.
    head = max(1, LEAST_SHARED - root) * width
    for before, after in pairwise(order):
        first, second = keys[before], keys[after]
        # Neighbours often part where the last ones did, and comparing bytes is much cheaper than searching.
        following = slice(len(stem), len(stem) + width)
        if first.startswith(stem) and second.startswith(stem) and first[following] != second[following]:
            links.append(len(stem) // width)
        elif first[:head] == second[:head]:
            links.append(common_length(sequences[before][root:], sequences[after][root:]))
            stem = first[: links[-1] * width]
        else:
            links.append(0)
    shared, lengths = root + np.array(links), np.array([*map(len, sequences)])[order]
    return order, shared * (shared >= np.maximum(LEAST_SHARED, _LEAST_SHARE * lengths))


def _root_length(sequences: list[NDArray[np.int32]]) -> int:
    """The count of first tokens that all sequences have in common, which a sort need not read again and again."""
    first, length = sequences[0].tobytes(), min(map(len, sequences))
    for each in sequences:
        if not first.startswith(each[:length].data) and not (length := common_length(sequences[0][:length], each)):
            break
    return length


def common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """The count of first tokens that two sequences have in common."""
    differs = first[: len(second)] != second[: len(first)]
    if not len(differs):
        return 0
    at = int(differs.argmax())
    return at if differs[at] else len(differs)


def links_within(places: NDArray[np.int64], links: Links | None) -> Links:
    """The links that are left among some of the sequences, given by their ascending places in the tree order.

    Several such lists may lie end to end. The link of each one's first sequence then means nothing.
    """
    if links is None or len(places) < 2:
        return np.zeros(len(places), np.int64)
    # A sparse table: at each level, the least of the 2**level links that end at each place.
    least = np.tile(links, (len(links).bit_length(), 1))
    for level, (below, above) in enumerate(pairwise(least)):
        np.minimum(below[: -(1 << level)], below[1 << level :], out=above[1 << level :])
    spans = np.maximum(np.diff(places), 1)
    levels, after = np.frexp(spans)[1] - 1, places[1:]
    return np.append(0, np.minimum(least[levels, after], least[levels, after - spans + (1 << levels)]))
