"""The start-up checks of a user's plain `torch.nn.Module` and loss function.

They run before DDP or DeepSpeed wraps the module.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ds_toolkit.compat.torch.private import BatchNorm
from ds_toolkit.data.tensors import ExampleRows
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.tasks.module import ModuleCollator, ModuleLoss
from ds_toolkit.tasks.parts.loaded_model import LoadedModel

_PROBED_ROWS = 8
_CALL_ERRORS = (TypeError, AttributeError, KeyError, IndexError, RuntimeError)


def require_trainable(network: nn.Module) -> None:
    for path, module in network.named_modules():
        if getattr(module, "sparse", False) is True:
            raise UserError(f"{path} has sparse gradients, which AdamW and ZeRO do not take. Use sparse=False.")
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise UserError(f"{path} has no weights until it has run. Call the model once before `fit`.")


def require_no_batch_norm(network: nn.Module) -> None:
    """Refuse a module that has a batch normalisation layer.

    Call this if a step has several micro-batches, because the layer's statistics would then depend on how the step's
    rows are divided.
    """
    for path, module in network.named_modules():
        if isinstance(module, BatchNorm):
            raise UserError(
                f"{path} normalises over the rows that it sees at once, so the result would depend on the devices. "
                "Use LayerNorm or GroupNorm, or one device with whole steps as its micro-batches."
            )


@torch.no_grad()
def checked_loss(
    network: nn.Module, function: Callable[[Any, Any], Any], rows: ExampleRows, device: torch.device
) -> ModuleLoss:
    """Return a `ModuleLoss` that calls the user's module and loss function correctly.

    A few rows are run to find out how the module takes its inputs, and whether the loss function sums or averages.
    Raise `UserError` if either call fails, or if a row's loss depends on the other rows in its batch.
    """
    items = rows.take(np.unique(np.linspace(0, len(rows) - 1, _PROBED_ROWS, dtype=int)).tolist())
    collate, model = ModuleCollator(items[0]), LoadedModel(network.eval())
    objective, batch = ModuleLoss(function, inspect.signature(network.forward).parameters, device), collate(items)
    try:
        outputs = objective.outputs(model, network, batch)
    except _CALL_ERRORS as error:
        columns = tuple(batch["inputs"]) if isinstance(batch["inputs"], Mapping) else ()
        outputs, objective = None, replace(objective, stacked_columns=columns)
        with suppress(*_CALL_ERRORS):
            outputs = objective.outputs(model, network, batch)
        if outputs is None:
            raise UserError(
                f"The model fails on its inputs ({type(error).__name__}: {first_line(error)}). It gets columns by "
                "its arguments' names, or else as one dict or one matrix; choose them with `inputs`."
            ) from error
    if batch["targets"] is None:
        return objective
    try:
        together = objective.summed(outputs, batch)
        alone = sum(objective.loss(model, network, collate([item]), training=False).total for item in items)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise UserError(
            f"The loss function fails ({type(error).__name__}: {first_line(error)}). It is called as "
            "loss(outputs, targets), on batches of one row too."
        ) from error
    reduction = getattr(function, "reduction", None)
    sums = reduction == "sum" or (len(items) > 1 and _is_close(together / len(items), alone) and bool(together))
    has_class_weights = isinstance(function, nn.CrossEntropyLoss | nn.NLLLoss) and function.weight is not None
    if not (sums or _is_close(together, alone)) or (has_class_weights and reduction == "mean"):
        raise UserError(
            "A row's loss depends on the rows beside it, so the result would depend on the devices. Let the loss "
            "function return each row's loss (reduction='none'), or their plain mean."
        )
    return replace(objective, sums=sums)


def _is_close(first: Any, second: Any) -> bool:
    return bool(abs(first - second) <= 1e-4 * abs(second) + 1e-6)
