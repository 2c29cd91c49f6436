"""Use the private parts of `datasets`, above all its memory-mapped Arrow arrays.

The arrays are read directly because indexing a `Dataset` costs microseconds for each row.
"""

from operator import attrgetter
from pathlib import Path

import datasets
import numpy as np
import pyarrow
from numpy.typing import NDArray

from ds_toolkit.compat.patching import patch_for_good

# The hash by which `datasets` identifies a dataset's source and the transforms that were applied to it.
fingerprint_of = attrgetter("_fingerprint")


def use_cache_folder(folder: Path) -> None:
    """Make `datasets` keep its cache in `folder`.

    This patches the library's config, because setting HF_DATASETS_CACHE has no effect once `datasets` is imported.
    """
    patch_for_good(datasets.config, "HF_DATASETS_CACHE", folder)


def stored_rows(table: datasets.Dataset) -> NDArray[np.int64]:
    """Return each row's index in the underlying Arrow table, `table.data`.

    The indices may differ from 0, 1, 2, ..., because `Dataset.select` only stores indices and moves no data.
    """
    if table._indices is None:
        return np.arange(len(table))
    return np.asarray(table._indices.column(0), dtype=np.int64)


def column_of(table: datasets.Dataset, name: str) -> pyarrow.ChunkedArray:
    """Return a column as an Arrow array, in the order of the dataset's rows."""
    stored = table.data.column(name)
    return stored if table._indices is None else stored.take(table._indices.column(0))
