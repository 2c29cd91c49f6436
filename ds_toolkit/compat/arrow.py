"""Reaching the mapped Arrow arrays under a `datasets` table, whose own indexing costs microseconds for each row."""

import datasets
import numpy as np
from numpy.typing import NDArray


def stored_rows(table: datasets.Dataset) -> NDArray[np.int64]:
    """Where each row lies in `table.data`. `select` leaves that as it was, and keeps these indices to itself."""
    if table._indices is None:
        return np.arange(len(table))
    return np.asarray(table._indices.column(0), dtype=np.int64)
