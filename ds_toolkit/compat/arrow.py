"""Reaching the mapped Arrow arrays under a `datasets` table, whose own indexing costs microseconds for each row."""

import datasets
import numpy as np
import pyarrow
from numpy.typing import NDArray


def stored_rows(table: datasets.Dataset) -> NDArray[np.int64]:
    """Where each row lies in `table.data`. `select` leaves that as it was, and keeps these indices to itself."""
    if table._indices is None:
        return np.arange(len(table))
    return np.asarray(table._indices.column(0), dtype=np.int64)


def column_of(table: datasets.Dataset, name: str) -> pyarrow.ChunkedArray:
    """A column, in the order of the table's rows."""
    stored = table.data.column(name)
    return stored if table._indices is None else stored.take(table._indices.column(0))
