"""Find the largest batch that fits in few attempts, since each attempt costs a launch or a simulation."""

from collections.abc import Callable, Mapping
from typing import Any

# The search stops once its bounds are within this fraction of each other, or one apart.
_PRECISION = 0.05
_FASTEST_GROWTH = 8


def largest_batch(
    attempt: Callable[[int], Mapping[str, Any]], capacity: float, start: int, ceiling: int, is_near: bool = False
) -> dict[str, Any]:
    """Search for the largest batch that fits, up to `ceiling`.

    `attempt` tries one batch size, and returns a dict with a "status" and, under "value", the peak memory. In the
    result, "rows" is the largest size that fitted, and "is_limit" is true if a slightly larger batch ran out of memory.

    With `is_near`, `start` is a prediction of the result, so the second attempt is a size next to `start`.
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
    """Choose the batch to try next.

    Memory grows linearly with the batch, so extrapolate from the two largest batches that fitted. If that leads to a
    size that has already failed, bisect instead.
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
