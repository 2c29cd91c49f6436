"""Run `ds-toolkit train` and `ds-toolkit evaluate`. Other commands also start their ranks with `on_ranks` here."""

import gc
import json
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from typing import Any

from ds_toolkit.cli.flags import read_settings
from ds_toolkit.config import defaults
from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed import launch, restart
from ds_toolkit.setup.rank import init_rank
from ds_toolkit.utils import notices


def train_or_evaluate(command: str, arguments: list[str]) -> int:
    settings, wants_json = read_settings(command, arguments)
    return on_ranks(command, arguments, settings, as_json if wants_json else None, "ds_toolkit.run:run")


def as_json(result: dict[str, Any]) -> str:
    return json.dumps(result, indent=2)


@contextmanager
def _importing_libraries() -> Iterator[None]:
    """Keep the garbage collector off the objects that the `with` block creates by importing torch and transformers.

    There are about a million of them, and none is garbage. Each full collection would take half a second to scan them.
    """
    if "transformers" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def on_ranks(
    command: str, arguments: list[str], settings: Settings, show: Callable[[Any], str] | None, work: str, **extra: Any
) -> int:
    """Run a command on all ranks, and return the exit status.

    If --devices asks for ranks that no launcher has started, this process starts them and waits. Otherwise this process
    is itself a rank, and calls the command's function.

    `work` names that function as "module:function". Passing a name delays the slow import of the module, so that a
    wrong flag is reported at once.

    `show` is an optional function that formats the command's result as text. If it is given, that text is all that is
    printed to standard output.
    """
    starts_ranks = launch.must_start_ranks(settings.devices)
    # `doctor` without a job does not use the default model and data, so the notice about them is dropped.
    with nullcontext() if extra.get("has_job", True) else notices.held():
        settings = defaults.complete(settings, trains=command not in ("evaluate", "generate", "chat"))
    if starts_ranks and settings.devices:
        # Flags that do not go together are refused once, before any rank starts.
        defaults.choose_strategy(settings, settings.devices, launch.gpus_per_rank(settings))
        return restart.run_ranks([command, *arguments], settings.devices)

    environment = dict(os.environ)
    try:
        with ExitStack() as running:
            running.enter_context(redirect_stdout(sys.stderr if show else sys.stdout))
            with _importing_libraries():
                context = running.enter_context(init_rank(settings))
                context.screen.shows_phases = command in ("train", "evaluate")
                context.screen.phase("importing the libraries")
                function = pkgutil.resolve_name(work)
            result = function(context, **extra)
    except restart.RestartError as error:
        restart.restart_run(error, [command, *arguments], environment)
    if show and context.world.is_main:
        print(show(result), flush=True)
    launch.leave_world(context.world)
    return int(result.get("ok") is False)
