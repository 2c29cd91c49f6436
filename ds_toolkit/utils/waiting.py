"""Track whether this rank is waiting for other ranks or for its GPU.

When a run hangs, the watchdog (`distributed.watchdog`) reports the ranks that are not waiting as the cause.
"""

from collections.abc import Iterator
from contextlib import contextmanager

_depth = 0


@contextmanager
def waiting() -> Iterator[None]:
    """Mark this rank as waiting for other ranks or for its GPU, during a `with` block or a decorated function."""
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


def is_waiting() -> bool:
    return _depth > 0
