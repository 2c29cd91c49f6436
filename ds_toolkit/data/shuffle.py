"""Draws seeded permutations of rows, and seeded random samples of a data source's rows."""

from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.data.records import Source


def seeded_permutation(size: int, seed: int, purpose: str, number: int = 0) -> NDArray[np.int64]:
    """Return a permutation of `range(size)` that depends only on the arguments, and not on global random state."""
    return np.random.RandomState([seed, number, *purpose.encode()]).permutation(size)


def sampled(source: Source, count: int, seed: int) -> Source:
    """Return a data source with `count` randomly chosen rows of `source`, in their original order.

    The choice is random because the first rows of a sorted file would be a biased sample for --max_eval_samples.
    """
    sizes = [sum(1 for _ in file.scan()) for file in source.files]
    is_chosen = np.zeros(sum(sizes), np.bool_)
    is_chosen[seeded_permutation(len(is_chosen), seed, "sample")[:count]] = True
    masks = np.split(is_chosen, np.cumsum(sizes)[:-1])
    return Source.joined([_only(file, mask) for file, mask in zip(source.files, masks, strict=True)], source.name)


def _only(file: Source, is_chosen: NDArray[np.bool_]) -> Source:
    return replace(
        file,
        scan=lambda: compress(file.scan(), is_chosen),
        digest=lambda: f"{file.digest()} {np.packbits(is_chosen).tobytes().hex()}",
    )
