"""Store each rank's shard of a tensor as rectangles, so that a checkpoint loads under any strategy.

A tensor is viewed as a matrix: its first dimension by all the other dimensions. A tensor-parallel shard is one
rectangle of that matrix. A ZeRO partition is a contiguous range of the flattened shard, which makes at most three
rectangles: the end of a row, some whole rows, and the start of a row. Loading under another layout only has to copy the
overlaps between the stored rectangles and the rank's rectangles.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ds_toolkit.checkpoints.tensor_files import FileData, dict_as_safetensors, read_header
from ds_toolkit.errors import ToolkitError, explaining_os_errors
from ds_toolkit.utils.urls import Location, read_range

# The most bytes that are read at once, unless one row of a matrix has more.
_READ_BYTES = 2**24


@dataclass(frozen=True)
class Piece:
    """A rectangular part of a tensor, which is the unit in which a checkpoint stores shards.

    The full tensor is viewed as a matrix, with its first dimension as rows. `row` and `column` give the rectangle's top
    left corner in that matrix.
    """

    key: str
    row: int
    column: int
    # A view of the rank's tensor, not a copy.
    matrix: Tensor


@dataclass(frozen=True)
class Window:
    """Where one rank's shard lies in the full tensor.

    The full tensor is viewed as a matrix, with its first dimension as rows. `row` and `column` give the shard's top
    left corner in that matrix, and `width` is the shard's number of columns.

    A shard may consist of several `stripes` of columns, which lie at equal distances across the whole matrix. `width`
    is then the number of columns in one stripe.
    """

    whole_shape: tuple[int, ...]
    row: int
    column: int
    width: int
    stripes: int = 1

    @classmethod
    def over(cls, shape: Iterable[int]) -> "Window":
        """Return the `Window` of an unsharded tensor of this shape, which covers the whole tensor."""
        whole = tuple(shape)
        return cls(whole, 0, 0, math.prod(whole[1:]))

    @property
    def _stripe_distance(self) -> int:
        return math.prod(self.whole_shape[1:]) // self.stripes

    def cut_from(self, whole: Tensor) -> Tensor:
        """Cut this rank's shard out of the full tensor `whole`, and return it flattened.

        The result may have extra elements at its end, which the caller must ignore. They arise because a `Window`
        stores where the shard starts, but not how many rows it has.
        """
        matrix = whole.reshape(-1, self.stripes, self._stripe_distance)
        return matrix[self.row :, :, self.column : self.column + self.width].reshape(-1)

    def pieces(self, key: str, flat: Tensor, start: int = 0) -> Iterator[Piece]:
        """Cut a contiguous range of a flattened shard, such as a ZeRO partition, into rectangles for a checkpoint.

        `flat` holds the range's elements, and `start` is the range's offset in the flattened shard. When the shard is
        viewed as a matrix, the range forms at most three rectangles: the end of a row, some whole rows, and the start
        of a row. Each stripe gets rectangles of its own.
        """
        # Here, a row is one stripe's part of a row of the matrix.
        while flat.numel():
            row, column = divmod(start, self.width)
            rows, width = len(flat) // self.width, self.width
            if column or not rows:
                rows, width = 1, min(len(flat), self.width - column)
            matrix, left = flat[: rows * width].view(rows, width), self.column + column
            if matrix.is_complex():
                # safetensors lacks most complex dtypes, so each complex number is stored as two real numbers.
                matrix, left = torch.view_as_real(matrix).view(rows, -1), 2 * left
            for first in range(min(rows, self.stripes)):
                top, stripe = divmod(row + first, self.stripes)
                yield Piece(key, self.row + top, left + stripe * self._stripe_distance, matrix[first :: self.stripes])
            flat, start = flat[rows * width :], start + rows * width


def shard_file(pieces: list[Piece]) -> FileData:
    return dict_as_safetensors({f"{piece.key}@{piece.row},{piece.column}": piece.matrix for piece in pieces})


@dataclass(frozen=True)
class _StoredPiece:
    """Where a piece lies in its tensor, and in a shard file. `offset` is the position of its first byte."""

    path: Location
    offset: int
    dtype: torch.dtype
    rows: range
    columns: range

    def read(self, rows: range) -> Iterator[tuple[range, Tensor]]:
        """Yield these rows a few at a time, with all the piece's columns."""
        row_bytes = len(self.columns) * self.dtype.itemsize
        count = max(1, _READ_BYTES // row_bytes)
        for part in (rows[first : first + count] for first in range(0, len(rows), count)):
            start = self.offset + (part.start - self.rows.start) * row_bytes
            with explaining_os_errors(f"Cannot read {self.path}", "Check its disk or its store."):
                content = read_range(self.path, start, start + len(part) * row_bytes)
            values = torch.from_numpy(np.frombuffer(content, np.uint8).copy())
            yield part, values.view(self.dtype).view(len(part), len(self.columns))


class PieceReader:
    """Reads tensors from a checkpoint's shard files, which store each tensor as rectangular parts of a matrix.

    Any requested rectangle is assembled from the stored parts that overlap it.
    """

    def __init__(self, paths: Iterable[Location]) -> None:
        self._stored: dict[str, list[_StoredPiece]] = defaultdict(list)
        for path in paths:
            with explaining_os_errors(f"Cannot read {path}", "Check its disk or its store."):
                header = read_header(path)
            for name, (((height, width), dtype), offset) in header.items():
                key, _, corner = name.rpartition("@")
                row, column = map(int, corner.split(","))
                rows, columns = range(row, row + height), range(column, column + width)
                self._stored[key].append(_StoredPiece(path, offset, dtype, rows, columns))

    def fill(self, piece: Piece) -> None:
        """Read one rectangular part of a tensor from the checkpoint into `piece.matrix`.

        The checkpoint may have divided the tensor differently, so every stored part that overlaps `piece` supplies some
        elements. Only the overlapping rows are read.
        """
        height, width = piece.matrix.shape
        filled = 0
        for stored in self._stored[piece.key]:
            rows = range(max(piece.row, stored.rows.start), min(piece.row + height, stored.rows.stop))
            columns = range(max(piece.column, stored.columns.start), min(piece.column + width, stored.columns.stop))
            if rows and columns:
                for part, values in stored.read(rows):
                    target = piece.matrix[_relative_slice(part, piece.row), _relative_slice(columns, piece.column)]
                    target.copy_(values[:, _relative_slice(columns, stored.columns.start)])
                filled += len(rows) * len(columns)
        if filled != height * width:
            raise ToolkitError(f"The checkpoint does not hold each element of {piece.key} once. Use an earlier one.")


def _relative_slice(span: range, origin: int) -> slice:
    return slice(span.start - origin, span.stop - origin)
