"""One rank of a pool. Run as a program, it takes calls from the process that started it."""

import io
import json
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import torch

from ds_toolkit.config import defaults
from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.distributed import launch, signals
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import ToolkitError, UserError
from ds_toolkit.report.screen import Screen

if TYPE_CHECKING:
    from ds_toolkit.api.session import Session


class Worker:
    """What needs transformers' Trainer is imported late, since a caller whose ranks are elsewhere has no use for it."""

    def __init__(self) -> None:
        self.session: Session | None = None

    def _join(self, settings: Settings, is_verbose: bool) -> tuple[Settings, Strategy, Config, World, Screen]:
        ranks, notices = launch.own_place().size, list[str]()
        settings, strategy, template = defaults.choose_strategy(
            settings, ranks, notices.append, launch.gpus_per_rank(settings)
        )
        world = launch.join_world(settings, strategy)
        screen = Screen(world.is_main and is_verbose, shows_bars=not settings.forwarded.get("disable_tqdm"))
        for notice in notices:
            screen.notify(notice)
        return settings, strategy, template, world, screen

    def generate(self, settings: Settings, request: Any, prompts: Any, scratch: Path, is_verbose: bool) -> list[Any]:
        joined = self._join(settings, is_verbose)
        from ds_toolkit.generation.work import run

        world, path = joined[3], request.output_file or str(joined[3].gather(scratch)[0] / "outputs.jsonl")
        run(*joined, replace(request, output_file=path), prompts)
        # By bytes, since a text may hold line separators that JSON leaves as they are.
        return world.on_main(lambda: [json.loads(line) for line in Path(path).expanduser().read_bytes().splitlines()])

    def open(self, settings: Settings, bundle: Any, data: Any, is_verbose: bool) -> Any:
        self.close()
        joined = self._join(settings, is_verbose)
        from ds_toolkit.api.session import Session

        self.session = Session(*joined, bundle, data)
        return self.session.configs()

    def ask(self, method: str, *arguments: Any) -> Any:
        return getattr(self.session, method)(*arguments)

    def close(self) -> None:
        if self.session is not None:
            self.session.close()
            self.session = None


class _Relay(io.StringIO):
    """Printed by the caller, whose standard output may be a notebook's cell."""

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
        result = getattr(worker, method)(*arguments)
    except UserError as error:
        return "mistake", error
    except ToolkitError as error:
        return "failure", error
    except Exception:
        return "failure", ToolkitError(f"A rank failed.\n\n{traceback.format_exc()}")
    return "result", result if launch.own_place().rank == 0 else None


def _serve(line: Connection) -> None:
    signals.watch_launcher()
    sys.stdout, worker = _Relay(line), Worker()
    with suppress(EOFError, OSError):
        while True:
            line.send_bytes(cloudpickle.dumps(_answer(worker, line.recv())))
    worker.close()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
    launch.exit_process(0)
