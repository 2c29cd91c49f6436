"""Running a task's checks in this process, on a model that is loaded as a run loads it."""

from contextlib import nullcontext

import torch

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.sources.readers import listed_source
from ds_toolkit.models.load.build import DTYPES, build_model
from ds_toolkit.models.source import open_model
from ds_toolkit.setup.images import with_image_defaults
from ds_toolkit.tasks.choose import choose_task
from tests.support import grpo

_ROWS = {
    "classification": [{"text": "a", "label": "yes"}, {"text": "b", "label": "no"}],
    "embedding": [{"anchor": "a", "positive": "b"}, {"anchor": "c", "positive": "d"}],
}


def loaded(name, precision, autocast=False, images=False, **values):
    """A task and its model. With `autocast` the weights stay fp32, as they do without DeepSpeed."""
    values |= {"model_name_or_path": str(name), "do_train": True} | ({} if precision == "fp32" else {precision: True})
    if values.get("task") == "grpo":
        values["reward_funcs"] = [f"{grpo.FILE}:brief"]
    settings = Settings.of(values)
    source, rows = open_model(settings), _ROWS.get(values.get("task"))
    if images:
        source, settings = with_image_defaults(source, settings)
    task = choose_task(source, settings, listed_source("rows", rows) if rows else None)
    return task, build_model(task.source, task.settings, engine_keeps_masters=not autocast).eval()


def check(task, model, order=None, lengths=None):
    """Run the checks, and return the fast paths that they turned off, with the reasons.

    `lengths` are those of the longest row and of the fullest micro-batch, for the checks at real sizes.
    """
    dtype = DTYPES[task.settings.precision]
    with (
        torch.no_grad(),
        torch.autocast("cpu", dtype) if model.dtype != dtype else nullcontext(),
        order or nullcontext(),
    ):
        task.verify(model, torch.device("cpu"))
        if lengths:
            task.verify_lengths(*lengths)
    return {path: reason for path, reason in task.obstacles.items() if reason}
