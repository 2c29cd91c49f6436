"""Knowing an allocator's failure, and doing work in smaller parts after one. Importing this does not import torch."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")
# From Python and torch, from the CPU's allocator, and from CUDA, NCCL and cuBLAS, which allocate beside torch.
_WORDS = re.compile("MemoryError|can't allocate memory|out of memory|ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, RuntimeError | MemoryError) and bool(_WORDS.search(f"{type(error).__name__} {error}"))


class Splitter:
    """Runs batches whole, or in parts if they do not fit. The work must be this rank's alone, and leave no trace."""

    def __init__(self, may_split: bool) -> None:
        self.may_split = may_split
        self._has_split = False

    def run(self, work: Callable[[Sequence[T]], R], items: Sequence[T], together: int = 1) -> list[R]:
        """The result for each part, in order. So many items at a time stay `together`."""
        try:
            return [work(items)]
        except (RuntimeError, MemoryError) as error:
            if not (self.may_split and is_out_of_memory(error) and len(items) > together):
                raise
        # Only here, past the handler, are the failed pass's tensors gone.
        if not self._has_split:
            logger.info("A batch did not fit in memory, so such batches run in parts. That changes no result.")
        self._has_split, half = True, len(items) // together // 2 * together
        return [*self.run(work, items[:half], together), *self.run(work, items[half:], together)]
