"""Defines `Scorer`, which scores any selection of rows cheaply, as a bootstrap needs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
# Takes the sorted indices of some rows, which may repeat, and returns those rows' scores by name.
Scorer = Callable[[Indices], dict[str, float]]


def mean_scorer(values: Mapping[str, NDArray[np.float64]]) -> Scorer:
    """Return a scorer that averages one value for each row. NaN means that the score does not apply to that row."""

    def score(indices: Indices) -> dict[str, float]:
        chosen = {name: column[indices] for name, column in values.items()}
        return {name: float(np.nanmean(column)) for name, column in chosen.items() if not np.isnan(column).all()}

    return score


def ratio_scorer(counts: Mapping[str, tuple[NDArray[Any], NDArray[Any]]]) -> Scorer:
    """Return a scorer that divides the sum of one value of each row by the sum of another, unless that sum is 0."""

    def score(indices: Indices) -> dict[str, float]:
        sums = {
            name: (float(above[indices].sum()), float(below[indices].sum())) for name, (above, below) in counts.items()
        }
        return {name: above / below for name, (above, below) in sums.items() if below}

    return score


def joined(scorers: list[Scorer]) -> Scorer:
    return lambda indices: {name: value for scorer in scorers for name, value in scorer(indices).items()}


def on_some_rows(scorer: Scorer, is_scored: NDArray[np.bool_]) -> Scorer:
    """Extend a scorer that knows only the rows marked in `is_scored`, so that it takes indices of all rows."""
    position = np.cumsum(is_scored) - 1

    def score(indices: Indices) -> dict[str, float]:
        known = position[indices[is_scored[indices]]]
        return scorer(known) if len(known) else {}

    return score
