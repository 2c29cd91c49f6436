"""Any strategy's share of a tensor, as rectangles.

A tensor is seen as a matrix: its first dimension by all the others. Tensor parallelism cuts a rectangle from it. ZeRO
takes a run of that rectangle's elements, which is at most three rectangles: the end of a row, whole rows, and the start
of a row. Moving between any two layouts is then copying the overlaps of rectangles.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from ds_toolkit.checkpoints.tensor_files import Outline, write_tensors
from ds_toolkit.errors import ToolkitError


@dataclass(frozen=True)
class Piece:
    """A rectangle of one tensor, with its position in the whole."""

    key: str
    row: int
    column: int
    # A view of the rank's own memory.
    matrix: Tensor

    @property
    def name(self) -> str:
        return f"{self.key}@{self.row},{self.column}"


@dataclass(frozen=True)
class Window:
    """Where in a whole tensor one rank's copy lies."""

    whole_shape: tuple[int, ...]
    row: int
    column: int
    width: int

    @classmethod
    def over(cls, shape: Iterable[int]) -> "Window":
        whole = tuple(shape)
        return cls(whole, 0, 0, math.prod(whole[1:]))

    def cut_from(self, whole: Tensor) -> Tensor:
        """The elements of the whole tensor from the window's first on, flat."""
        matrix = whole.reshape(-1, math.prod(self.whole_shape[1:]))
        return matrix[self.row :, self.column : self.column + self.width].reshape(-1)

    def pieces(self, key: str, run: Tensor, start: int = 0) -> Iterator[Piece]:
        """Cut a flat `run`, which holds the window's elements from `start` on, into rectangles."""
        while run.numel():
            row, column = divmod(start, self.width)
            rows, width = len(run) // self.width, self.width
            if column or not rows:
                rows, width = 1, min(len(run), self.width - column)
            matrix, left = run[: rows * width].view(rows, width), self.column + column
            if matrix.is_complex():
                # safetensors lacks most complex types, so each number is two real ones.
                matrix, left = torch.view_as_real(matrix).view(rows, -1), 2 * left
            yield Piece(key, self.row + row, left, matrix)
            run, start = run[rows * width :], start + rows * width


def write_pieces(path: Path, pieces: list[Piece]) -> dict[str, int | str]:
    # Widest first, so that every tensor is aligned in the file.
    ordered = sorted(pieces, key=lambda piece: -piece.matrix.itemsize)
    return write_tensors(path, {p.name: Outline.of(p.matrix) for p in ordered}, (p.matrix for p in ordered))


class _Stored(NamedTuple):
    path: Path
    name: str
    rows: range
    columns: range


class PieceReader:
    """Reads any rectangle of a tensor from the pieces that are stored."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stored: dict[str, list[_Stored]] = defaultdict(list)
        for path in paths:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    key, _, corner = name.rpartition("@")
                    (row, column), (rows, width) = map(int, corner.split(",")), file.get_slice(name).get_shape()
                    self._stored[key].append(_Stored(path, name, range(row, row + rows), range(column, column + width)))

    def fill(self, piece: Piece) -> None:
        """Fill a piece from the stored ones, reading only what it needs."""
        height, width = piece.matrix.shape
        filled = 0
        for stored in self._stored[piece.key]:
            rows = range(max(piece.row, stored.rows.start), min(piece.row + height, stored.rows.stop))
            columns = range(max(piece.column, stored.columns.start), min(piece.column + width, stored.columns.stop))
            if rows and columns:
                # Opened each time, since what has been read of a mapped file counts as the process's memory.
                with safe_open(stored.path, "pt") as file:
                    source = file.get_slice(stored.name)[
                        _within(rows, stored.rows.start), _within(columns, stored.columns.start)
                    ]
                piece.matrix[_within(rows, piece.row), _within(columns, piece.column)].copy_(source)
                filled += len(rows) * len(columns)
        if filled != height * width:
            raise ToolkitError(f"The checkpoint does not hold each element of {piece.key} once. Use an earlier one.")


def _within(span: range, origin: int) -> slice:
    return slice(span.start - origin, span.stop - origin)
