"""A reference model's log-probabilities, by the checksums of the rows, which outlast any selection or order."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Checksums = NDArray[np.int64]


class ReferenceScores:
    """For each known row, the summed log-probability of each of its answers."""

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
        """The scores as (row, answer). A made-up row has no checksum, and gets zeros."""
        scores = np.zeros((len(checksums), self.scores.shape[1]))
        real = [at for at, each in enumerate(checksums) if each is not None]
        wanted = np.array([checksums[at] for at in real], np.int64)
        places = np.searchsorted(self.checksums, wanted)
        if (places == len(self.checksums)).any() or (self.checksums[places] != wanted).any():
            raise LookupError("The reference model has not scored a row of this batch.")
        scores[real] = self.scores[places]
        return scores
