"""Search for the largest batch size that fits in memory.

The search tries few sizes, because trying a size means launching a run or simulating a step.
"""

from collections.abc import Callable, Mapping
from typing import Any

# The search stops once its bounds are within this fraction of each other, or one apart.
_PRECISION = 0.05
_FASTEST_GROWTH = 8


def largest_batch(
    attempt: Callable[[int], Mapping[str, Any]], capacity: float, start: int, ceiling: int, is_near: bool = False
) -> dict[str, Any]:
    """Search for the largest batch size that fits in memory, up to `ceiling`. The first size tried is `start`.

    `attempt` tries one batch size, and returns a dict such as `{"status": "ok", "value": peak_memory}`. `capacity` is
    the available memory.

    Return a dict with two keys. "rows" is the largest size that fitted. "is_limit" is true if a slightly larger size
    ran out of memory.

    Set `is_near` if `start` is probably close to the result. The search then takes only a small step after `start`.
    """
    peaks: dict[int, float] = {}
    fits, fails, batch = 0, ceiling + 1, min(start, ceiling)
    while fails - fits > max(1, _PRECISION * fits):
        outcome = attempt(batch)
        if outcome["status"] == "ok":
            fits, peaks[batch] = batch, outcome["value"]
        elif outcome["status"] == "out of memory":
            fails = batch
        else:
            return {"rows": fits, "is_limit": False}
        batch = _next_batch(peaks, capacity, fails, has_failed=fails <= ceiling)
        if is_near:
            is_near, margin = False, max(1, int(_PRECISION * start))
            batch = min(fits + margin, ceiling) if fits else max(1, fails - margin)
    return {"rows": fits, "is_limit": fails <= ceiling}


def _next_batch(peaks: dict[int, float], capacity: float, fails: int, has_failed: bool) -> int:
    """Choose the next batch size to try in the search for the largest batch that fits in memory.

    Memory grows linearly with the batch size, so the size is extrapolated from the two largest sizes that fitted. If
    the extrapolated size is already known to be too large, the search bisects instead.
    """
    fits = max(peaks, default=0)
    guess = fails if has_failed else 2 * fits
    if len(peaks) > 1:
        earlier = sorted(peaks)[-2]
        if (slope := (peaks[fits] - peaks[earlier]) / (fits - earlier)) > 0:
            guess = min(fits + int((capacity - peaks[fits]) / slope), _FASTEST_GROWTH * fits)
    guess = max(guess, fits + max(1, int(_PRECISION * fits)))
    if guess >= fails:
        return (fits + fails) // 2 if has_failed else fails - 1
    return guess
