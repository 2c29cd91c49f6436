"""The rows of a module that is not a Hugging Face model: tensors of any shape, which stay as their owner has them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch
import xxhash
from torch.utils.data import default_collate

from ds_toolkit.compat.arrow import fingerprint_of
from ds_toolkit.compat.torch.private import tree_leaves, tree_map
from ds_toolkit.data.class_names import as_stored
from ds_toolkit.data.examples import RowSchema
from ds_toolkit.data.fields import number_of
from ds_toolkit.data.labels import WRITE_POINTS, comma_doubt
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Rows
from ds_toolkit.data.sources.readers import listed_source
from ds_toolkit.errors import UserError, first_line, suggestion


@dataclass(frozen=True)
class Examples:
    """A plain module's data. `content` is a dataset of items, or else (`is_columnar`) a tree of whole columns."""

    content: Any
    count: int
    is_columnar: bool
    # The columns to predict and to read, where rows are mappings.
    targets: str | Sequence[str] | None
    inputs: Sequence[str] | None
    collate: Callable[[list[Any]], Any] | None

    def batch(self, indices: list[int]) -> tuple[Any, Any]:
        """The inputs, and the targets or None."""
        if self.is_columnar:
            chosen = np.array(indices)
            batch = tree_map(lambda column: _taken(column, chosen), self.content)
        else:
            batch = (self.collate or default_collate)([self.content[index] for index in indices])
        if isinstance(batch, Mapping):
            return self._split(batch)
        if isinstance(batch, tuple | list) and len(batch) > 1:
            inputs = batch[0] if len(batch) == 2 else tuple(batch[:-1])
            return self._chosen(inputs) if isinstance(inputs, Mapping) else inputs, batch[-1]
        return batch[0] if isinstance(batch, tuple | list) else batch, None

    def _split(self, batch: Mapping[str, Any]) -> tuple[Any, Any]:
        names = [self.targets] if isinstance(self.targets, str) else list(self.targets or ())
        targets = {name: batch[name] for name in names if name in batch}
        inputs = self._chosen({name: value for name, value in batch.items() if name not in names})
        if not names or len(targets) < len(names):
            return inputs, None
        return inputs, targets[self.targets] if isinstance(self.targets, str) else targets

    def _chosen(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        for name in self.inputs or ():
            if name not in inputs:
                raise UserError(
                    f"The data has no column {name!r}.{suggestion(name, map(str, inputs))} Correct `inputs`."
                )
        return {name: inputs[name] for name in self.inputs or inputs}


def _taken(column: Any, indices: Any) -> Any:
    values = column[indices]
    return values.tolist() if isinstance(values, np.ndarray) else values


def columns_of_records(source: Source) -> dict[str, Any]:
    """Read records into columns.

    A column whose every cell reads as a number becomes numbers, since a table's cells are text.
    """
    columns: dict[str, list[Any]] = {}
    places = []
    for record in source.read():
        places.append(record.place)
        for name, value in record.fields.items():
            columns.setdefault(name, [None] * (len(places) - 1)).append(as_stored(value))
        for values in columns.values():
            values += [None] * (len(places) - len(values))
    return {name: _numbers(values, name, source.name, places) for name, values in columns.items()}


def _numbers(values: list[Any], name: str, source: str, places: list[str]) -> Any:
    filled = [value for value in values if value not in (None, "")]
    if filled and all(isinstance(value, str) and number_of(value) is not None for value in filled):
        if len(filled) < len(values):
            place = next(place for place, value in zip(places, values, strict=True) if value in (None, ""))
            raise UserError(f"{source}, {place}: {name!r} is empty. Fill it in, or remove the row.")
        if doubt := comma_doubt(filled, f"The column {name!r} of {source}"):
            raise UserError(f"{doubt}. {WRITE_POINTS}")
        is_whole = all(value.strip().lstrip("+-").isdigit() for value in values)
        return np.array([int(value) if is_whole else number_of(value) for value in values])
    return np.fromiter(values, dtype=object, count=len(values))


def as_column(values: Any) -> Any:
    """A tensor where the values are numbers, or equally long lists of them, and otherwise an array of objects."""
    if isinstance(values, torch.Tensor):
        return values.detach().cpu()
    array = np.asarray(values)
    if array.dtype == object:
        try:
            array = np.array(array.tolist())
        except ValueError:
            return array
    return torch.from_numpy(np.array(array)) if array.dtype.kind in "biuf" else array.astype(object)


class Item(NamedTuple):
    """One row of a plain module's data."""

    examples: Examples
    index: int  # type: ignore[assignment]


@dataclass(frozen=True)
class ExampleRows(Rows):
    """A plain module's data as rows. Every row counts as one token and one term of the loss."""

    examples: Examples

    @classmethod
    def of(cls, examples: Examples, name: str) -> "ExampleRows":
        if not examples.count:
            raise UserError(f"{name} has no rows. Add some.")
        try:
            has_targets = examples.batch([0, examples.count - 1])[1] is not None
        except (TypeError, RuntimeError) as error:
            raise UserError(f"The rows of {name} make no batch ({first_line(error)}). Give a `collate`.") from error
        ones = np.ones(examples.count, np.int8)
        sizes = {"source_size": ones, "prompt_size": ones, "target_size": 0 * ones, "tokens_cut": 0 * ones}
        table = datasets.Dataset.from_dict(sizes | {"items": has_targets * ones})
        rows = cls(listed_source(name, []), RowSchema("tensors", lambda fields: fields), "", table, examples)  # type: ignore[arg-type,return-value]
        return replace(rows, fingerprint=rows.digest())

    def take(self, indices: Sequence[int]) -> list[Any]:
        return [Item(self.examples, int(index)) for index in indices]

    @property
    def is_digested(self) -> bool:
        """Whether the digest covers the data's values.

        A torch dataset may read a file or draw noise for each item, so its length must do.
        """
        return self.examples.is_columnar or isinstance(self.examples.content, datasets.Dataset)

    def digest(self) -> str:
        fingerprint = (
            fingerprint_of(self.examples.content) if isinstance(self.examples.content, datasets.Dataset) else ""
        )
        digest = xxhash.xxh3_128(f"{len(self)} {fingerprint}".encode())
        for column in tree_leaves(self.examples.content) if self.examples.is_columnar else []:
            if isinstance(column, torch.Tensor):
                digest.update(column.contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()
