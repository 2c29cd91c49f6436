"""Track whether this rank is waiting for other ranks or for its GPU.

The watchdog uses this to blame a hang on the ranks that are not waiting.
"""

from collections.abc import Iterator
from contextlib import contextmanager

_depth = 0


@contextmanager
def waiting() -> Iterator[None]:
    """Mark this rank as waiting for the duration of a block, or of a decorated function."""
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


def is_waiting() -> bool:
    return _depth > 0
