"""Ranks that a Python program calls: this process, or processes of its own that live as long as it needs them."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from ds_toolkit.api.worker import Worker
from ds_toolkit.compat.transformers.library_state import LibraryState
from ds_toolkit.distributed import launch
from ds_toolkit.distributed.signals import OWN_LAUNCHER
from ds_toolkit.errors import ToolkitError, UserError
from ds_toolkit.utils import torch_environment

_EXIT_SECONDS = 5


class WorkerPool:
    """Calls a method of `Worker` on every rank, and returns the first one's result."""

    def __init__(self, devices: int | None) -> None:
        self.starts_ranks = launch.must_start_ranks(devices)
        self.size = devices if devices and self.starts_ranks else launch.own_place().size
        self.scratch = Path(tempfile.mkdtemp(prefix="ds_toolkit-pool-"))
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lines: list[Connection] = []
        self._worker, self._state = None if self.starts_ranks else Worker(), LibraryState()
        self._end = weakref.finalize(self, _end, self._worker, self._processes, self._lines, self.scratch)

    @property
    def is_alive(self) -> bool:
        return self._end.alive

    def close(self) -> None:
        self._end()

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a worker method on every rank.

        After any error but a user's mistake the ranks may be out of step, and the pool is closed.
        """
        try:
            if self._worker is not None:
                with self._state.swapped_in():
                    return self._worker.call(method, *arguments)
            with self._parcel((method, arguments)) as path:
                if not self._processes:
                    self._start()
                for line in self._lines:
                    with suppress(OSError):
                        line.send(str(path))
                return self._await()
        except UserError:
            raise
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _parcel(self, content: Any) -> Iterator[Path]:
        """Write the content to a file, which the ranks map instead of each holding a copy.

        cloudpickle takes a notebook's classes too.
        """
        path = self.scratch / "call.pt"
        try:
            try:
                torch.save(content, path, pickle_module=cloudpickle)
            except (TypeError, AttributeError, cloudpickle.pickle.PicklingError) as error:
                raise UserError(
                    f"The model or the data cannot be sent to other processes ({error}). Remove that from them, or run "
                    "the script under a launcher, such as torchrun."
                ) from error
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _start(self) -> None:
        imports = os.pathsep.join(path or os.getcwd() for path in sys.path)
        for environment in launch.rank_environments(self.size):
            environment |= {OWN_LAUNCHER: str(os.getpid()), "PYTHONPATH": imports, "TMPDIR": str(self.scratch)}
            torch_environment.set_defaults(environment)
            ours, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-m", "ds_toolkit.api.worker", str(theirs.fileno())]
                # In a session of their own, so that Ctrl-C reaches the caller alone.
                options: dict[str, Any] = {"pass_fds": [theirs.fileno()], "start_new_session": True}
                self._processes.append(subprocess.Popen(command, env=environment, **options))
            self._lines.append(Connection(ours.detach()))

    def _await(self) -> Any:
        answers: dict[int, tuple[str, Any]] = {}
        is_interrupted = False
        while len(answers) < self.size:
            try:
                busy = [line for rank, line in enumerate(self._lines) if rank not in answers]
                # A mistake is every rank's, unless one of them met it alone and the others wait for that one.
                mistake = next((value for kind, value in answers.values() if kind == "mistake"), None)
                ready: list[Any] = wait(busy, _EXIT_SECONDS if mistake else None)
                if mistake and not ready:
                    self.close()
                    raise mistake
                for line in ready:
                    self._receive(self._lines.index(line), answers, is_interrupted)
            except KeyboardInterrupt:
                if is_interrupted or not self.is_alive:
                    raise
                is_interrupted = True
                for process in self._processes:
                    process.terminate()
        for kind, value in answers.values():
            if kind == "mistake":
                raise value
        return answers[0][1]

    def _receive(self, rank: int, answers: dict[int, tuple[str, Any]], is_interrupted: bool) -> None:
        try:
            kind, value = cloudpickle.loads(self._lines[rank].recv_bytes())
        except (EOFError, OSError):
            self.close()
            if is_interrupted:
                raise KeyboardInterrupt from None
            raise ToolkitError(
                f"Rank {rank} ended without a word, with status {self._processes[rank].returncode}. Most often the "
                "system has killed it for want of memory. Use --strategy zero3, or smaller batches."
            ) from None
        if kind == "text":
            # Ctrl-C also ends the reader of a pipe, while the ranks have yet to hand their weights over.
            with suppress(OSError):
                print(value, end="", flush=True)
        elif kind == "failure":
            raise value
        else:
            answers[rank] = (kind, value)


def _end(worker: Worker | None, processes: list[Any], lines: list[Connection], scratch: Path) -> None:
    if worker is not None:
        worker.close()
    # A rank that is idle leaves when its line closes.
    for line in lines:
        line.close()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS / len(processes))
        process.kill()
        process.wait()
    shutil.rmtree(scratch, ignore_errors=True)
