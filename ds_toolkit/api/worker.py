"""One rank of a `WorkerPool`. When run as a program, this module executes the calls that its parent process sends."""

import io
import json
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import torch

from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed import launch, signals
from ds_toolkit.errors import ToolkitError, UserError
from ds_toolkit.setup.rank import init_rank
from ds_toolkit.utils.files import expanded

if TYPE_CHECKING:
    from ds_toolkit.api.session import Session


@dataclass
class Worker:
    """Runs one rank's part of each call of `Model` or `generate`.

    Modules that import the Trainer are imported inside the methods, because the user's process does not need the
    Trainer when the ranks are separate processes.
    """

    report_hang: Callable[[str], None] | None = None
    session: "Session | None" = None

    def call(self, method: str, *arguments: Any) -> Any:
        """Run the method of this class that is named `method`, and then stop the watchdog that detects hung ranks.

        The watchdog must be off between calls, because the user's process may then pause or exit.
        """
        try:
            return getattr(self, method)(*arguments)
        finally:
            launch.stop_watchdog()

    def generate(self, settings: Settings, request: Any, prompts: Any, scratch: Path, is_verbose: bool) -> list[Any]:
        with init_rank(settings, is_verbose, self.report_hang) as context:
            from ds_toolkit.generation.work import run

            path = expanded(request.output_file or context.world.gather(scratch)[0] / "outputs.jsonl")
            run(context, replace(request, output_file=str(path)), prompts, is_temporary=not request.output_file)
            # Split bytes, because `str.splitlines` would also split at Unicode line separators inside a JSON string.
            return context.world.on_main(lambda: [json.loads(line) for line in path.read_bytes().splitlines()])

    def open(self, settings: Settings, bundle: Any, data: Any, is_verbose: bool) -> Any:
        """Build a new `Session` (this rank's trainer) in place of any earlier one, and return `Session.configs()`."""
        self.close()
        with init_rank(settings, is_verbose, self.report_hang) as context:
            from ds_toolkit.api.session import Session

            self.session = Session(context, bundle, data)
            return self.session.configs()

    def call_session(self, method: str, *arguments: Any) -> Any:
        assert self.session is not None
        with self.session.context.active():
            return getattr(self.session, method)(*arguments)

    def close(self) -> None:
        if self.session is not None:
            self.session.close()
            self.session = None


class _Relay(io.StringIO):
    """A replacement for a worker's standard output that sends the text to the user's process.

    The user's process prints the text, so that it also appears in a notebook.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self.connection = connection

    def write(self, text: str) -> int:
        with suppress(OSError):
            self.connection.send(("text", text))
        return len(text)


def _answer(worker: Worker, path: str) -> tuple[str, Any]:
    """Run the method call that is stored in the file `path`, and return the outcome as a pair.

    After a success, the pair is ("result", return value) on rank 0, and ("result", None) on other ranks. After a
    `UserError`, it is ("user_error", error). After any other error, it is ("failure", error).
    """
    try:
        method, arguments = torch.load(path, map_location="cpu", mmap=True, weights_only=False)
        result = worker.call(method, *arguments)
    except UserError as error:
        return "user_error", error
    except ToolkitError as error:
        return "failure", error
    except Exception:
        return "failure", ToolkitError(f"A rank failed.\n\n{traceback.format_exc()}")
    return "result", result if launch.current_rank_info().rank == 0 else None


def _serve(connection: Connection) -> None:
    signals.watch_launcher()
    sys.stdout, worker = _Relay(connection), Worker(lambda message: connection.send(("failure", ToolkitError(message))))
    with suppress(EOFError, OSError):
        while True:
            connection.send_bytes(cloudpickle.dumps(_answer(worker, connection.recv())))
    worker.close()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
    launch.exit_process(0)
