"""One rank of a `WorkerPool`. Run as a program, it serves calls from the process that started it."""

import io
import json
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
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


class Worker:
    """Runs one rank's part of each call.

    The Trainer is imported inside the methods, because a caller whose ranks are other processes never needs it.
    """

    def __init__(self, report_hang: Callable[[str], None] | None = None) -> None:
        self.session: Session | None = None
        self.report_hang = report_hang

    def call(self, method: str, *arguments: Any) -> Any:
        """Run the method of this class that is named `method`, and then stop the watchdog.

        The watchdog must be off between calls, because the calling process may pause or exit.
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
        """Replace this rank's session with a new one, and return its `configs`."""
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
    """A replacement for standard output that sends text to the caller, so that it also appears in a notebook."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self.connection = connection

    def write(self, text: str) -> int:
        with suppress(OSError):
            self.connection.send(("text", text))
        return len(text)


def _answer(worker: Worker, path: str) -> tuple[str, Any]:
    """Run the call stored in a file, and return the kind of outcome with the result or the error."""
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
