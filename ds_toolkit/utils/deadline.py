"""Interrupt a user's function that takes too long."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# How often the deadline is checked, which is how late a call may be interrupted.
_TICK_SECONDS = 0.1


class Overdue(BaseException):
    """Raised when a function exceeds its time limit.

    It derives from `BaseException`, so that an `except Exception` in the function does not catch it.
    """


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Limit the time of a `with` block: raise `Overdue` in it after `seconds`, and again every second after that.

    The limit uses signals, so it has no effect outside the main thread. The block is not moved to a worker thread,
    because reward functions that check mathematical answers need the main thread for their own timeouts. Those timeouts
    use SIGALRM, so this function uses other signals.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_over, main_thread, due = threading.Event(), threading.get_ident(), time.monotonic() + seconds

    # A timer thread sends SIGRTMIN, which interrupts a call that is waiting. That thread cannot run while a regular
    # expression is being matched, so the kernel's CPU-time timer also sends a signal, SIGVTALRM.
    def interrupt(*_: Any) -> None:
        nonlocal due
        if not is_over.is_set() and time.monotonic() >= due:
            due = time.monotonic() + 1
            raise Overdue

    def send_signals() -> None:
        while not is_over.wait(max(due - time.monotonic(), _TICK_SECONDS)):
            signal.pthread_kill(main_thread, signal.SIGRTMIN)

    signal.signal(signal.SIGRTMIN, interrupt)
    signal.signal(signal.SIGVTALRM, interrupt)
    # Any thread may receive SIGVTALRM. Restart that thread's system call instead of failing it.
    signal.siginterrupt(signal.SIGVTALRM, False)
    threading.Thread(target=send_signals, name="ds_toolkit-deadline", daemon=True).start()
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
        yield
    finally:
        is_over.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
