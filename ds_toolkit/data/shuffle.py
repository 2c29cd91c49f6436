"""Seeded permutations of rows."""

import numpy as np
from numpy.typing import NDArray


def drawn_order(size: int, seed: int, purpose: str, number: int = 0) -> NDArray[np.int64]:
    """A permutation from a random stream of its own, which depends on these arguments alone."""
    return np.random.RandomState([seed, number, *purpose.encode()]).permutation(size)
