"""Track whether this rank is waiting for other ranks or for its GPU.

When a run hangs, the watchdog (`distributed.watchdog`) reports the ranks that are not waiting as the cause.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

# The number of open `with waiting()` blocks in each thread.
_depths = Counter[int | None]()


@contextmanager
def waiting() -> Iterator[None]:
    """Mark this thread as waiting for other ranks or for the GPU, during a `with` block or a decorated function."""
    _depths[threading.get_ident()] += 1
    try:
        yield
    finally:
        _depths[threading.get_ident()] -= 1


def is_waiting() -> bool:
    """Return whether the main thread is waiting. A background save waits too, but holds up nothing."""
    return _depths[threading.main_thread().ident] > 0
