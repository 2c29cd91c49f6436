"""Being asked to stop: by a signal, or by a launcher that is gone. None of this imports torch."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import psutil

# `--devices` sets this to the id of the process that starts the ranks.
OWN_LAUNCHER = "DS_TOOLKIT_LAUNCHER"
_USUAL_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# From a terminal that closes, and from schedulers that warn of a time limit.
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# Without a launcher nobody would end a rank that is stuck, so it has this long to finish its step and begin to save.
_ORPHAN_SECONDS = 25
# A launcher that passed a signal on and left has not died, and the step that it waits for may take its time.
_SIGNALLED_ORPHAN_SECONDS = 600

_is_deferring = False
_request = 0
# Held while a checkpoint is written, which an orphaned rank lets finish.
saving = threading.Lock()


def requested() -> int:
    """The number of the signal that this rank should stop for, or 0. The ranks must agree on when."""
    return _request


def stop_signals() -> list[signal.Signals]:
    """The signals that ask this process to stop. One that `nohup` ignores, or that other code handles, does not."""
    return [*_USUAL_SIGNALS, *(number for number in _OTHER_SIGNALS if signal.getsignal(number) == signal.SIG_DFL)]


def is_deferring() -> bool:
    return _is_deferring


def join_in(signal_number: int) -> None:
    """Ask for a stop as this signal would, if signals are being deferred.

    A rank that adopts another's request is left to end in order too, when it finds its launcher gone.
    """
    global _request
    if _is_deferring:
        _request = _request or signal_number


@contextmanager
def deferring_signals(outlives_stop: bool = False) -> Iterator[None]:
    """Turn the `stop_signals` into a request to stop.

    A second Ctrl-C exits at once; launchers send SIGTERM of their own.
    """
    global _is_deferring, _request
    # Python's handlers wait for the main thread, which may be stuck in a collective. This pipe is written at once.
    ours, interpreters = socket.socketpair()
    interpreters.setblocking(False)
    numbers = stop_signals()
    listener = threading.Thread(target=_listen, args=[ours, numbers], daemon=True)
    earlier_pipe = signal.set_wakeup_fd(interpreters.fileno())
    earlier = {number: signal.signal(number, lambda *_: None) for number in numbers}
    for number in numbers:
        signal.siginterrupt(number, False)
    _is_deferring, _request = True, 0
    listener.start()
    try:
        yield
    finally:
        _is_deferring = False
        signal.set_wakeup_fd(earlier_pipe)
        interpreters.shutdown(socket.SHUT_WR)
        listener.join()
        ours.close()
        interpreters.close()
        if outlives_stop:
            _request = 0
        # A rank that has stopped is on its way out, and the launcher's own SIGTERM must not cut its message short.
        for number, handler in earlier.items() if not _request else ():
            signal.signal(number, handler)


def _listen(pipe: socket.socket, stopping: list[signal.Signals]) -> None:
    global _request
    interrupts = 0
    while numbers := pipe.recv(64):
        for number in filter(stopping.__contains__, numbers):
            interrupts += number == signal.SIGINT
            if interrupts > 1:
                os._exit(128 + signal.SIGINT)
            _request = _request or number


def shield_loader_worker(_worker: int) -> None:
    """Make a dataloader worker obey its own rank's signals only.

    Terminals and schedulers signal every process of a job, and a worker that died would fail the last step.
    """
    signal.set_wakeup_fd(-1)
    numbers = (*_USUAL_SIGNALS, *_OTHER_SIGNALS)
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def obey_only_the_rank() -> None:
        while signal.sigwaitinfo(numbers).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_only_the_rank, daemon=True).start()


def after_parent(leave: Callable[[], None]) -> None:
    """Have a child of `multiprocessing` call this as soon as its parent has ended."""
    parent: Any = multiprocessing.parent_process()

    def follow() -> None:
        parent.join()
        leave()

    threading.Thread(target=follow, daemon=True).start()


@cache
def watch_launcher() -> None:
    """End this rank if its launcher ends.

    Launchers that are killed leave their ranks running, and `deepspeed` does so even on SIGTERM.
    """
    if launchers := _launchers():
        threading.Thread(target=_outlive, args=[launchers], daemon=True).start()


def _launchers() -> list[psutil.Process]:
    """The launcher's processes.

    Only known launchers count, since a shell that started a rank in the background may end before it.
    """
    parents = psutil.Process().parents()[:2]
    with suppress(psutil.Error, IndexError):
        if "deepspeed.launcher.launch" in parents[0].cmdline():
            return [parents[0], *(each for each in parents[1:] if "deepspeed" in " ".join(each.cmdline()[:3]))]
    is_launched = any(name in os.environ for name in (OWN_LAUNCHER, "TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK"))
    return parents[:1] if is_launched else []


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _outlive(launchers: list[psutil.Process]) -> None:
    global _request
    while all(map(_is_alive, launchers)):
        time.sleep(0.5)
    was_signalled = bool(_request)
    if _is_deferring or was_signalled:
        _request = _request or signal.SIGHUP
        time.sleep(_SIGNALLED_ORPHAN_SECONDS if was_signalled else _ORPHAN_SECONDS)
    while saving.locked():
        time.sleep(_ORPHAN_SECONDS / 5)
    os._exit(128 + signal.SIGHUP)
