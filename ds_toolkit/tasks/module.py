"""The task that trains an arbitrary `torch.nn.Module`, with the user's loss function, inputs and targets."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ds_toolkit.batching.batches import BatchFormat
from ds_toolkit.compat.torch.private import tree_flatten, tree_map, tree_map_only, tree_unflatten
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.rows import Rows
from ds_toolkit.data.tensors import ExampleRows, Item
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective
from ds_toolkit.tasks.parts.predictor import Predictor
from ds_toolkit.tasks.task import CustomMetrics, Task
from ds_toolkit.tokenize.encoder import Encoder


class ModuleBatch(TypedDict):
    """A micro-batch for a plain `torch.nn.Module`: the user's input and target tensors, stacked by row."""

    # Tensors, or tuples or dicts of tensors, whose first dimension is the rows.
    inputs: Any
    targets: Any
    rows: int
    # 0 in the batch of an idle rank, and otherwise 1.
    weight: float


@dataclass(frozen=True)
class ModuleCollator:
    """Stacks the user's examples into a batch.

    A rank that has no examples must still run a forward pass. Such a rank gets a batch of the example `dummy`, with a
    loss weight of 0.
    """

    dummy: Item

    def __call__(self, rows: list[Any], form: BatchFormat | None = None) -> ModuleBatch:
        fed = rows or [self.dummy]
        inputs, targets = tree_map_only(Tensor, Tensor.cpu, fed[0].examples.batch([item.index for item in fed]))
        return {"inputs": inputs, "targets": targets, "rows": len(fed), "weight": 1.0 if rows else 0.0}


