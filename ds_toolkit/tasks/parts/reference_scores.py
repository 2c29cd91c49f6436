"""Stores the log-probabilities that a reference model gives to the rows' answers, for DPO and KTO.

They are looked up by each row's checksum, so the order of the rows does not matter.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Checksums = NDArray[np.int64]


class ReferenceScores:
    """A table from a row's checksum to the reference model's summed log-probability of each of the row's answers."""

    def __init__(self, answers_per_row: int) -> None:
        # Sorted by checksum.
        self.checksums: Checksums = np.zeros(0, np.int64)
        self.scores: NDArray[np.float64] = np.zeros((0, answers_per_row))

    def lacks(self, checksums: Checksums) -> NDArray[np.bool_]:
        return ~np.isin(checksums, self.checksums)

    def add(self, checksums: Checksums, scores: NDArray[np.float64]) -> None:
        self.checksums, firsts = np.unique(np.concatenate([self.checksums, checksums]), return_index=True)
        self.scores = np.concatenate([self.scores, scores])[firsts]

    def of(self, checksums: Sequence[int | None]) -> NDArray[np.float64]:
        """Return the stored log-probabilities of the rows with these checksums, as (rows, answers).

        A checksum of None marks a dummy row, which gets zeros.
        """
        scores = np.zeros((len(checksums), self.scores.shape[1]))
        real = [index for index, checksum in enumerate(checksums) if checksum is not None]
        keys = np.array([checksums[index] for index in real], np.int64)
        places = np.searchsorted(self.checksums, keys)
        if (places == len(self.checksums)).any() or (self.checksums[places] != keys).any():
            raise LookupError("The reference model has not scored a row of this batch.")
        scores[real] = self.scores[places]
        return scores
