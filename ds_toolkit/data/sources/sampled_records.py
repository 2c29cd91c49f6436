"""Draws a seeded sample of a source's records, so that --max_eval_samples is not biased by a sorted file."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.data.records import Record, Source
from ds_toolkit.data.shuffle import drawn_order


def sampled(source: Source, count: int, seed: int) -> Source:
    """Return a source with `count` randomly chosen records, in their original order."""
    sizes = [sum(1 for _ in file.scan()) for file in source.files]
    is_chosen = np.zeros(sum(sizes), np.bool_)
    is_chosen[drawn_order(len(is_chosen), seed, "sample")[:count]] = True
    masks = np.split(is_chosen, np.cumsum(sizes)[:-1])
    return Source.joined([_only(file, mask) for file, mask in zip(source.files, masks, strict=True)], source.name)


def _only(file: Source, is_chosen: NDArray[np.bool_]) -> Source:
    def scan() -> Iterator[Record]:
        return compress(file.scan(), is_chosen)

    return replace(file, scan=scan, digest=lambda: f"{file.digest()} {np.packbits(is_chosen).tobytes().hex()}")
