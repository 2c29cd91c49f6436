"""Computes the advantages of GRPO's sampled completions, and turns the completions into rows for the scheduler."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import datasets
import numpy as np
import pyarrow
from numpy.typing import NDArray

from ds_toolkit.data.examples import IGNORED
from ds_toolkit.data.rows import Rows

Floats = NDArray[np.float64]
# Added to the standard deviation, as in TRL, so that nearly equal rewards do not give large advantages.
_EPSILON = 1e-4


class SampledText(NamedTuple):
    """One sequence to train on: a prompt, and the tokens that follow it. Those that were not sampled are not learnt."""

    prompt: list[int]
    completion: list[int]
    is_sampled: list[bool]

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.completion

    @property
    def labels(self) -> list[int]:
        pairs = zip(self.completion, self.is_sampled, strict=True)
        return [IGNORED] * len(self.prompt) + [token if is_sampled else IGNORED for token, is_sampled in pairs]


def weighted_rewards(by_function: Floats, weights: Sequence[float]) -> Floats:
    """Return the weighted sum of the reward functions' values, over the last axis.

    NaN marks a function that does not apply to a completion. The sum is NaN only if no function applies.
    """
    return np.where(np.isnan(by_function).all(axis=-1), np.nan, np.nansum(by_function * weights, axis=-1))


def spread(rewards: Floats) -> float:
    """Return the sample standard deviation of the rewards that are not NaN, or 0 if no two of them differ."""
    known = rewards[~np.isnan(rewards)]
    return float(known.std(ddof=1)) if len(set(known)) > 1 else 0.0


def advantages(rewards: Floats, scaling: str) -> Floats:
    """Return each completion's advantage. `rewards` and the result have the shape (group, completion).

    A completion whose reward is NaN gets the advantage 0, and does not count in its group's mean.
    """
    result = np.zeros_like(rewards)
    for group_result, group in zip(result, rewards, strict=True):
        # A group of equal rewards must get exact zeros. Subtracting their mean could leave a rounding error.
        if deviation := spread(group):
            scale = {"group": deviation, "batch": spread(rewards), "none": 1 - _EPSILON}[scaling] + _EPSILON
            group_result[:] = np.nan_to_num(group - np.nanmean(group)) / scale
    return result


def completed(prompt_rows: Rows, texts: Sequence[SampledText], together: int = 1) -> Rows:
    """Build training rows from sampled texts. Every `together` consecutive texts make one row.

    The result takes its other attributes, such as the data source, from `prompt_rows`.
    """
    tokens = np.fromiter(chain.from_iterable(text.tokens for text in texts), np.int32)
    labels = np.fromiter(chain.from_iterable(text.labels for text in texts), np.int32)
    branches = np.array([len(text.prompt) + len(text.completion) for text in texts]).reshape(-1, together)
    ends = np.concatenate([[0], branches.sum(axis=1).cumsum()]).astype(np.int32)
    columns = {
        "input_ids": pyarrow.ListArray.from_arrays(ends, tokens),
        "labels": pyarrow.ListArray.from_arrays(ends, labels),
        "source_size": branches.sum(axis=1),
        "target_size": np.zeros(len(branches), np.int64),
        "items": np.array([sum(text.is_sampled) for text in texts]).reshape(-1, together).sum(axis=1),
        "number": np.arange(len(branches)),
        **({"branches": branches.tolist()} if together > 1 else {}),
    }
    # Without a fingerprint, `datasets` would hash the whole table.
    table = datasets.Dataset(pyarrow.table(columns), fingerprint="completions")
    return replace(prompt_rows, table=table, parts=(), passes=1.0)
