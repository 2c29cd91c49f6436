"""Computes the advantages of GRPO's sampled completions, and turns the completions into rows for the scheduler."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
import pyarrow
from numpy.typing import NDArray

from ds_toolkit.data.examples import IGNORED
from ds_toolkit.data.rows import Rows

Floats = NDArray[np.float64]
# Added to the standard deviation, as in TRL, so that nearly equal rewards do not give large advantages.
_EPSILON = 1e-4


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


def completed(
    prompt_rows: Rows, prompts: Sequence[Sequence[int]], completions: Sequence[Any], together: int = 1
) -> Rows:
    """Build training rows from prompts and their sampled completions. Only the completions' tokens get labels.

    Each prompt and its completion make one token sequence. Every `together` consecutive sequences make one row. The
    result takes its other attributes, such as the data source, from `prompt_rows`.
    """
    lengths = np.array(
        [(len(prompt), len(completion)) for prompt, completion in zip(prompts, completions, strict=True)]
    )
    tokens = np.concatenate([part for pair in zip(prompts, completions, strict=True) for part in pair]).astype(np.int32)
    is_learnt = np.repeat(np.tile([False, True], len(lengths)), lengths.flatten())
    branches = lengths.sum(axis=1).reshape(-1, together)
    ends = np.concatenate([[0], branches.sum(axis=1).cumsum()]).astype(np.int32)
    columns = {
        "input_ids": pyarrow.ListArray.from_arrays(ends, tokens),
        "labels": pyarrow.ListArray.from_arrays(ends, np.where(is_learnt, tokens, IGNORED)),
        "source_size": branches.sum(axis=1),
        "target_size": np.zeros(len(branches), np.int64),
        "items": lengths[:, 1].reshape(-1, together).sum(axis=1),
        "number": np.arange(len(branches)),
        **({"branches": branches.tolist()} if together > 1 else {}),
    }
    # Without a fingerprint, `datasets` would hash the whole table.
    table = datasets.Dataset(pyarrow.table(columns), fingerprint="completions")
    return replace(prompt_rows, table=table, parts=(), passes=1.0)
