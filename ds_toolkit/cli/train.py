"""`ds-toolkit train` and `ds-toolkit evaluate`."""

import json
import pkgutil
import sys
from contextlib import redirect_stdout
from typing import Any

from ds_toolkit.cli.flags import read_settings
from ds_toolkit.config import defaults
from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed import launch

TRAIN = "Fine-tune a model. With no flags, a small model on a small sample."
EVALUATE = "Score a model or adapter on validation rows, or write predictions for test rows."


def train(arguments: list[str]) -> int:
    return on_ranks("train", arguments, *read_settings("train", TRAIN, arguments), "ds_toolkit.run:run")


def evaluate(arguments: list[str]) -> int:
    return on_ranks("evaluate", arguments, *read_settings("evaluate", EVALUATE, arguments), "ds_toolkit.run:run")


def on_ranks(command: str, arguments: list[str], settings: Settings, wants_json: bool, work: str, **extra: Any) -> int:
    """Start the ranks, or be one of them. `work` is imported late, so that a wrong flag is answered at once."""
    starts_ranks = launch.must_start_ranks(settings.devices)
    ranks = settings.devices if settings.devices and starts_ranks else launch.own_place().size
    notices: list[str] = []
    settings = defaults.complete(settings, command not in ("evaluate", "generate"), notices.append)
    settings, strategy, ds_template = defaults.choose_strategy(
        settings, ranks, notices.append, launch.gpus_per_rank(settings)
    )
    if starts_ranks:
        return launch.start_ranks([command, *arguments], ranks)

    with redirect_stdout(sys.stderr if wants_json else sys.stdout):
        world = launch.join_world(settings, strategy)
        launch.start_watchdog(world, settings.ddp_timeout)
        from ds_toolkit.report.screen import Screen

        screen = Screen(world.is_main, shows_bars=not settings.forwarded.get("disable_tqdm"))
        for notice in notices if extra.get("has_job", True) else []:
            screen.notify(notice)
        result = pkgutil.resolve_name(work)(settings, strategy, ds_template, world, screen, **extra)
    if wants_json and world.is_main:
        print(json.dumps(result, indent=2), flush=True)
    launch.leave_world(world)
    return int(result.get("ok") is False)
