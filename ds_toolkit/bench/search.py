"""Finding the largest batch that fits, in few tries: each costs a launch."""

from collections.abc import Callable
from typing import Any

from ds_toolkit.bench.processes import Outcome

# Larger batches are found to within this share.
_PRECISION = 0.05
_FASTEST_GROWTH = 8


def largest_batch(attempt: Callable[[int], Outcome], capacity: int, start: int, ceiling: int) -> dict[str, Any]:
    """`attempt` gives a batch's peak bytes. The answer has run; `is_limit` says that a slightly larger one did not."""
    peaks: dict[int, int] = {}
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
    return {"rows": fits, "is_limit": fails <= ceiling}


def _next_batch(peaks: dict[int, int], capacity: int, fails: int, has_failed: bool) -> int:
    """Memory grows in a line with the batch, so follow the last two that fit. Halve where that line has misled."""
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
