"""Recognise out-of-memory errors, and retry a batch in smaller parts. Importing this module does not import torch."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from ds_toolkit.utils.notices import notify

T = TypeVar("T")
R = TypeVar("R")
# Matches the errors of Python, of torch's CPU and GPU allocators, and of CUDA, NCCL and cuBLAS, which allocate outside
# torch.
_OUT_OF_MEMORY_PATTERN = re.compile("MemoryError|can't allocate memory|out of memory|ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, RuntimeError | MemoryError) and bool(
        _OUT_OF_MEMORY_PATTERN.search(f"{type(error).__name__} {error}")
    )


class BatchSplitter:
    """Calls a function on a batch. If memory runs out, calls the function again on each half of the batch.

    The function must use no collectives and have no side effects, because one rank may repeat the call while the other
    ranks do not.
    """

    def __init__(self, may_split: bool) -> None:
        self.may_split = may_split
        self._has_split = False

    def run(self, work: Callable[[Sequence[T]], R], items: Sequence[T], together: int = 1) -> list[R]:
        """Return `[work(items)]`. If memory runs out, halve `items` and retry, as often as necessary.

        The list then has one result for each part, in order. The argument `together` is the size of the groups that
        must not be split. For example, with `together=2`, items 0 and 1 stay in one part, as do items 2 and 3.
        """
        try:
            return [work(items)]
        except (RuntimeError, MemoryError) as error:
            if not (self.may_split and is_out_of_memory(error) and len(items) > together):
                raise
        # Retry outside the `except` block, where the exception no longer keeps the failed pass's tensors alive.
        if not self._has_split:
            notify("A batch did not fit in memory, so such batches run in parts. That changes no result.")
        self._has_split, half = True, len(items) // together // 2 * together
        return [*self.run(work, items[:half], together), *self.run(work, items[half:], together)]
