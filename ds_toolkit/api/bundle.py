"""Convert the user's model and data into the form that is sent to the ranks."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pandas as pd
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from ds_toolkit.compat.torch.private import tree_leaves
from ds_toolkit.data.records import Reading, Source
from ds_toolkit.data.sources.readers import dataset_source, file_source, listed_source
from ds_toolkit.data.tensors import Examples, as_column, columns_of_records
from ds_toolkit.errors import UserError
from ds_toolkit.models.load.build import base_model
from ds_toolkit.models.source import ModelSource
from ds_toolkit.models.stored.sentence import HEAD, SentenceRecipe
from ds_toolkit.utils import notices

Data = list[Source] | Examples


@dataclass(frozen=True)
class ModelBundle:
    """The model that the user gave to `Model`, packed for sending to the ranks.

    A Hugging Face model comes with its tokenizer. A plain `torch.nn.Module` comes with its loss function.
    """

    network: Any
    tokenizer: Any = None
    # For a SentenceTransformer, the layers that follow its encoder.
    layers: nn.Sequential | None = None
    recipe: SentenceRecipe | None = None
    # If there is a loss, the network is treated as a plain module, whatever its class.
    loss: Callable[[Any, Any], Any] | None = None
    metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None
    targets: str | Sequence[str] | None = None
    inputs: Sequence[str] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    # For a model that was given by name: the files that it was loaded from, and how it was quantised.
    source: ModelSource | None = None

    @property
    def has_adapter(self) -> bool:
        """Whether the model has a PEFT adapter, in which case `Model.save` writes only the adapter.

        The test is for `peft_config`, because a SentenceTransformer can have an adapter without being a `PeftModel`.
        """
        return bool(getattr(self.network, "peft_config", None))

    def tensors(self) -> dict[str, Tensor]:
        """Return the model's tensors, keyed by the names that they have in a checkpoint."""
        tensors = dict(self.network.state_dict(keep_vars=True))
        if self.layers is not None:
            path = next(path for path, module in self.network.named_modules() if module is base_model(self.network))
            tensors |= self.layers.state_dict(prefix=f"{path}.{HEAD}.layers.".lstrip("."), keep_vars=True)
        return tensors

    def digest(self) -> str:
        """Return one checksum of the values of all the model's tensors."""
        digest = xxhash.xxh3_128()
        for tensor in self.tensors().values():
            digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @notices.shown(warnings.warn)
    def data(self, content: Any, targets: Any, split: str, reading: Reading) -> Data:
        """Convert the data given to `fit`, `evaluate` or `predict` to the form that is sent to the ranks.

        A plain `torch.nn.Module` gets an `Examples` object, which holds its inputs and targets. Any other model gets a
        list of `Source` objects, each of which reads the rows of one file or dataset.
        """
        name = {"train": "The training data", "validation": "The validation data", "test": "The data"}[split]
        if isinstance(content, DataLoader | IterableDataset | datasets.IterableDataset | datasets.DatasetDict):
            raise UserError(
                f"{name} is a {type(content).__name__}, and every rank must be able to take any row. Give one dataset "
                "that has a length, a dataframe or a file."
            )
        if isinstance(content, str | os.PathLike) and targets is None:
            source = file_source(os.path.abspath(content), name, reading, split)
            return self._examples(columns_of_records(source), None, name) if self.loss else [source]
        if self.loss:
            return self._examples(content, targets, name)
        # Only path objects in a list name files. Strings in a list are texts.
        if (
            isinstance(content, list)
            and content
            and all(isinstance(item, os.PathLike) for item in content)
            and targets is None
        ):
            return [file_source(os.path.abspath(path), name, reading, split) for path in content]
        return [_records(content, targets, name, reading)]

    def _examples(self, content: Any, targets: Any, name: str) -> Examples:
        if isinstance(content, TensorDataset) and not self.collate:
            content = content.tensors
        options = (self.targets, self.inputs, self.collate)
        if targets is None and not isinstance(content, Mapping | tuple | Tensor | np.ndarray | pd.DataFrame):
            if not (hasattr(content, "__len__") and hasattr(content, "__getitem__")):
                raise UserError(f"{name} is a {type(content).__name__}. Give a dataset, a dataframe, arrays or a file.")
            if isinstance(content, datasets.Dataset) and not self.collate:
                content = content.with_format("torch")
            elif isinstance(content, list) and content and isinstance(content[0], Mapping) and not self.collate:
                return self._examples(pd.DataFrame(content), None, name)
            return Examples(content, len(content), False, *options)
        tree = _columns(content if targets is None else (content, targets))
        counts = {len(column) for column in tree_leaves(tree)}
        if len(counts) > 1:
            raise UserError(f"The columns of {name} have {min(counts)} to {max(counts)} rows. Make them equally long.")
        return Examples(tree, counts.pop() if counts else 0, True, *options)


def _columns(content: Any) -> Any:
    if isinstance(content, Mapping | pd.DataFrame):
        return {str(name): _columns(column) for name, column in content.items()}
    if isinstance(content, list) and content and not isinstance(content[0], Tensor):
        content = np.fromiter(content, dtype=object, count=len(content))
    return tuple(map(_columns, content)) if isinstance(content, tuple) else as_column(content)


def _records(content: Any, targets: Any, name: str, reading: Reading) -> Source:
    if isinstance(content, tuple) and len(content) == 2 and targets is None:
        content, targets = content
    if targets is None and isinstance(content, datasets.Dataset):
        return dataset_source(name, content, reading)
    if isinstance(content, Mapping):
        content = pd.DataFrame(content)
    if isinstance(content, pd.DataFrame):
        content = content.astype(object).where(content.notna(), None).to_dict("records")
    if isinstance(content, str | os.PathLike) or not hasattr(content, "__len__"):
        raise UserError(f"{name} is a {type(content).__name__}. Give a dataset, a dataframe, a list, or a file alone.")
    items = content.tolist() if hasattr(content, "tolist") else [content[index] for index in range(len(content))]
    rows = [{"text": item} if isinstance(item, str) else _plain(item) for item in items]
    if targets is not None:
        if len(targets) != len(rows):
            raise UserError(f"{name} has {len(rows)} rows and {len(targets)} targets. Make them equally long.")
        rows = [row | {"label": _plain(label)} for row, label in zip(rows, list(targets), strict=True)]
    return listed_source(name, rows, reading)


def _plain(value: Any) -> Any:
    """Convert a tensor or a NumPy value to Python lists and numbers. For a mapping, convert each of its values."""
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
