"""Running a task's checks in this process, on a model that is loaded as a run loads it."""

from contextlib import nullcontext

import torch

from ds_toolkit.checks.comparison import Comparison
from ds_toolkit.checks.runner import ProbeRunner
from ds_toolkit.checks.startup import check_lengths, check_model, describe_fast_paths
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.sources.readers import listed_source
from ds_toolkit.models.load.build import DTYPES, build_model
from ds_toolkit.models.source import open_model
from ds_toolkit.setup.images import with_image_defaults
from ds_toolkit.tasks.choose import choose_task
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from tests.support import grpo

# The device decides on these two fast paths, and no check does.
_KERNELS = ("packed_attention", "fused_loss")
_ROWS = {
    "classification": [{"text": "a", "label": "yes"}, {"text": "b", "label": "no"}],
    "embedding": [{"anchor": "a", "positive": "b"}, {"anchor": "c", "positive": "d"}],
}


def loaded(name, precision, autocast=False, images=False, **values):
    """A task and its `LoadedModel`. With `autocast` the weights stay fp32, as they do without DeepSpeed."""
    values |= {"model_name_or_path": str(name), "do_train": True} | ({} if precision == "fp32" else {precision: True})
    if values.get("task") == "grpo":
        values["reward_funcs"] = [f"{grpo.FILE}:brief"]
    settings = Settings.of(values)
    source, rows = open_model(settings), _ROWS.get(values.get("task"))
    if images:
        source, settings = with_image_defaults(source, settings)
    task = choose_task(source, settings, listed_source("rows", rows) if rows else None)
    return task, LoadedModel(build_model(task.source, task.settings, engine_keeps_masters=not autocast).eval())


def check(task, model, order=None, lengths=None):
    """Run the checks, keep their result in `model.paths`, and return the fast paths that are off, with the reasons.

    `lengths` are those of the longest row and of the fullest micro-batch, for the checks at real sizes.
    """
    dtype = DTYPES[task.settings.precision]
    with (
        torch.no_grad(),
        torch.autocast("cpu", dtype) if model.module.dtype != dtype else nullcontext(),
        order or nullcontext(),
    ):
        if task.generates:
            task.encoder.adapt_generation(model.module.generation_config)
        passes = ProbeRunner(task, model, Comparison(task.settings))
        model.paths = check_model(passes)
        if lengths:
            model.paths = check_lengths(passes, *lengths)
    reasons = describe_fast_paths(task, model)
    return {path: reason for path, reason in reasons.items() if reason and path not in _KERNELS}
