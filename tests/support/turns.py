"""File locks by which the pytest-xdist workers of one run take turns on the cores.

Only one job of several ranks runs at a time, and work in a single process runs beside it. A test that is marked `alone`
has no other test beside it. Without xdist, these locks do nothing.
"""

import fcntl
from contextlib import ExitStack, contextmanager

# The folder of the lock files. It is set while a test runs in a worker.
_folder = None
_has_ranks_lock = False


@contextmanager
def _locked(path, mode):
    with open(path, "a") as file:
        fcntl.flock(file, mode)
        try:
            yield
        finally:
            # Closing the file would not release the lock while a forked child still has the file open.
            fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def for_test(folder, alone):
    """Wait until a test may start: when no other test runs if it runs `alone`, and otherwise when no such test runs."""
    global _folder
    with ExitStack() as stack:
        # A worker holds the queue's lock while it waits, so that other workers cannot start test after test before it.
        with _locked(folder / "queue.lock", fcntl.LOCK_EX):
            stack.enter_context(_locked(folder / "cores.lock", fcntl.LOCK_EX if alone else fcntl.LOCK_SH))
        _folder = folder
        try:
            yield
        finally:
            _folder = None


@contextmanager
def for_job(has_several_ranks):
    """Wait until a job may start. One test may start several jobs at once, such as one on each of two hosts."""
    global _has_ranks_lock
    if not has_several_ranks or _folder is None or _has_ranks_lock:
        yield
        return
    with _locked(_folder / "ranks.lock", fcntl.LOCK_EX):
        _has_ranks_lock = True
        try:
            yield
        finally:
            _has_ranks_lock = False
