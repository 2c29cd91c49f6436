"""Checks at a run's real sizes, for models whose arithmetic changes past some length or place in a pack.

LongRoPE gives a whole batch other frequencies once one row is long, and Llama 4 scales queries by their index in the
input. A few tokens show neither.
"""

from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise

from torch import Tensor

# The model's last states, as (row, token, width), for made-up rows of these lengths.
States = Callable[[list[int]], Tensor]
_SHORTEST, _RUNG = 2, 8


def find_isolation_length(states: States, longest: int, tolerance: float) -> int | None:
    """The most tokens that a row may have without changing a shorter one beside it, or None for any up to `longest`.

    Each length is tried beside a row of an eighth of it, since frequencies hardly matter to a very short one.
    """
    lengths = [longest]
    while lengths[0] > _SHORTEST:
        lengths.insert(0, max(_SHORTEST, lengths[0] // _RUNG))
    for short, long in pairwise(lengths):
        alone = states([short])[0]

        def harms(length: int, short: int = short, alone: Tensor = alone) -> bool:
            return _differ(states([short, length])[0, : len(alone)], alone, tolerance)

        if harms(long):
            return short + bisect_left(range(short + 1, long), True, key=harms)
    return None


def depends_on_place(states: States, length: int, count: int, tolerances: tuple[float, float]) -> bool:
    """Whether a row of this length changes in a pack of so many.

    The first tolerance is for the same row at both ends of one pack, and the second for the row alone.
    """
    alone, packed = states([length])[0], states([length] * count)[0]
    first, last = packed[: len(alone)], packed[-len(alone) :]
    return _differ(last, first, tolerances[0]) or _differ(first, alone, tolerances[1])


def _differ(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Compare the median token. Rounding may send a few to other experts, which changes those by much."""
    found, expected = found.float(), expected.float()
    return bool(((found - expected).norm(dim=-1) - tolerance * expected.norm(dim=-1)).quantile(0.5) > 0)
