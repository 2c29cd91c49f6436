"""The paired bootstrap: every model is scored on the same resamples of the rows, and the differences are collected."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.metrics.scorer import Scorer

RESAMPLES = 1000
CONFIDENCE = 0.95
# The resamples of fewer rows are so alike that any difference would look certain.
_LEAST_ROWS = 5
# For each score, its value on each resample. It is NaN where the score is undefined, as AUC is on a single class.
Replicates = dict[str, NDArray[np.float64]]


def replicates(scorer: Scorer, count: int, numbers: Iterable[int] = range(RESAMPLES)) -> Replicates:
    """Score resamples of `count` rows. A resample depends only on its number and on `count`, which pairs the models."""
    found: Replicates = {}
    if count < _LEAST_ROWS:
        return found
    for number in numbers:
        indices = np.sort(np.random.default_rng(number).integers(count, size=count))
        for name, value in scorer(indices).items():
            found.setdefault(name, np.full(RESAMPLES, np.nan))[number] = value
    return found


def interval(first: NDArray[np.float64], second: NDArray[np.float64]) -> tuple[float, float] | None:
    """Return the percentile interval of `first - second`, or None if most resamples lack the score."""
    differences = (first - second)[np.isfinite(first - second)]
    if 2 * len(differences) < RESAMPLES:
        return None
    low, high = np.quantile(differences, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)
