"""Draws seeded permutations of rows."""

import numpy as np
from numpy.typing import NDArray


def drawn_order(size: int, seed: int, purpose: str, number: int = 0) -> NDArray[np.int64]:
    """Return a permutation of `range(size)` that depends only on the arguments, and not on global random state."""
    return np.random.RandomState([seed, number, *purpose.encode()]).permutation(size)