@dataclass(frozen=True)
class ModuleLoss(Objective[ModuleBatch]):
    """Calls the user's module on a batch, and then the user's loss function on the outputs.

    `checks/module.py` creates this object, after testing how the module takes its inputs and whether the loss function
    sums or averages.
    """

    function: Callable[[Any, Any], Any]
    # The parameters of the module's `forward`.
    signature: Mapping[str, inspect.Parameter]
    # Where the loss function runs.
    device: torch.device
    # Whether the loss function returns the sum over a batch's rows, and not their mean.
    sums: bool = False
    # If the module takes its input columns as one matrix: those columns, in order.
    stacked_columns: tuple[str, ...] = ()

    def outputs(self, model: LoadedModel, engine: nn.Module, batch: ModuleBatch) -> Any:
        dtype = next((p.dtype for p in model.module.parameters() if p.is_floating_point()), torch.float32)
        inputs = batch["inputs"]
        if self.stacked_columns and isinstance(inputs, Mapping):
            if missing := [name for name in self.stacked_columns if name not in inputs]:
                raise UserError(f"The data lacks the column {missing[0]!r}, which the model reads. Add it.")
            inputs = torch.cat([inputs[name].reshape(batch["rows"], -1).to(dtype) for name in self.stacked_columns], 1)
        inputs = tree_map_only(Tensor, lambda x: x.to(model.device, dtype if x.is_floating_point() else None), inputs)
        if isinstance(inputs, Mapping) and (named := self._by_name(inputs)) is not None:
            return _in_fp32(engine(**named))
        return _in_fp32(engine(*inputs) if isinstance(inputs, tuple | list) else engine(inputs))

    def _by_name(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        """Match the input columns to the parameters of the module's `forward`, and return them as keyword arguments.

        Return None if a required parameter has no column of its name, or if `forward` takes none of the columns.
        """
        arguments = self.signature.values()
        plain = [arg for arg in arguments if arg.kind not in (arg.VAR_POSITIONAL, arg.VAR_KEYWORD)]
        if any(arg.default is arg.empty and arg.name not in inputs for arg in plain):
            return None
        named = {arg.name: inputs[arg.name] for arg in plain if arg.name in inputs}
        return named or (dict(inputs) if any(arg.kind is arg.VAR_KEYWORD for arg in arguments) else None)

    def summed(self, outputs: Any, batch: ModuleBatch) -> Tensor:
        """Apply the user's loss function to `outputs`, and return the loss summed over the batch's rows."""
        both = (outputs, _aligned(outputs, batch["targets"]))
        outputs, targets = tree_map_only(Tensor, lambda x: x.to(self.device), both)
        function = self.function.to(self.device) if isinstance(self.function, nn.Module) else self.function
        loss: Tensor = function(getattr(outputs, "logits", outputs), targets)
        return loss if self.sums and loss.dim() == 0 else loss.mean() * batch["rows"]

    def loss(self, model: LoadedModel, engine: nn.Module, batch: ModuleBatch, *, training: bool) -> Loss:
        return Loss(self.summed(self.outputs(model, engine, batch), batch) * batch["weight"])


def _in_fp32(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, tree)


def _aligned(outputs: Any, targets: Any) -> Any:
    """Give the targets the shape and the dtype of the outputs, if both have the same number of elements.

    Otherwise a loss on outputs of shape (n, 1) and targets of shape (n,) would broadcast them to (n, n).
    """
    outputs, targets = getattr(outputs, "logits", outputs), _in_fp32(targets)
    if isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.numel() == targets.numel():
        return targets.reshape(outputs.shape).to(outputs.dtype)
    return targets


@dataclass
class ModulePredictor(Predictor):
    """Returns a plain module's outputs for each row as predictions, and scores them with the user's metrics."""

    metrics: CustomMetrics
    batch_size: int

    @property
    def score_names(self) -> tuple[str, ...]:
        return tuple(self.metrics)

    def predict(self, model: LoadedModel, rows: list[Any], synced_gpus: bool, beams: int | None = None) -> list[Any]:
        outputs = self.outputs(model, rows)
        return _by_row(getattr(outputs, "logits", outputs), len(rows))

    def score(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        assert isinstance(rows, ExampleRows)
        targets = []
        for chunk in np.array_split(np.arange(len(rows)), math.ceil(len(rows) / self.batch_size)):
            targets += _by_row(rows.examples.batch(chunk.tolist())[1], len(chunk))
        outputs = stacked(predictions)
        return {
            name: float(score(outputs, _aligned(outputs, stacked(targets)))) for name, score in self.metrics.items()
        }


class ModuleTask(Task[ModuleBatch]):
    """Trains an arbitrary `torch.nn.Module`. It is available through the Python class `Model`, but not as a --task."""

    name = "a plain module"
    head = Head.NONE
    can_be_split = has_tokens = False

    @classmethod
    def of(cls, network: nn.Module, loss: ModuleLoss, dummy: Item, metrics: CustomMetrics, settings: Settings) -> Self:
        # DeepSpeed's buckets are sized from `hidden_size` h, for a transformer block of 12 h^2 parameters. So choose h
        # as if the whole module were one such block.
        config = PreTrainedConfig()
        config.hidden_size = min(4096, math.isqrt(sum(weight.numel() for weight in network.parameters()) // 12) + 1)
        encoder = Encoder(ModelSource(None, None, config, None, cls.head), settings, cls.head)
        collator = ModuleCollator(dummy)
        return cls(
            encoder, collator, loss, ModulePredictor(collator, loss, metrics, settings.per_device_eval_batch_size)
        )


def _by_row(outputs: Any, rows: int) -> list[Any]:
    """Split a batch's outputs, which may be nested tuples or dicts of tensors, into one such structure per row."""
    leaves, structure = tree_flatten(outputs)
    return [tree_unflatten(row, structure) for row in zip(*(_split(leaf, rows) for leaf in leaves), strict=True)]


def _split(value: Any, rows: int) -> list[Any]:
    """Split one output tensor of a batch along its first dimension, into a list with one array per row.

    An output without a row dimension, such as an auxiliary loss, gives None for each row. A batch of one row is an
    exception: the whole tensor is taken as that row's output, because the module may have squeezed the row dimension
    away.
    """
    if not isinstance(value, Tensor):
        return [None] * rows
    if value.shape[:1] == (rows,):
        return list(value.cpu().numpy())
    return [value.cpu().numpy()] if rows == 1 else [None] * rows


def stacked(predictions: list[Any]) -> Any:
    """Stack the rows' predictions into tensors, as if the module had run on all rows in one batch.

    An output whose shape differs between rows cannot be stacked, so it becomes a list of tensors.
    """

    def join(*values: Any) -> Any:
        if any(value is None for value in values):
            return None
        is_even = len({value.shape for value in values}) == 1
        return torch.from_numpy(np.stack(values)) if is_even else [torch.from_numpy(value) for value in values]

    return tree_map(join, *predictions)
