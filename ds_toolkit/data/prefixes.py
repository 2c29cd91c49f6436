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
    keys = [each.tobytes() for each in sequences]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    links, stem, width = [0], b"", sequences[0].itemsize
    head = LEAST_SHARED * width
    for before, after in pairwise(order):
        first, second = keys[before], keys[after]
        # Neighbours often part where the last ones did, and comparing bytes is much cheaper than searching.
        following = slice(len(stem), len(stem) + width)
        if first.startswith(stem) and second.startswith(stem) and first[following] != second[following]:
            links.append(len(stem) // width)
        elif first[:head] == second[:head]:
            links.append(common_length(sequences[before], sequences[after]))
            stem = first[: links[-1] * width]
        else:
            links.append(0)
    least = np.maximum(LEAST_SHARED, _LEAST_SHARE * np.array([*map(len, sequences)])[order])
    return order, np.array(links) * (links >= least)


def common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """The count of first tokens that two sequences have in common."""
    differs = first[: len(second)] != second[: len(first)]
    if not len(differs):
        return 0
    at = int(differs.argmax())
    return at if differs[at] else len(differs)


def links_within(group: list[int], links: Links | None) -> list[int]:
    """The links that are left among some of the sequences, given by their ascending places in the tree order."""
    if links is None or len(group) < 2:
        return [0] * len(group)
    return [0, *np.minimum.reduceat(links[1 : group[-1] + 1], group[:-1]).tolist()]
