"""Checks at a run's real sizes, for models whose arithmetic changes past some length or place in a pack.

LongRoPE gives a whole batch other frequencies once one row is long, and Llama 4 scales queries by their index in the
input. A few tokens show neither.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from operator import itemgetter

import torch
from torch import Tensor

from ds_toolkit.checks.comparison import FP32_TOLERANCE, Comparison
from ds_toolkit.checks.probe import Probe

# The model's last states, as (row, token, width), for made-up rows of these lengths.
States = Callable[[list[int]], Tensor]
_SHORTEST, _RUNG = 2, 8
_MEDIAN = 0.5


def find_isolation_length(comparison: Comparison, states: States, longest: int) -> int | None:
    """The most tokens that a row may have without changing a shorter one beside it, or None for any up to `longest`.

    Each length is tried beside a row of an eighth of it, since frequencies hardly matter to a very short one.
    """
    lengths = [longest]
    while lengths[0] > _SHORTEST:
        lengths.insert(0, max(_SHORTEST, lengths[0] // _RUNG))
    for short, long in pairwise(lengths):
        harms = partial(_is_changed_beside, comparison, states, short, Probe(partial(states, [short])))
        if harms(long):
            return short + bisect_left(range(short + 1, long), True, key=harms)
    return None


def _is_changed_beside(comparison: Comparison, states: States, short: int, alone: Probe, length: int) -> bool:
    """Whether the short row, whose states `alone` gives, changes beside a row of this length."""
    size = alone.outputs().shape[1]
    # The copy lets the long row's states go.
    beside = Probe(lambda: states([short, length])[:1, :size].clone())
    return not comparison.agree(beside, alone, _is_median_close, _MEDIAN)


def depends_on_place(comparison: Comparison, states: States, length: int, count: int) -> bool:
    """Whether a row of this length changes at either end of a pack of so many."""
    alone = Probe(lambda: states([length])[0])
    size = len(alone.outputs())

    def at_both_ends() -> Tensor:
        packed = states([length] * count)[0]
        return torch.stack([packed[:size], packed[-size:]])

    ends = Probe(at_both_ends)
    first, last = ends.part(itemgetter(0)), ends.part(itemgetter(1))
    # In fp32 the two ends are compared with each other. Noise is measured on the row alone, which costs far less.
    pairs = ((last, alone if comparison.settings.is_rounded_coarsely else first), (first, alone))
    return not all(comparison.agree(found, expected, _is_median_close, _MEDIAN) for found, expected in pairs)


def _is_median_close(found: Tensor, expected: Tensor) -> bool:
    """Compare the median token. Rounding may send a few to other experts, which changes those by much."""
    return bool(((found - expected).norm(dim=-1) - FP32_TOLERANCE * expected.norm(dim=-1)).quantile(_MEDIAN) <= 0)
