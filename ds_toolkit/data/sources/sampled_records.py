"""A seeded sample of a source's records, for limits such as --max_eval_samples on a file that is sorted."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.data.records import Record, Source
from ds_toolkit.data.shuffle import drawn_order


def sampled(source: Source, count: int, seed: int) -> Source:
    """The source with this many of its records, in their order."""
    sizes = [sum(1 for _ in file.scan()) for file in source.files]
    is_chosen = np.zeros(sum(sizes), np.bool_)
    is_chosen[drawn_order(len(is_chosen), seed, "sample")[:count]] = True
    shares = np.split(is_chosen, np.cumsum(sizes)[:-1])
    return Source.joined([_only(file, own) for file, own in zip(source.files, shares, strict=True)], source.name)


def _only(file: Source, is_chosen: NDArray[np.bool_]) -> Source:
    def scan() -> Iterator[Record]:
        return compress(file.scan(), is_chosen)

    return replace(file, scan=scan, digest=lambda: f"{file.digest()} {np.packbits(is_chosen).tobytes().hex()}")
