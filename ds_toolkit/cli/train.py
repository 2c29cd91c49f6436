"""`ds-toolkit train` and `ds-toolkit evaluate`."""

import json
import sys
from contextlib import redirect_stdout

from ds_toolkit import defaults, launch
from ds_toolkit.cli.flags import read_settings

TRAIN = "Fine-tune a model. With no flags, a small model on a small sample."
EVALUATE = "Score a model or adapter on validation rows, or write predictions for test rows."


def train(arguments: list[str]) -> int:
    return _run("train", TRAIN, arguments)


def evaluate(arguments: list[str]) -> int:
    return _run("evaluate", EVALUATE, arguments)


def _run(command: str, description: str, arguments: list[str]) -> int:
    settings, wants_json = read_settings(command, description, arguments)
    starts_ranks = launch.must_start_ranks(settings.devices)
    ranks = settings.devices if settings.devices and starts_ranks else (launch.launched_place() or launch.Place()).size
    notices: list[str] = []
    settings = defaults.complete(settings, command == "train", notices.append)
    settings, strategy, ds_template = defaults.choose_strategy(
        settings, ranks, notices.append, launch.gpus_per_rank(settings)
    )
    if starts_ranks:
        return launch.start_ranks([command, *arguments], ranks)

    with redirect_stdout(sys.stderr if wants_json else sys.stdout):
        world = launch.join_world(settings, strategy)
        # Imported late, so that mistakes in the flags are answered at once.
        from ds_toolkit.report.screen import Screen
        from ds_toolkit.run import run

        screen = Screen(world.is_main, shows_bars=not settings.forwarded.get("disable_tqdm"))
        for notice in notices:
            screen.notify(notice)
        scores = run(settings, strategy, ds_template, world, screen)
    if wants_json and world.is_main:
        print(json.dumps(scores, indent=2))
    launch.leave_world()
    return 0
