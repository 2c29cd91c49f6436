"""Rows as the sequences that a model computes. A row is one sequence, unless it is a pair or a chat with branches."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import datasets
import numpy as np
from numpy.typing import NDArray

from ds_toolkit.compat.arrow import column_of, stored_rows
from ds_toolkit.data.examples import IGNORED
from ds_toolkit.data.images import within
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
        | {"images": within(row.get("images", []), part.start, part.stop)}
        for part, length in zip(parts, row["branches"], strict=True)
    ]


@dataclass(frozen=True)
class SequenceImages:
    """The images of a table's sequences, in their order. Each array has an entry for each image."""

    sequences: Indices
    # Of its first token in its sequence.
    starts: Indices
    checksums: Indices
    values: Indices
    # Widths and heights.
    sizes: Indices

    def __len__(self) -> int:
        return len(self.sequences)

    def of(self, number: int) -> slice:
        return slice(*self.sequences.searchsorted([number, number + 1]))

    def computed_values(self, numbers: Iterable[int], shared: Iterable[int]) -> int:
        """What the tower is given for these sequences, without the images in the prefixes that they share."""
        spans = zip(map(self.of, numbers), shared, strict=True) if len(self) else ()
        return sum(int(self.values[span][self.starts[span] >= count].sum()) for span, count in spans)

    @cached_property
    def _names(self) -> Indices:
        return np.asarray(-1 - np.unique(self.checksums, return_inverse=True)[1])

    def told_apart(self, number: int, tokens: NDArray[np.int32]) -> NDArray[np.int32]:
        """A sequence's tokens with a number of each image's own at its start, so that only equal images are shared."""
        span, marked = self.of(number), tokens.copy()
        marked[self.starts[span]] = self._names[span]
        return marked


class Sequences:
    """An index of a table's sequences, numbered row by row. It reads tokens straight from the mapped file."""

    def __init__(self, table: datasets.Dataset, row_sizes: Indices) -> None:
        self._table, self._stored = table, stored_rows(table)
        self.row_tokens = np.add(*row_sizes.T)
        self.has_tokens = "input_ids" in table.column_names
        counts, lengths = np.zeros(len(table), np.int64), np.zeros(0, np.int64)
        if "branches" in table.column_names:
            branches = column_of(table, "branches").combine_chunks()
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
        tokens = [values[chunk][start : start + length] for chunk, start, length in places]
        return [*map(self.images.told_apart, numbers, tokens)] if len(self.images) else tokens

    @cached_property
    def images(self) -> SequenceImages:
        chunks = self._table.data.column("images").chunks if "images" in self._table.column_names else []
        if not any(len(chunk.values) for chunk in chunks):
            return SequenceImages(*[np.zeros(0, np.int64)] * 5)
        by_row = column_of(self._table, "images").combine_chunks()
        names, rows = ("start", "checksum", "values", "width", "height"), by_row.value_parent_indices().to_numpy()
        starts, checksums, values, *sizes = (by_row.flatten().field(name).to_numpy() for name in names)
        before = self.sizes[:, 0].cumsum() - self.sizes[:, 0]
        places = before[self._firsts[rows]] + starts
        numbers = before.searchsorted(places, side="right") - 1
        return SequenceImages(numbers, places - before[numbers], checksums, values, np.stack(sizes, axis=1))

    @cached_property
    def _places(self) -> tuple[list[NDArray[np.int32]], Indices, Indices]:
        """The tokens of each of the file's chunks, and for each sequence its chunk and its start in that."""
        chunks, stored = self._table.data.column("input_ids").chunks, self._stored[self.rows]
        owners = np.repeat(np.arange(len(chunks)), [len(chunk) for chunk in chunks])
        row_starts = np.concatenate([chunk.offsets.to_numpy()[:-1] for chunk in chunks])
        before = self.sizes[:, 0].cumsum() - self.sizes[:, 0]
        starts = row_starts[stored] + before - before[self._firsts[self.rows]]
        return [chunk.values.to_numpy() for chunk in chunks], owners[stored], starts
