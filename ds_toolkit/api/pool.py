"""Run the calls of `Model` and `generate` on the ranks.

If one device is enough, or if a launcher such as torchrun started the script, the user's process is itself a rank.
Otherwise `WorkerPool` starts one worker process for each rank, and these run until the pool is closed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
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
    """Calls a method of `Worker` on every rank, and returns rank 0's result."""

    def __init__(self, devices: int | None) -> None:
        self.starts_ranks = launch.must_start_ranks(devices)
        self.size = devices if devices and self.starts_ranks else launch.current_rank_info().size
        self.scratch = Path(tempfile.mkdtemp(prefix="ds_toolkit-pool-"))
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._worker, self._state = None if self.starts_ranks else Worker(), LibraryState()
        self._end = weakref.finalize(self, _end, self._worker, self._processes, self._connections, self.scratch)

    @property
    def is_alive(self) -> bool:
        return self._end.alive

    def close(self) -> None:
        self._end()

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of `Worker` on every rank.

        Any error other than a `UserError` closes the pool, because the ranks may no longer be synchronised.
        """
        call_file = self.scratch / "call.pt"
        try:
            if self._worker is not None:
                with self._state.swapped_in():
                    return self._worker.call(method, *arguments)
            _write_call(call_file, method, arguments)
            if not self._processes:
                self._start()
            for connection in self._connections:
                with suppress(OSError):
                    connection.send(str(call_file))
            return self._wait_for_result()
        except UserError:
            raise
        except BaseException:
            self.close()
            raise
        finally:
            call_file.unlink(missing_ok=True)

    def _start(self) -> None:
        imports = os.pathsep.join(path or os.getcwd() for path in sys.path)
        for environment in launch.rank_environments(self.size):
            environment |= {OWN_LAUNCHER: str(os.getpid()), "PYTHONPATH": imports, "TMPDIR": str(self.scratch)}
            torch_environment.set_defaults(environment)
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-m", "ds_toolkit.api.worker", str(theirs.fileno())]
                # Each rank gets its own session, so that Ctrl-C reaches only the calling process.
                self._processes.append(
                    subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()], start_new_session=True)
                )
            self._connections.append(ours)

    def _wait_for_result(self) -> Any:
        """Wait for every rank's answer, and return rank 0's result. The first Ctrl-C asks the ranks to stop."""
        answers: dict[int, tuple[str, Any]] = {}
        is_interrupted = False
        while len(answers) < self.size:
            try:
                busy = [connection for rank, connection in enumerate(self._connections) if rank not in answers]
                # All ranks normally raise the same `UserError`. If only one does, the others may wait for it in a
                # collective, so they get a time limit.
                user_error = next((value for kind, value in answers.values() if kind == "user_error"), None)
                ready: list[Any] = wait(busy, _EXIT_SECONDS if user_error else None)
                if user_error and not ready:
                    self.close()
                    raise user_error
                for connection in ready:
                    self._receive(self._connections.index(connection), answers, is_interrupted)
            except KeyboardInterrupt:
                if is_interrupted or not self.is_alive:
                    raise
                is_interrupted = True
                for process in self._processes:
                    process.terminate()
        for kind, value in answers.values():
            if kind == "user_error":
                raise value
        return answers[0][1]

    def _receive(self, rank: int, answers: dict[int, tuple[str, Any]], is_interrupted: bool) -> None:
        """Receive and handle one message from a rank.

        Text is printed, and a failure is raised. A result or a `UserError` is stored in `answers`, under the rank's
        number.
        """
        try:
            kind, value = cloudpickle.loads(self._connections[rank].recv_bytes())
        except (EOFError, OSError):
            self.close()
            if is_interrupted:
                raise KeyboardInterrupt from None
            raise ToolkitError(
                f"Rank {rank} exited unexpectedly, with status {self._processes[rank].returncode}. Most often the "
                "system has killed it for lack of memory. Use --strategy zero3, or smaller batches."
            ) from None
        if kind == "text":
            # Ctrl-C may have ended the reader of standard output, but the ranks must still return their weights.
            with suppress(OSError):
                print(value, end="", flush=True)
        elif kind == "failure":
            raise value
        else:
            answers[rank] = (kind, value)


def _write_call(path: Path, method: str, arguments: tuple[Any, ...]) -> None:
    """Write a method's name and arguments to a file, from which the worker processes read them.

    The workers memory-map the file, so that they share one copy of the tensors. The file is written with cloudpickle,
    because pickle cannot send classes that were defined in a notebook.
    """
    try:
        torch.save((method, arguments), path, pickle_module=cloudpickle)
    except (TypeError, AttributeError, cloudpickle.pickle.PicklingError) as error:
        raise UserError(
            f"The model or the data cannot be sent to other processes ({error}). Remove that object, or run "
            "the script under a launcher, such as torchrun."
        ) from error


def _end(worker: Worker | None, processes: list[Any], connections: list[Connection], scratch: Path) -> None:
    if worker is not None:
        worker.close()
    # An idle rank exits when its connection closes.
    for connection in connections:
        connection.close()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS / len(processes))
        process.kill()
        process.wait()
    shutil.rmtree(scratch, ignore_errors=True)
