"""Batches for generation and prediction, in which every row is padded to the longest."""

from collections.abc import Sequence

# Up to so many tokens of padding on a row cost less than another batch would.
_FREE_PADDING = 1024


def has_room(count: int, longest: int, length: int, token_budget: int | None) -> bool:
    """Whether a batch of `count` rows, padded to `longest`, should take one more row of this length.

    It does if it stays within the budget and the row is not mostly padding. Without a budget it always does.
    """
    if token_budget is None:
        return True
    return (count + 1) * longest <= token_budget and longest - length <= max(length, _FREE_PADDING)


def padded_batches(lengths: Sequence[int], most_rows: int, token_budget: int | None, ranks: int = 1) -> list[slice]:
    """Cut rows, which come longest first, into batches. A row above the budget is a batch of its own.

    With several ranks, each slice is a round: one batch for each rank, whose rows are dealt out in turn.
    """
    batches, start = [], 0
    for at, length in enumerate(lengths):
        count = (at - start) // ranks
        if count and not (count < most_rows and has_room(count, lengths[start], length, token_budget)):
            batches.append(slice(start, at))
            start = at
    return [*batches, slice(start, len(lengths))] if lengths else []
