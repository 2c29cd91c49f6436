"""Indexes the token sequences in a table of rows.

Most rows are one sequence. A preference pair is two. A chat may be several, because some chat templates rewrite earlier
answers, for example by dropping their reasoning. Each such answer is then trained in a sequence of its own.
"""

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
from ds_toolkit.data.prefixes import MIN_SHARED, Links, common_length, tree_order

Indices = NDArray[np.int64]
_Locations = tuple[list[NDArray[np.int32]], Indices, Indices]


def branches_of(row: Any) -> list[Any]:
    """Split a row that holds several sequences, such as a preference pair, into one row for each sequence."""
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
    """The images in all token sequences of a table, in sequence order. Each array has one entry for each image."""

    sequences: Indices
    # The position of the image's first token in its sequence.
    starts: Indices
    checksums: Indices
    values: Indices
    # Shape (images, 2): each image's width and height.
    sizes: Indices

    def __len__(self) -> int:
        return len(self.sequences)

    def of(self, number: int) -> slice:
        """Return the index range of the images that belong to the sequence with the index `number`."""
        return slice(*self.sequences.searchsorted([number, number + 1]))

    def computed_values(self, numbers: Iterable[int], shared: Iterable[int]) -> int:
        """Count the pixel values that the vision tower processes for the token sequences with the indices `numbers`.

        `shared` says how many leading tokens each sequence shares with the previous sequence. Images within those
        tokens are not counted, because they are processed only once, for the previous sequence.
        """
        if not len(self):
            return 0
        spans = zip(map(self.of, numbers), shared, strict=True)
        return sum(int(self.values[span][self.starts[span] >= count].sum()) for span, count in spans)

    @cached_property
    def _ids(self) -> Indices:
        """A negative id for each image. Two images get the same id only if their checksums are equal."""
        return np.asarray(-1 - np.unique(self.checksums, return_inverse=True)[1])

    def with_image_ids(self, number: int, tokens: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return a sequence's tokens, with the first token of each image replaced by an id for that image's content.

        Different images have the same placeholder tokens. Without the ids, two sequences would seem to share a prefix
        even though their images differ.
        """
        span, marked = self.of(number), tokens.copy()
        marked[self.starts[span]] = self._ids[span]
        return marked


class Sequences:
    """An index of the token sequences in a table of rows, where a row such as a preference pair has several.

    The sequences are numbered row by row. Their tokens are read directly from the memory-mapped Arrow file.
    """

    def __init__(self, table: datasets.Dataset, row_sizes: Indices) -> None:
        self._table = table
        self._locations: dict[str, _Locations] = {}
        self.row_tokens = np.add(*row_sizes.T)
        self.has_tokens = "input_ids" in table.column_names
        counts, lengths = np.zeros(len(table), np.int64), np.zeros(0, np.int64)
        if "branches" in table.column_names:
            branches = column_of(table, "branches").combine_chunks()
            counts, lengths = branches.value_lengths().to_numpy(), branches.flatten().to_numpy()
        self._counts = np.maximum(counts, 1)
        self._firsts = self._counts.cumsum() - self._counts
        # For each sequence: the index of its row, its index within that row, and its (source, target) size.
        self.rows = np.repeat(np.arange(len(table)), self._counts)
        self.branches = np.arange(len(self.rows)) - self._firsts[self.rows]
        self.sizes = row_sizes[self.rows]
        self.sizes[counts[self.rows] > 0, 0] = lengths

    def of_step(self, rows: Indices, shares: bool) -> tuple[Indices, Links | None]:
        """Return the indices of the token sequences in these rows, and the lengths of their shared prefixes.

        The sequences are sorted by their tokens. Each length says how many leading tokens a sequence shares with the
        previous sequence.

        If `shares` is false, or if no sequences share a prefix, the sequences keep their order and the lengths are
        None.
        """
        counts = self._counts[rows]
        numbers = np.repeat(self._firsts[rows] - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        if shares and self.has_tokens:
            order, links = tree_order(self._tokens(numbers))
            if links.any():
                return numbers[order], links
        return numbers, None

    def of_whole_rows(self, rows: Indices, count: int, shares: bool) -> tuple[Indices, Indices, Links | None]:
        """Find the shared token prefixes of rows that cannot be split across micro-batches, such as preference pairs.

        Each row has `count` sequences. The prefix that they all share is called the row's "stem". Rows are sorted by
        their stems, because only the tokens of a stem can be shared with another row. Return three values:

        - the sequences' indices, with the shape (row, sequence);
        - the length of each row's stem;
        - the length of the prefix that each row shares with the previous row, or None if no rows share a prefix.
        """
        numbers = self._firsts[rows, None] + np.arange(count)
        if not (shares and self.has_tokens):
            return numbers, np.zeros(len(rows), np.int64), None
        by_row = zip(*(self._tokens(column) for column in numbers.T), strict=True)
        stems = [first[: min(common_length(first, other) for other in others)] for first, *others in by_row]
        order, links = tree_order(stems)
        lengths = np.array([*map(len, stems)])[order]
        return numbers[order], np.where(lengths >= MIN_SHARED, lengths, 0), links if links.any() else None

    def unlearnt_lengths(self, numbers: Indices) -> Indices:
        """For each of these sequences, count the leading positions at which no token is predicted.

        A sequence's last position is never counted.
        """
        learnt = (np.flatnonzero(labels[1:] != IGNORED) for labels in self._values_in("labels", numbers))
        lengths = self.sizes[numbers, 0].tolist()
        return np.array([found[0] if len(found) else size - 1 for found, size in zip(learnt, lengths, strict=True)])

    def _tokens(self, numbers: Indices) -> list[NDArray[np.int32]]:
        tokens = self._values_in("input_ids", numbers)
        return [*map(self.images.with_image_ids, numbers, tokens)] if len(self.images) else tokens

    def _values_in(self, column: str, numbers: Indices) -> list[NDArray[np.int32]]:
        """Return these sequences' entries in a column that has one entry for each token."""
        if column not in self._locations:
            self._locations[column] = self._locate(column)
        values, chunks, starts = self._locations[column]
        locations = zip(
            chunks[numbers].tolist(), starts[numbers].tolist(), self.sizes[numbers, 0].tolist(), strict=True
        )
        return [values[chunk][start : start + length] for chunk, start, length in locations]

    @cached_property
    def images(self) -> SequenceImages:
        chunks = self._table.data.column("images").chunks if "images" in self._table.column_names else []
        if not any(len(chunk.values) for chunk in chunks):
            return SequenceImages(*[np.zeros(0, np.int64)] * 5)
        by_row = column_of(self._table, "images").combine_chunks()
        names, rows = ("start", "checksum", "values", "width", "height"), by_row.value_parent_indices().to_numpy()
        starts, checksums, values, *sizes = (by_row.flatten().field(name).to_numpy() for name in names)
        offsets = self.sizes[:, 0].cumsum() - self.sizes[:, 0]
        positions = offsets[self._firsts[rows]] + starts
        numbers = offsets.searchsorted(positions, side="right") - 1
        return SequenceImages(numbers, positions - offsets[numbers], checksums, values, np.stack(sizes, axis=1))

    def _locate(self, column: str) -> _Locations:
        """Return where each sequence's entries of a column are in the Arrow file, as three values.

        - A list with the flat array of each Arrow chunk.
        - For each sequence, the index of its chunk in that list.
        - For each sequence, the position of its first entry in that chunk.
        """
        chunks, stored = self._table.data.column(column).chunks, stored_rows(self._table)[self.rows]
        chunk_of_row = np.repeat(np.arange(len(chunks)), [len(chunk) for chunk in chunks])
        row_starts = np.concatenate([chunk.offsets.to_numpy()[:-1] for chunk in chunks])
        offsets = self.sizes[:, 0].cumsum() - self.sizes[:, 0]
        starts = row_starts[stored] + offsets - offsets[self._firsts[self.rows]]
        return [chunk.values.to_numpy() for chunk in chunks], chunk_of_row[stored], starts
