"""Turn signals such as SIGTERM, and the death of the launcher, into a request to stop at the end of a step.

This module does not import torch.
"""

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

# The toolkit's launcher (`--devices`) sets this variable to its process id.
OWN_LAUNCHER = "DS_TOOLKIT_LAUNCHER"
_USUAL_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Sent by a terminal that closes, and by job schedulers that warn of a time limit.
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# Once the launcher is dead, nothing else would kill a stuck rank. So a rank gets this long to finish its step and start
# saving, and then exits.
_ORPHAN_SECONDS = 25
# The time limit if the launcher forwarded a signal before it exited. That is an orderly stop, so a slow step may
# finish.
_SIGNALLED_ORPHAN_SECONDS = 600

_is_deferring = False
_request = 0
# Held while a checkpoint is written. A rank whose launcher has died does not exit while this lock is held.
saving = threading.Lock()


def requested() -> int:
    """Return the number of the signal that asked this rank to stop, or 0 if none did.

    The answer may differ between ranks, so the caller must make all ranks stop at the same point.
    """
    return _request


def stop_signals() -> list[signal.Signals]:
    """Return the signals that this process treats as a request to stop.

    SIGINT and SIGTERM always count. SIGHUP, SIGUSR1 and SIGUSR2 count unless they are ignored, as under `nohup`, or
    already have a handler.
    """
    return [*_USUAL_SIGNALS, *(number for number in _OTHER_SIGNALS if signal.getsignal(number) == signal.SIG_DFL)]


def is_deferring() -> bool:
    return _is_deferring


def request_stop(signal_number: int) -> None:
    """Record a request to stop, as if the signal `signal_number` had arrived.

    When one rank gets a signal, the other ranks call this function. That gives them, too, the time to finish their step
    and save, even if the launcher exits meanwhile. Outside a `deferring_signals` block, the call does nothing.
    """
    global _request
    if _is_deferring:
        _request = _request or signal_number


@contextmanager
def deferring_signals(keeps_running: bool = False) -> Iterator[None]:
    """Within the `with` block, record a signal such as SIGTERM or Ctrl-C as a request to stop, instead of exiting.

    A second Ctrl-C exits at once. A second SIGTERM does not, because a launcher may repeat the SIGTERM that the user
    sent.

    Normally the earlier signal handlers are restored after the block. But if a signal has arrived, the process is
    assumed to be exiting, and further signals are ignored. Set `keeps_running` to restore the handlers in that case
    too.
    """
    global _is_deferring, _request
    # Python runs signal handlers in the main thread, which may be stuck in a collective. But it writes each signal's
    # number to the wakeup socket at once, so a thread listens there.
    read_end, write_end = socket.socketpair()
    write_end.setblocking(False)
    numbers = stop_signals()
    listener = threading.Thread(target=_listen, args=[read_end, numbers], daemon=True)
    earlier_pipe = signal.set_wakeup_fd(write_end.fileno())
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
        write_end.shutdown(socket.SHUT_WR)
        listener.join()
        read_end.close()
        write_end.close()
        if keeps_running:
            _request = 0
        # A stopped rank is about to exit. It keeps ignoring signals, so that the launcher's SIGTERM cannot cut off its
        # last message.
        if not _request:
            for number, handler in earlier.items():
                signal.signal(number, handler)


def _listen(pipe: socket.socket, stopping: list[signal.Signals]) -> None:
    global _request
    received: list[int] = []
    while numbers := pipe.recv(64):
        received += [number for number in numbers if number in stopping]
        if received.count(signal.SIGINT) > 1:
            os._exit(128 + signal.SIGINT)
        if received:
            _request = _request or received[0]


def shield_loader_worker(_worker: int) -> None:
    """Make a dataloader worker ignore stop signals unless its parent rank sent them.

    Terminals and job schedulers signal every process of a job, and a dead worker would make the last step fail.
    """
    signal.set_wakeup_fd(-1)
    numbers = (*_USUAL_SIGNALS, *_OTHER_SIGNALS)
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def exit_on_signal_from_rank() -> None:
        while signal.sigwaitinfo(numbers).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=exit_on_signal_from_rank, daemon=True).start()


def on_parent_exit(on_exit: Callable[[], None]) -> None:
    """In a `multiprocessing` child, call `on_exit` from a thread as soon as the parent process has ended."""
    parent: Any = multiprocessing.parent_process()

    def wait_for_parent() -> None:
        parent.join()
        on_exit()

    threading.Thread(target=wait_for_parent, daemon=True).start()


@cache
def watch_launcher() -> None:
    """Start a thread that ends this rank if the launcher process that started the rank exits.

    This is needed because a killed launcher leaves its ranks running. The `deepspeed` launcher does so even on SIGTERM.
    """
    if launchers := _launchers():
        threading.Thread(target=_outlive, args=[launchers], daemon=True).start()


def _launchers() -> list[psutil.Process]:
    """Return the launcher processes that started this rank, or an empty list if no known launcher did.

    A parent process that is not a known launcher is left out. Such a parent may be a shell that started the rank in the
    background, and the rank must keep running when that shell exits.
    """
    parents = psutil.Process().parents()[:2]
    with suppress(psutil.Error, IndexError):
        if "deepspeed.launcher.launch" in parents[0].cmdline():
            return [parents[0], *(parent for parent in parents[1:] if "deepspeed" in " ".join(parent.cmdline()[:3]))]
    is_launched = any(name in os.environ for name in (OWN_LAUNCHER, "TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK"))
    return parents[:1] if is_launched else []


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _outlive(launchers: list[psutil.Process]) -> None:
    """Wait until a launcher process ends, give the rank time to stop and save, and then exit the process."""
    while all(map(_is_alive, launchers)):
        time.sleep(0.5)
    was_signalled = bool(_request)
    if _is_deferring or was_signalled:
        request_stop(signal.SIGHUP)
        time.sleep(_SIGNALLED_ORPHAN_SECONDS if was_signalled else _ORPHAN_SECONDS)
    while saving.locked():
        time.sleep(_ORPHAN_SECONDS / 5)
    os._exit(128 + signal.SIGHUP)
