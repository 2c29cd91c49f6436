"""Whether this rank is waiting for other ranks or for its GPU. The watchdog blames a hang on those that are not."""

from collections.abc import Iterator
from contextlib import contextmanager

_depth = 0


@contextmanager
def waiting() -> Iterator[None]:
    """Mark a block, or as a decorator a function, as one that waits."""
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


def is_waiting() -> bool:
    return _depth > 0
