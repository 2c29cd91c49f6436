"""Forms the batches for generation and prediction, in which every row is padded to the longest row."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")
# The most batches that the sampler gets in one call.
JOINED_BATCHES = 4
# Padding a row with up to this many tokens costs less than running another batch.
_FREE_PADDING = 1024


def has_room(count: int, longest: int, length: int, token_budget: int | None) -> bool:
    """Return whether a padded batch should take one more row, which has `length` tokens.

    The batch has `count` rows so far, each padded to `longest` tokens. It takes the row if it then stays within
    `token_budget`, and if the row would not need too much padding. Without a `token_budget`, it takes any row.
    """
    if token_budget is None:
        return True
    return (count + 1) * longest <= token_budget and longest - length <= max(length, _FREE_PADDING)


def padded_batches(lengths: Sequence[int], most_rows: int, token_budget: int | None, ranks: int = 1) -> list[slice]:
    """Divide rows into batches, and return a slice for each batch. `lengths` are the rows' lengths, longest first.

    A row that exceeds `token_budget` is alone in its batch. With several `ranks`, each slice is large enough for one
    batch on every rank. The caller deals that slice's rows to the ranks round-robin.
    """
    batches, start = [], 0
    for index, length in enumerate(lengths):
        count = (index - start) // ranks
        if count and not (count < most_rows and has_room(count, lengths[start], length, token_budget)):
            batches.append(slice(start, index))
            start = index
    return [*batches, slice(start, len(lengths))] if lengths else []


def joined_batches(batches: Sequence[list[T]], most: int = JOINED_BATCHES) -> list[list[list[T]]]:
    """Group consecutive batches for the sampler, which starts a later batch's row as soon as an earlier row has ended.

    The first batch of a group decides how many rows run at once, so a larger batch starts a group of its own.
    """
    groups: list[list[list[T]]] = []
    for batch in batches:
        if not groups or len(groups[-1]) == most or len(batch) > len(groups[-1][0]):
            groups.append([])
        groups[-1].append(batch)
    return groups
