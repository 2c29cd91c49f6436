"""Run `ds-toolkit train` and `ds-toolkit evaluate`. Other commands also start their ranks with `on_ranks` here."""

import gc
import json
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from typing import Any

from ds_toolkit.cli.flags import read_flags, read_settings, settings_from, settings_parser
from ds_toolkit.config import defaults, groups
from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed import launch, restart
from ds_toolkit.errors import UserError
from ds_toolkit.setup.rank import init_rank
from ds_toolkit.utils import notices

# The flags that `evaluate --server` cannot honour, because they say how a model runs or searches on this machine.
_OF_A_LOCAL_MODEL = {
    *groups.DeviceSettings.__annotations__,
    *("load_in_4bit", "attn_implementation", "chat_template", "chat_template_kwargs", "apply_chat_template"),
    *("generation_num_beams", "generation_config", "prediction_loss_only", "sample_prompt", "dry_run"),
} - {"use_cpu"}


def train(arguments: list[str]) -> int:
    settings, wants_json = read_settings("train", arguments)
    return on_ranks("train", arguments, settings, as_json if wants_json else None, "ds_toolkit.run:run")


def evaluate(arguments: list[str]) -> int:
    parser = settings_parser("evaluate")
    group = parser.add_argument_group("server")
    group.add_argument("--server", metavar="URL", help="score the answers of this server, which has OpenAI's API")
    group.add_argument("--served_model_name", metavar="NAME", help="the server's model (default: its only one)")
    flags = read_flags(parser, "evaluate", arguments)
    server, served_name = flags.pop("server", None), flags.pop("served_model_name", None)
    settings, show = settings_from(flags), as_json if "json" in flags else None
    if server is None:
        if served_name:
            raise UserError("--served_model_name does nothing without --server. Add that, or drop it.")
        return on_ranks("evaluate", arguments, settings, show, "ds_toolkit.run:run")
    if idle := settings.given & _OF_A_LOCAL_MODEL:
        raise UserError(f"--{min(idle)} is for a model that runs here, and --server names another. Drop it.")
    work, settings = "ds_toolkit.serving.evaluate:evaluate", replace(settings, use_cpu=True)
    return on_ranks("evaluate", arguments, settings, show, work, server=server, served_model_name=served_name)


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
        settings = defaults.complete(settings, trains=command not in ("evaluate", "compare", "generate", "chat"))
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
                context.screen.shows_phases = command in ("train", "evaluate", "compare")
                context.screen.phase("importing the libraries")
                function = pkgutil.resolve_name(work)
            result = function(context, **extra)
    except restart.RestartError as error:
        restart.restart_run(error, [command, *arguments], environment)
    if show and context.world.is_main:
        print(show(result), flush=True)
    launch.leave_world(context.world)
    return int(result.get("ok") is False)
