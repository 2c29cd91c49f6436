"""Rows as the sequences that a model computes. A row is one sequence, unless it is a pair or a chat with branches."""

from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import datasets
import numpy as np
from numpy.typing import NDArray

from ds_toolkit.compat.arrow import stored_rows
from ds_toolkit.data.examples import IGNORED
from ds_toolkit.data.prefixes import LEAST_SHARED, Links, common_length, tree_order

Indices = NDArray[np.int64]


def branches_of(row: Any) -> list[Any]:
    """A row's sequences, each as a row."""
    if not (isinstance(row, dict) and row.get("branches")):
        return [row]
    parts = [slice(*ends) for ends in pairwise(accumulate(row["branches"], initial=0))]
    return [
        row
        | {"input_ids": row["input_ids"][part], "labels": row["labels"][part], "source_size": length, "branches": []}
        | {"items": sum(label != IGNORED for label in row["labels"][part][1:])}
        for part, length in zip(parts, row["branches"], strict=True)
    ]


class Sequences:
    """An index of a table's sequences, numbered row by row. It reads tokens straight from the mapped file."""

    def __init__(self, table: datasets.Dataset, row_sizes: Indices) -> None:
        self._table, self._stored = table, stored_rows(table)
        self.row_tokens = row_sizes.sum(axis=1)
        self.has_tokens = "input_ids" in table.column_names
        counts, lengths = np.zeros(len(table), np.int64), np.zeros(0, np.int64)
        if "branches" in table.column_names:
            branches = table.data.column("branches").take(self._stored).combine_chunks()
            counts, lengths = branches.value_lengths().to_numpy(), branches.flatten().to_numpy()
        self._counts = np.maximum(counts, 1)
        self._firsts = self._counts.cumsum() - self._counts
        # Of each sequence: its row, its number within that, and its size.
        self.rows = np.repeat(np.arange(len(table)), self._counts)
        self.branches = np.arange(len(self.rows)) - self._firsts[self.rows]
        self.sizes = row_sizes[self.rows]
        self.sizes[counts[self.rows] > 0, 0] = lengths

    def of_step(self, rows: Indices, shares: bool) -> tuple[Indices, Links | None]:
        """The sequences of these rows. If any are to share a prefix, they come in tree order, with their links."""
        counts = self._counts[rows]
        numbers = np.repeat(self._firsts[rows] - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        if shares and self.has_tokens:
            order, links = tree_order(self._tokens(numbers))
            if links.any():
                return numbers[order], links
        return numbers, None

    def of_whole_rows(self, rows: Indices, count: int, shares: bool) -> tuple[Indices, Indices, Links | None]:
        """As `of_step`, for rows whose `count` sequences stay together: as (row, sequence), with each row's stem.

        A stem is the prefix that all sequences of a row have in common. Other rows share no more than that with it.
        """
        numbers = self._firsts[rows, None] + np.arange(count)
        if not (shares and self.has_tokens):
            return numbers, np.zeros(len(rows), np.int64), None
        by_row = zip(*(self._tokens(column) for column in numbers.T), strict=True)
        stems = [first[: min(common_length(first, other) for other in others)] for first, *others in by_row]
        order, links = tree_order(stems)
        lengths = np.array([*map(len, stems)])[order]
        return numbers[order], lengths * (lengths >= LEAST_SHARED), links if links.any() else None

    def _tokens(self, numbers: Indices) -> list[NDArray[np.int32]]:
        values, chunks, starts = self._places
        places = zip(chunks[numbers].tolist(), starts[numbers].tolist(), self.sizes[numbers, 0].tolist(), strict=True)
        return [values[chunk][start : start + length] for chunk, start, length in places]

    @cached_property
    def _places(self) -> tuple[list[NDArray[np.int32]], Indices, Indices]:
        """The tokens of each of the file's chunks, and for each sequence its chunk and its start in that."""
        chunks, stored = self._table.data.column("input_ids").chunks, self._stored[self.rows]
        owners = np.repeat(np.arange(len(chunks)), [len(chunk) for chunk in chunks])
        row_starts = np.concatenate([chunk.offsets.to_numpy()[:-1] for chunk in chunks])
        before = self.sizes[:, 0].cumsum() - self.sizes[:, 0]
        starts = row_starts[stored] + before - before[self._firsts[self.rows]]
        return [chunk.values.to_numpy() for chunk in chunks], owners[stored], starts
