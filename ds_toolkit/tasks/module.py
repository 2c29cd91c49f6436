"""Any `torch.nn.Module`, with a loss function and explicit targets."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ds_toolkit.batching.steps import Batch
from ds_toolkit.compat.torch.private import BatchNorm, tree_flatten, tree_map, tree_map_only, tree_unflatten
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.rows import Rows
from ds_toolkit.data.tensors import ExampleRows, Item
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.base import Loss, Task

Function = Callable[[Any, Any], Any]
_PROBED_ROWS = 8


class ModuleTask(Task):
    """Trains a plain module with the caller's loss function."""

    name = "a plain module"
    can_be_split = False
    reads_through_user_code = True
    keeps_state = True

    def __init__(self, model: nn.Module, loss: Function, metrics: Mapping[str, Function], settings: Settings) -> None:
        # DeepSpeed's buckets are sized by a transformer's block, of 12 h^2 parameters. Here that is the whole model.
        width = min(4096, math.isqrt(sum(parameter.numel() for parameter in model.parameters()) // 12) + 1)
        config = PreTrainedConfig()
        config.hidden_size = width
        super().__init__(ModelSource(None, None, config, None, Head.NONE), settings)
        self.model, self.device, self.loss, self.metrics = model, torch.device("cpu"), loss, metrics
        self.signature = inspect.signature(model.forward).parameters
        self.input_count = sum(each.default is each.empty for each in self.signature.values())
        self.loss_device = self.device
        # Whether the loss function adds up a batch's rows.
        self.sums = False
        # The columns in their order, where the module takes them as one matrix.
        self.stacked_columns: list[str] = []
        self.stand_in: Item | None = None
        for path, module in model.named_modules():
            if getattr(module, "sparse", False) is True:
                raise UserError(f"{path} has sparse gradients, which AdamW and ZeRO do not take. Use sparse=False.")
            if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
                raise UserError(f"{path} has no weights until it has run. Call the model once before `fit`.")

    @property
    def score_names(self) -> tuple[str, ...]:
        return tuple(self.metrics)

    def require_whole_steps_or_no_statistics(self, is_step_split: bool) -> None:
        for path, module in self.model.named_modules() if is_step_split else ():
            if isinstance(module, BatchNorm):
                raise UserError(
                    f"{path} normalises over the rows that it sees at once, so the result would depend on the devices. "
                    "Use LayerNorm or GroupNorm, or one device with whole steps as its micro-batches."
                )

    @torch.no_grad()
    def probe(self, rows: ExampleRows, loss_device: torch.device) -> None:
        """Find how the module takes its inputs, and what the loss function returns, before any engine has it."""
        items = rows.take(np.unique(np.linspace(0, len(rows) - 1, _PROBED_ROWS, dtype=int)).tolist())
        self.stand_in, batch = items[0], self.collate(items)
        self.loss_device = loss_device
        self.model.eval()
        try:
            outputs = self._outputs(self.model, batch)
        except (TypeError, AttributeError, KeyError, IndexError, RuntimeError) as error:
            outputs, self.stacked_columns = None, list(batch["inputs"]) if isinstance(batch["inputs"], Mapping) else []
            with suppress(TypeError, AttributeError, KeyError, IndexError, RuntimeError):
                outputs = self._outputs(self.model, batch)
            if outputs is None:
                raise UserError(
                    f"The model fails on its inputs ({type(error).__name__}: {first_line(error)}). It gets columns by "
                    "its arguments' names, or else as one dict or one matrix; choose them with `inputs`."
                ) from error
        if batch["targets"] is None:
            return
        self.input_count = len(batch["inputs"]) if isinstance(batch["inputs"], tuple | list) else 1
        try:
            together = self._summed(outputs, batch["targets"], len(items))
            alone = sum(self.compute_loss(self.model, self.collate([item]), training=False).total for item in items)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            raise UserError(
                f"The loss function fails ({type(error).__name__}: {first_line(error)}). It is called as "
                "loss(outputs, targets), on batches of one row too."
            ) from error
        self.sums = len(items) > 1 and _is_close(together / len(items), alone) and bool(together)
        self.sums |= getattr(self.loss, "reduction", None) == "sum"
        is_weighted = isinstance(self.loss, nn.CrossEntropyLoss | nn.NLLLoss) and self.loss.weight is not None
        if not (self.sums or _is_close(together, alone)) or (is_weighted and self.loss.reduction == "mean"):  # type: ignore[attr-defined]
            raise UserError(
                "A row's loss depends on the rows beside it, so the result would depend on the devices. Let the loss "
                "function return each row's loss (reduction='none'), or their plain mean."
            )

    def collate(self, rows: list[Any]) -> Batch:
        fed = rows or [self.stand_in]
        inputs, targets = tree_map_only(Tensor, Tensor.cpu, fed[0].examples.batch([item.index for item in fed]))
        return {"inputs": inputs, "targets": targets, "rows": len(fed), "weight": float(bool(rows))}

    def _outputs(self, caller: nn.Module, batch: Batch) -> Any:
        dtype = next((p.dtype for p in self.model.parameters() if p.is_floating_point()), torch.float32)
        inputs = batch["inputs"]
        if self.stacked_columns and isinstance(inputs, Mapping):
            if missing := [name for name in self.stacked_columns if name not in inputs]:
                raise UserError(f"The data lacks the column {missing[0]!r}, which the model reads. Add it.")
            inputs = torch.cat([inputs[name].reshape(batch["rows"], -1).to(dtype) for name in self.stacked_columns], 1)
        inputs = tree_map_only(Tensor, lambda x: x.to(self.device, dtype if x.is_floating_point() else None), inputs)
        if isinstance(inputs, Mapping) and (named := self._by_name(inputs)) is not None:
            outputs = caller(**named)
        else:
            outputs = caller(*inputs) if isinstance(inputs, tuple | list) else caller(inputs)
        return tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, outputs)

    def _by_name(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        """The columns that `forward` names, unless it needs an argument that none of them is."""
        arguments = self.signature.values()
        plain = [each for each in arguments if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        if any(each.default is each.empty and each.name not in inputs for each in plain):
            return None
        named = {each.name: inputs[each.name] for each in plain if each.name in inputs}
        return named or (dict(inputs) if any(each.kind is each.VAR_KEYWORD for each in arguments) else None)

    def _aligned(self, outputs: Any, targets: Any) -> Any:
        """Give targets with a number for each output the outputs' shape and type: (n, 1) - (n,) would be n x n."""
        targets = tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, targets)
        outputs = getattr(outputs, "logits", outputs)
        if isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.numel() == targets.numel():
            return targets.reshape(outputs.shape).to(outputs.dtype)
        return targets

    def _summed(self, outputs: Any, targets: Any, rows: int) -> Tensor:
        device = self.loss_device
        outputs = tree_map_only(Tensor, lambda x: x.to(device), outputs)
        function = self.loss.to(device) if isinstance(self.loss, nn.Module) else self.loss
        targets = tree_map_only(Tensor, lambda x: x.to(device), self._aligned(outputs, targets))
        loss: Tensor = function(getattr(outputs, "logits", outputs), targets)
        return loss if self.sums and loss.dim() == 0 else loss.mean() * rows

    def compute_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        return Loss(self._summed(self._outputs(caller, batch), batch["targets"], batch["rows"]) * batch["weight"])

    def predict(self, rows: list[Any], *, synced_gpus: bool, beams: int | None = None) -> list[Any]:
        outputs = self._outputs(self.model, self.collate(rows))
        return _by_row(getattr(outputs, "logits", outputs), len(rows))

    def score(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        assert isinstance(rows, ExampleRows)
        targets = []
        for chunk in np.array_split(np.arange(len(rows)), -(-len(rows) // self.settings.per_device_eval_batch_size)):
            targets += _by_row(rows.examples.batch(chunk.tolist())[1], len(chunk))
        outputs = stacked(predictions)
        return {
            name: float(metric(outputs, self._aligned(outputs, stacked(targets))))
            for name, metric in self.metrics.items()
        }


def _by_row(outputs: Any, rows: int) -> list[Any]:
    """Split a tree of outputs into one for each row."""
    leaves, structure = tree_flatten(outputs)
    return [tree_unflatten(each, structure) for each in zip(*(_split(leaf, rows) for leaf in leaves), strict=True)]


def _split(value: Any, rows: int) -> list[Any]:
    """Split one output into rows.

    What has no part for each row, such as an auxiliary loss, is None. A lone row may have lost its axis.
    """
    if not isinstance(value, Tensor):
        return [None] * rows
    if value.shape[:1] == (rows,):
        return list(value.cpu().numpy())
    return [value.cpu().numpy()] if rows == 1 else [None] * rows


def stacked(predictions: list[Any]) -> Any:
    """Join predictions as the module would return them for all rows at once, or in a list if their shapes differ."""

    def join(*values: Any) -> Any:
        if any(value is None for value in values):
            return None
        is_even = len({value.shape for value in values}) == 1
        return torch.from_numpy(np.stack(values)) if is_even else [torch.from_numpy(value) for value in values]

    return tree_map(join, *predictions)


def _is_close(first: Any, second: Any) -> bool:
    return bool(abs(first - second) <= 1e-4 * abs(second) + 1e-6)
