"""One rank of a pool. Run as a program, it takes calls from the process that started it."""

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
    """Does a rank's part of each call. It imports the Trainer late, which a caller with ranks elsewhere never needs."""

    def __init__(self, report_hang: Callable[[str], None] | None = None) -> None:
        self.session: Session | None = None
        self.report_hang = report_hang

    def call(self, method: str, *arguments: Any) -> Any:
        """Run one of the methods below. Between calls no watchdog runs, since the caller may pause or exit."""
        try:
            return getattr(self, method)(*arguments)
        finally:
            launch.stop_watchdog()

    def generate(self, settings: Settings, request: Any, prompts: Any, scratch: Path, is_verbose: bool) -> list[Any]:
        with init_rank(settings, is_verbose, self.report_hang) as context:
            from ds_toolkit.generation.work import run

            path = expanded(request.output_file or context.world.gather(scratch)[0] / "outputs.jsonl")
            run(context, replace(request, output_file=str(path)), prompts, is_temporary=not request.output_file)
            # By bytes, since a text may hold line separators that JSON leaves as they are.
            return context.world.on_main(lambda: [json.loads(line) for line in path.read_bytes().splitlines()])

    def open(self, settings: Settings, bundle: Any, data: Any, is_verbose: bool) -> Any:
        self.close()
        with init_rank(settings, is_verbose, self.report_hang) as context:
            from ds_toolkit.api.session import Session

            self.session = Session(context, bundle, data)
            return self.session.configs()

    def ask(self, method: str, *arguments: Any) -> Any:
        assert self.session is not None
        with self.session.context.active():
            return getattr(self.session, method)(*arguments)

    def close(self) -> None:
        if self.session is not None:
            self.session.close()
            self.session = None


class _Relay(io.StringIO):
    """A standard output that sends its text to the caller, whose own may be a notebook's cell."""

    def __init__(self, line: Connection) -> None:
        super().__init__()
        self.line = line

    def write(self, text: str) -> int:
        with suppress(OSError):
            self.line.send(("text", text))
        return len(text)


def _answer(worker: Worker, path: str) -> tuple[str, Any]:
    try:
        method, arguments = torch.load(path, map_location="cpu", mmap=True, weights_only=False)
        result = worker.call(method, *arguments)
    except UserError as error:
        return "mistake", error
    except ToolkitError as error:
        return "failure", error
    except Exception:
        return "failure", ToolkitError(f"A rank failed.\n\n{traceback.format_exc()}")
    return "result", result if launch.own_place().rank == 0 else None


def _serve(line: Connection) -> None:
    signals.watch_launcher()
    sys.stdout, worker = _Relay(line), Worker(lambda message: line.send(("failure", ToolkitError(message))))
    with suppress(EOFError, OSError):
        while True:
            line.send_bytes(cloudpickle.dumps(_answer(worker, line.recv())))
    worker.close()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
    launch.exit_process(0)
