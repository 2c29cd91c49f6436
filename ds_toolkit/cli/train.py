"""`ds-toolkit train` and `ds-toolkit evaluate`."""

import json
import pkgutil
import sys
from contextlib import nullcontext, redirect_stdout
from typing import Any

from ds_toolkit.builders.rank import init_rank
from ds_toolkit.cli.flags import read_settings
from ds_toolkit.config import defaults
from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed import launch
from ds_toolkit.utils import notices

TRAIN = "Fine-tune a model. With no flags, a small model on a small sample."
EVALUATE = "Score a model or adapter on validation rows, or write predictions for test rows."


def train(arguments: list[str]) -> int:
    return on_ranks("train", arguments, *read_settings("train", TRAIN, arguments), "ds_toolkit.run:run")


def evaluate(arguments: list[str]) -> int:
    return on_ranks("evaluate", arguments, *read_settings("evaluate", EVALUATE, arguments), "ds_toolkit.run:run")


def on_ranks(command: str, arguments: list[str], settings: Settings, wants_json: bool, work: str, **extra: Any) -> int:
    """Start the ranks, or be one of them. `work` is imported late, so that a wrong flag is answered at once."""
    starts_ranks = launch.must_start_ranks(settings.devices)
    # Without a job, `doctor` has no use for the default model and data.
    with nullcontext() if extra.get("has_job", True) else notices.held():
        settings = defaults.complete(settings, trains=command not in ("evaluate", "generate"))
    if starts_ranks and settings.devices:
        # Flags that do not go together are refused once, before any rank starts.
        defaults.choose_strategy(settings, settings.devices, launch.gpus_per_rank(settings))
        return launch.start_ranks([command, *arguments], settings.devices)

    with redirect_stdout(sys.stderr if wants_json else sys.stdout), init_rank(settings) as context:
        result = pkgutil.resolve_name(work)(context, **extra)
    if wants_json and context.world.is_main:
        print(json.dumps(result, indent=2), flush=True)
    launch.leave_world(context.world)
    return int(result.get("ok") is False)
