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
    links, head = [0], LEAST_SHARED * sequences[0].itemsize
    for before, after in pairwise(order):
        shared = _common(sequences[before], sequences[after]) if keys[before][:head] == keys[after][:head] else 0
        links.append(shared if shared >= max(LEAST_SHARED, _LEAST_SHARE * len(sequences[after])) else 0)
    return order, np.array(links)


def _common(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    differs = first[: len(second)] != second[: len(first)]
    at = int(differs.argmax())
    return at if differs[at] else len(differs)


def links_within(group: list[int], links: Links | None) -> list[int]:
    """The links that are left among some of the sequences, given by their ascending places in the tree order."""
    if links is None or len(group) < 2:
        return [0] * len(group)
    return [0, *np.minimum.reduceat(links[1 : group[-1] + 1], group[:-1]).tolist()]
