"""Tokenised rows, in an Arrow cache that is filled once and mapped by every rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from typing import Any, NotRequired, TypedDict

import datasets
import numpy as np
import pyarrow.compute
import xxhash
from datasets.fingerprint import Hasher
from numpy.typing import NDArray

from ds_toolkit.data.cache import Skipped, encoded
from ds_toolkit.data.examples import Example, Shape
from ds_toolkit.data.fields import BadRowError, Fields, is_blank, plain_name
from ds_toolkit.data.records import Record, Source
from ds_toolkit.errors import UserError
from ds_toolkit.utils.files import package_checksum

_SURVEYED_ROWS = 100


class Row(TypedDict):
    """One tokenised row."""

    input_ids: list[int]
    # Tokens to predict, or classes.
    labels: list[int]
    score: NotRequired[float | None]
    # For a classifier each token's type, and for embeddings each text's length.
    segments: NotRequired[list[int]]
    # Tokens that the model reads, in its first stack and (for an encoder-decoder) in its second.
    source_size: int
    target_size: int
    # Terms that the row adds to the loss.
    items: int
    # Leading `input_ids` that generation starts from, and the text that it should produce.
    prompt_size: int
    reference: str | None
    is_cut: bool


@dataclass(frozen=True)
class Rows:
    """A split's tokenised rows, with where they came from."""

    source: Source
    shape: Shape
    fingerprint: str
    table: datasets.Dataset
    skipped: Skipped = field(default_factory=Skipped, kw_only=True)
    unread_columns: tuple[str, ...] = field(default=(), kw_only=True)

    def __len__(self) -> int:
        return len(self.table)

    def take(self, indices: Sequence[int]) -> list[Any]:
        columns = self.table[[int(index) for index in indices]]
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def records(self) -> Iterator[Record]:
        """The records that the rows were made from."""
        numbers = self.column("number")
        wanted = np.zeros(numbers.max() + 1, dtype=bool)
        wanted[numbers] = True
        return compress(islice(self.source.scan(), len(wanted)), wanted)

    def places_of_blank_answers(self) -> list[str]:
        table = self.table.data
        chosen = pyarrow.compute.and_(
            pyarrow.compute.equal(table["reference"], ""), pyarrow.compute.greater(table["items"], 0)
        )
        return list(table["place"].filter(chosen).to_pylist())

    def values(self, name: str) -> list[Any]:
        return list(self.table.select_columns(name)[:][name])

    def column(self, name: str) -> NDArray[np.int64]:
        return np.asarray(self.table.select_columns(name).with_format("numpy")[:][name], dtype=np.int64)

    def sizes(self) -> NDArray[np.int64]:
        return np.stack([self.column("source_size"), self.column("target_size")], axis=1)

    def digest(self) -> str:
        """A checksum of the tokens alone. Unlike `fingerprint`, it outlasts a moved file or an upgrade."""
        columns = ("input_ids", "labels")
        parts = {(column, part): xxhash.xxh3_128() for column in columns for part in ("value_lengths", "flatten")}
        extras = []
        for batch in self.table.select_columns([*columns, "segments", "score"]).with_format("arrow").iter(1000):
            for extra in (batch["segments"].combine_chunks().flatten(), batch["score"].drop_null()):
                extras += [xxhash.xxh3_128_digest(extra.to_numpy().tobytes())] if len(extra) else []
            for (column, part), digest in parts.items():
                digest.update(getattr(batch[column].combine_chunks(), part)().to_numpy().astype("<i4"))
        return xxhash.xxh3_128_hexdigest(b"".join([*(digest.digest() for digest in parts.values()), *extras]))

    def select(self, indices: NDArray[np.int64]) -> "Rows":
        return replace(self, table=self.table.select(indices, keep_in_memory=True))


def first_record(source: Source) -> Record:
    """The first record, with the columns of the first hundred, so that one gap does not decide the shape."""
    head = list(islice(source.read(), _SURVEYED_ROWS))
    if not head:
        if bad := next(source.scan(), None):
            raise UserError(f"Every row of {source.name} is bad. The first, {bad.place}: {bad.problem}.")
        raise UserError(f"{source.name} has no rows. Add some, or name another file.")
    merged: dict[str, tuple[str, Any]] = {}
    for name, value in (item for record in head for item in record.fields.items()):
        if plain_name(str(name)) not in merged or is_blank(merged[plain_name(str(name))][1]):
            merged[plain_name(str(name))] = (name, value)
    return Record(head[0].place, dict(merged.values()))


def load_rows(
    source: Source,
    recognise: Callable[[Fields], Shape],
    encode: Callable[[Example], Row],
    encoder_identity: object,
    *,
    limit: int | None = None,
    workers: int = 1,
) -> Rows:
    first = first_record(source)
    try:
        shape = recognise(first.fields)
    except BadRowError as problem:
        raise UserError(f"{source.name}, {first.place}: {problem}.") from None
    fingerprint = Hasher.hash((source.digest(), shape.description, limit, source.skips_bad_rows, encoder_identity))
    key = Hasher.hash((fingerprint, package_checksum("data", "tasks")))
    table, skipped = encoded(source, lambda fields: encode(shape.example(fields)), key, limit, workers)
    if not len(table):
        raise UserError(f"Every row of {source.name} is bad. The first, {skipped.problems[0]}.")
    unread = tuple(str(name) for name in first.fields if plain_name(str(name)) not in shape.columns)
    return Rows(source, shape, fingerprint, table, skipped=skipped, unread_columns=unread)
