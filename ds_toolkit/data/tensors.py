"""Holds the data of a plain `torch.nn.Module`: tensors of any shape, which are neither tokenised nor cached."""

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
from ds_toolkit.data.labels import WRITE_POINTS, ambiguous_comma_warning
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Rows
from ds_toolkit.data.sources.readers import listed_source
from ds_toolkit.errors import UserError, first_line, suggestion


@dataclass(frozen=True)
class Examples:
    """The data that a user gives for a plain `torch.nn.Module`.

    If `is_columnar` is true, `content` is a pytree of columns, such as a dict of tensors. Otherwise `content` is a
    dataset, and `content[i]` is row i.
    """

    content: Any
    count: int
    is_columnar: bool
    # If the rows are mappings: the columns to predict, and the columns to pass to the module.
    targets: str | Sequence[str] | None
    inputs: Sequence[str] | None
    collate: Callable[[list[Any]], Any] | None

    def batch(self, indices: list[int]) -> tuple[Any, Any]:
        """Return the inputs and the targets of these rows. The targets are None if the data has none."""
        if self.is_columnar:
            batch = tree_map(lambda column: _select_rows(indices, column), self.content)
        else:
            batch = (self.collate or default_collate)([self.content[index] for index in indices])
        if isinstance(batch, Mapping):
            return self._split(batch)
        if isinstance(batch, tuple | list) and len(batch) > 1:
            inputs = batch[0] if len(batch) == 2 else tuple(batch[:-1])
            return self._select_inputs(inputs) if isinstance(inputs, Mapping) else inputs, batch[-1]
        return batch[0] if isinstance(batch, tuple | list) else batch, None

    def _split(self, batch: Mapping[str, Any]) -> tuple[Any, Any]:
        names = [self.targets] if isinstance(self.targets, str) else list(self.targets or ())
        targets = {name: batch[name] for name in names if name in batch}
        inputs = self._select_inputs({name: value for name, value in batch.items() if name not in names})
        if not names or len(targets) < len(names):
            return inputs, None
        return inputs, targets[self.targets] if isinstance(self.targets, str) else targets

    def _select_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        for name in self.inputs or ():
            if name not in inputs:
                raise UserError(
                    f"The data has no column {name!r}.{suggestion(name, map(str, inputs))} Correct `inputs`."
                )
        return {name: inputs[name] for name in self.inputs or inputs}


def _select_rows(indices: list[int], column: Any) -> Any:
    values = column[np.array(indices)]
    return values.tolist() if isinstance(values, np.ndarray) else values


def columns_of_records(source: Source) -> dict[str, Any]:
    """Read all rows of a data source, and return one array for each column.

    A column of text is converted to numbers if every value parses as a number, because CSV files store numbers as text.
    """
    records = list(source.read())
    names = dict.fromkeys(name for record in records for name in record.fields)
    columns = {name: [as_stored(record.fields.get(name)) for record in records] for name in names}
    places = [record.place for record in records]
    return {name: _numbers(values, name, source.name, places) for name, values in columns.items()}


def _numbers(values: list[Any], name: str, source: str, places: list[str]) -> Any:
    """Convert a column to an array of numbers if every value is a number written as text.

    Any other column becomes an object array.
    """
    filled = [value for value in values if value not in (None, "")]
    if filled and all(isinstance(value, str) and number_of(value) is not None for value in filled):
        if len(filled) < len(values):
            place = next(place for place, value in zip(places, values, strict=True) if value in (None, ""))
            raise UserError(f"{source}, {place}: {name!r} is empty. Fill it in, or remove the row.")
        if warning := ambiguous_comma_warning(filled, f"The column {name!r} of {source}"):
            raise UserError(f"{warning}. {WRITE_POINTS}")
        is_whole = all(value.strip().lstrip("+-").isdigit() for value in values)
        return np.array([int(value) if is_whole else number_of(value) for value in values])
    return np.fromiter(values, dtype=object, count=len(values))


def as_column(values: Any) -> Any:
    """Return a tensor if the values are numbers or equally long lists of numbers, and otherwise an object array."""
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
    """A reference to one row in the data of a plain `torch.nn.Module`: the whole data, and the row's index."""

    examples: Examples
    index: int  # type: ignore[assignment]


@dataclass(frozen=True)
class ExampleRows(Rows):
    """Presents the data of a plain `torch.nn.Module` as `Rows`, so that it can be batched like tokenised rows.

    Every row counts as one token, and as one term of the loss.
    """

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
        table = datasets.Dataset.from_dict(
            {
                "source_size": ones,
                "prompt_size": ones,
                "target_size": 0 * ones,
                "tokens_cut": 0 * ones,
                "items": ones if has_targets else 0 * ones,
            }
        )
        rows = cls(listed_source(name, []), RowSchema("tensors", lambda fields: fields), "", table, examples)  # type: ignore[arg-type,return-value]
        return replace(rows, fingerprint=rows.digest())

    def take(self, indices: Sequence[int]) -> list[Any]:
        return [Item(self.examples, int(index)) for index in indices]

    @property
    def is_digested(self) -> bool:
        """Whether this data's checksum (`digest`) covers its values, rather than only its number of rows.

        The values of a torch dataset are not covered, because fetching an item may read a file or add random noise.
        """
        return self.examples.is_columnar or isinstance(self.examples.content, datasets.Dataset)

    def digest(self) -> str:
        content = self.examples.content
        fingerprint = fingerprint_of(content) if isinstance(content, datasets.Dataset) else ""
        digest = xxhash.xxh3_128(f"{len(self)} {fingerprint}".encode())
        if self.examples.is_columnar:
            for column in tree_leaves(content):
                if isinstance(column, torch.Tensor):
                    digest.update(column.contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()
