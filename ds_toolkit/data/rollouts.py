"""Sampled completions: their advantages, and the rows that the scheduler is given for them."""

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
# TRL's, which keeps a group of nearly equal rewards from having large advantages.
_LEAST_SPREAD = 1e-4


def weighted_rewards(by_function: Floats, weights: Sequence[float]) -> Floats:
    """The sum over the last axis. NaN stands for a function that does not apply, and is left only where none does."""
    return np.where(np.isnan(by_function).all(axis=-1), np.nan, np.nansum(by_function * weights, axis=-1))


def spread(rewards: Floats) -> float:
    """The sample standard deviation of those that are known, or 0 if they are fewer than two."""
    known = rewards[~np.isnan(rewards)]
    return float(known.std(ddof=1)) if len(set(known)) > 1 else 0.0


def advantages(rewards: Floats, scaling: str) -> Floats:
    """Each completion's advantage, from rewards as (group, member).

    A completion without a reward gets 0, and is no part of its group's mean.
    """
    found = np.zeros_like(rewards)
    for own, group in zip(found, rewards, strict=True):
        # Equal rewards must give exact zeros, which their mean's rounding would not.
        if deviation := spread(group):
            scale = {"group": deviation, "batch": spread(rewards), "none": 1 - _LEAST_SPREAD}[scaling] + _LEAST_SPREAD
            own[:] = np.nan_to_num(group - np.nanmean(group)) / scale
    return found


def completed(like: Rows, prompts: Sequence[Sequence[int]], completions: Sequence[Any], together: int = 1) -> Rows:
    """Rows of these prompts, each followed by its completion, which is learnt. `together` of them make one row."""
    lengths = np.array([(len(prompt), len(each)) for prompt, each in zip(prompts, completions, strict=True)])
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
    } | ({"branches": branches.tolist()} if together > 1 else {})
    # Given no fingerprint, `datasets` would hash the table.
    table = datasets.Dataset(pyarrow.table(columns), fingerprint="completions")
    return replace(like, table=table, parts=(), passes=1.0)
