"""Reads Parquet files, and NumPy arrays of token ids."""

import json
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import pyarrow.parquet

from ds_toolkit.data.class_names import with_class_names
from ds_toolkit.data.examples import TOKEN_COLUMNS
from ds_toolkit.data.fields import MOST_CHARACTERS, Fields
from ds_toolkit.data.formats.json_rows import numbered
from ds_toolkit.data.records import Record
from ds_toolkit.errors import UserError, first_line

# The size limit for an array in Fortran order, which cannot be streamed row by row and is read whole.
_MAX_FORTRAN_BYTES = 2**32
# The errors that a damaged file can raise. NumPy parses the header as Python code, and zipfile raises a different error
# for each compression and encryption method.
_HEADER_ERRORS = (ValueError, TypeError, IndexError, SyntaxError, TokenError)
_ARCHIVE_ERRORS = (EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def read_parquet(path: Path) -> Iterator[Record]:
    try:
        # Turn `pre_buffer` off, because with it pyarrow would keep everything that it has read in memory.
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        rows = (as_written(row) for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
        yield from with_class_names(numbered(rows), _features(file.schema_arrow))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {first_line(error)}. Export it again.") from None


def _features(schema: Any) -> dict[str, Any]:
    """Return the `datasets` features in a Parquet file's metadata, or an empty dict if there are none.

    The JSON is read directly, because the parser of `datasets` refuses feature types from other versions.
    """
    match json.loads((schema.metadata or {}).get(b"huggingface", b"{}")):
        case {"info": {"features": dict(features)}}:
            return features
    return {}


def as_written(row: Fields) -> Fields:
    """Return a row that was read from Arrow, without the None entries of its nested dicts.

    Arrow adds such entries, because it gives all dicts in a column the same keys. For example, a user's `[{"a": 1},
    {"b": 2}]` is read as `[{"a": 1, "b": None}, {"a": None, "b": 2}]`.
    """
    return {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(member) for key, member in value.items() if member is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return [*map(_without_nulls, value)] if is_nested else value


def read_tokens(path: Path, block_length: int) -> Iterator[Record]:
    """Read rows of token ids from a .npy or .npz file.

    Each row of a matrix becomes one row of data. A flat array is one long text, and is cut into rows of `block_length`
    tokens.
    """
    try:
        with ExitStack() as opened:
            arrays: dict[str, IO[bytes]] = {"the array": opened.enter_context(path.open("rb"))}
            if path.suffix.lower() == ".npz":
                archive = opened.enter_context(zipfile.ZipFile(path))
                arrays = {
                    name.removesuffix(".npy"): opened.enter_context(archive.open(name)) for name in archive.namelist()
                }
            if "input_ids" in arrays:
                columns = {name: _rows(arrays[name], path, block_length) for name in TOKEN_COLUMNS if name in arrays}
                yield from numbered(dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
                return
            if len(arrays) > 1 and not all(re.fullmatch(r"arr_\d+", name) for name in arrays):
                raise UserError(
                    f"{path} has the arrays {', '.join(arrays)}. Name the one to read input_ids, or give each a file."
                )
            for name, stream in arrays.items():
                for number, tokens in enumerate(_rows(stream, path, block_length), 1):
                    yield Record(f"row {number} of {name}", {"input_ids": tokens})
    except _HEADER_ERRORS + _ARCHIVE_ERRORS as error:
        raise UserError(f"{path} is not a readable NumPy file: {first_line(error)}. Save it again.") from None


def _rows(stream: IO[bytes], path: Path, block_length: int) -> Iterator[Any]:
    """Yield the rows of an array one at a time, because `np.load` would decompress the whole array into memory."""
    npy: Any = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(stream)
    if dtype.kind not in "iub" or len(shape) not in (1, 2):
        raise UserError(
            f"{path} holds an array of {dtype} with the shape {shape}, and tokens are whole numbers in one or two "
            "dimensions. Save rows of different lengths as `np.savez(file, *rows)`."
        )
    if min(shape) < 0:
        raise ValueError(f"its shape is {shape}")
    total, length = math.prod(shape), shape[1] if len(shape) == 2 else block_length
    if min(length, total) > MOST_CHARACTERS:
        raise UserError(f"The rows of {path} have more than {MOST_CHARACTERS:,} tokens. Save a flat array instead.")
    if is_fortran_order and len(shape) == 2 and total:
        if total * dtype.itemsize > _MAX_FORTRAN_BYTES:
            raise UserError(
                f"{path} holds more than {_MAX_FORTRAN_BYTES:,} bytes in Fortran order, which cannot be read row by "
                "row. Save `np.ascontiguousarray` of it."
            )
        matrix = np.frombuffer(stream.read(total * dtype.itemsize), dtype).reshape(shape, order="F")
        yield from (row.astype(int).tolist() for row in matrix)
    else:
        for start in range(0, total, length or 1):
            count = min(length, total - start)
            yield np.frombuffer(stream.read(count * dtype.itemsize), dtype, count).astype(int).tolist()
